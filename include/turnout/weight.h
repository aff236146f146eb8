// Weights: the portable form that checkpoints hold, and the prepacked form that kernels read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "turnout/export.h"
#include "turnout/tensor.h"

namespace turnout {

/// With E experts, N outputs, K inputs and G = ceil(K / group_size), or 1 for a whole row:
///
/// | format    | codes                    | scales                              | value          |
/// |-----------|--------------------------|-------------------------------------|----------------|
/// | float     | [E, N, K] of that type   | none                                | q              |
/// | int4      | uint8 [E, N, ceil(K/2)]  | float [E, N, G]                     | (q - zero) * s |
/// | int8      | int8 [E, N, K]           | float [E, N, G]                     | (q - zero) * s |
/// | fp8       | float8_e4m3 [E, N, K]    | float [E, N, 1]                     | q * s          |
/// | fp8_block | float8_e4m3 [E, N, K]    | float [E, ceil(N/128), ceil(K/128)] | q * s          |
/// | mxfp4     | uint8 [E, N, ceil(K/2)]  | uint8 [E, N, ceil(K/32)]            | q * 2^(s-127)  |
/// | nvfp4     | uint8 [E, N, ceil(K/2)]  | float8_e4m3 [E, N, ceil(K/16)]      | q * s * global |
///
/// "float" scales are float32, bfloat16 or float16. The low half of a byte is the even input; the
/// unused half of an odd row's last byte is zero. int4 codes are unsigned. Without zero points, the
/// zero is 8 for int4 and 0 for int8. One scale for a whole matrix is a view with stride 0.
///
/// In GGUF's formats, from q4_0 on, the codes are the file's blocks, uint8 [E, N, bytes of a row],
/// and hold their scales. K is a whole number of blocks. Only the CPU runs them.
enum class Format : int32_t {
  float32,  ///< On a GPU only for one matrix with a float32 output, such as a router.
  bfloat16,
  float16,
  int4,
  int8,
  fp8,
  fp8_block,
  mxfp4,
  nvfp4,
  q4_0,
  q4_1,
  q5_0,
  q5_1,
  q8_0,
  q2_k,
  q3_k,
  q4_k,
  q5_k,
  q6_k,
  iq4_nl,
  iq4_xs,
  gguf_mxfp4,
  gguf_nvfp4,
};

/// The type in which activations enter the GEMMs.
enum class Compute : int32_t {
  native,  ///< Their own type: they are not quantized.
  int8,
  fp8,
  /// int8 with a scale for every 32 inputs, so that an outlier costs only its neighbours their
  /// precision. A GPU gains nothing from it, and leaves activations as they are.
  int8_group,
};

/// Everything about a weight but its values. A dense layer has one expert.
struct WeightSpec {
  Format format = Format::bfloat16;
  int64_t experts = 1;
  int64_t out_features = 0;
  int64_t in_features = 0;
  int32_t group_size = 0;             ///< int4 and int8: 32, 64, 128, or 0 for a whole row. Else 0.
  DType scale_type = DType::float32;  ///< Read only for formats with float scales.
  bool has_zeros = false;             ///< int4 and int8 only.

  friend bool operator==(const WeightSpec&, const WeightSpec&) = default;
};

/// A weight in the portable form described at Format.
struct WeightView {
  WeightSpec spec = {};
  TensorView codes = {};
  TensorView scales = {};
  TensorView zeros = {};          ///< Shaped as `scales`: uint8 in 0..15 for int4, int8 for int8.
  TensorView global_scales = {};  ///< nvfp4: float32 [E].
};

/// Where the elements are of a weight that was never packed. See `in_place`.
struct InPlace {
  bool present = false;
  const void* gate = nullptr;
  int64_t expert_stride = 0;  ///< In elements, as are the others. The gate has the same.
  int64_t output_stride = 0;
  int64_t input_stride = 0;
};

/// A weight in a back end's private layout, in memory that the caller owns. The layout may change
/// with any release or machine: never store it. Expert e is the self-contained slice of
/// `packed_expert_bytes` that starts at e times that size.
struct PackedWeight {
  WeightSpec spec = {};  ///< Of one projection, also when `gated`.
  Compute compute = Compute::native;
  bool gated = false;  ///< Holds an up and a gate projection, both of `spec`.
  Device device = {};
  void* data = nullptr;  ///< Aligned to `packed_alignment`, unless it is read in place.
  InPlace in_place = {};
  /// If up has one of GGUF's formats, its gate may have another.
  std::optional<Format> gate_format = {};
  /// In GGUF's formats, the gate may be packed apart, as an ungated weight. Then so is `data`.
  const void* gate_data = nullptr;

  WeightSpec gate_spec() const {
    WeightSpec gate = spec;
    gate.format = gate_format.value_or(spec.format);
    return gate;
  }
};

inline constexpr size_t packed_alignment = 64;

/// The bytes that one expert takes, a multiple of `packed_alignment`. Does not read `weight.data`.
TURNOUT_API size_t packed_expert_bytes(const PackedWeight& weight);

/// On a NUMA machine, asks that each node keep a range of the experts in `packed.data`. It is
/// optional, and cheapest before `prepack`, since pages that were written must move.
TURNOUT_API void place_experts(const PackedWeight& packed);

/// Fills `packed.data` from a weight on the same device. `gate` is given exactly if `packed.gated`.
TURNOUT_API void prepack(const PackedWeight& packed, const WeightView& weight,
                         const WeightView* gate = nullptr, const Resources& resources = {});

/// The exact inverse of `prepack`: writes the tensors of `weight`, and of `gate` if gated.
TURNOUT_API void unpack(const WeightView& weight, const WeightView* gate,
                        const PackedWeight& packed, const Resources& resources = {});

/// Lets GEMMs and layers read a float weight [E, N, K] where it lies. `gate` has the same shape,
/// type and strides. Nothing is copied or kept, so every call sees the values of its time. A GPU
/// gives the bits of the packed weight, and a CPU may add in another order.
TURNOUT_API PackedWeight in_place(const TensorView& weight, const TensorView* gate = nullptr);

/// Whether the weight's device can read what `in_place` gave. A CPU always can. A GPU needs
/// contiguous inputs or outputs, or gate and up outputs that alternate, and all other strides and
/// the addresses in multiples of 16 bytes.
TURNOUT_API bool is_readable(const PackedWeight& weight);

/// Rounds `source`, float [E, N, K], to the nearest codes of `quantized.spec`, and writes the
/// tensors of `quantized`. Scales with stride 0 along N ask for one scale per matrix. int4 scales
/// are searched for the least squared error, and without zero points may be negative.
TURNOUT_API void quantize(const WeightView& quantized, const TensorView& source,
                          const Resources& resources = {});

}  // namespace turnout
