// Reads the arguments of one call from Python, in order, as the API's types.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "turnout/layer.h"

namespace turnout::ffi {

/// Has torch's message.
struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A Python function has raised, and tvm-ffi holds its exception.
struct PythonError : std::exception {};

/// Temporary memory for one call, from torch's allocator, without a return to Python.
/// Frees everything when it is destroyed. On a GPU the kernels have then only been launched, which
/// is safe because torch gives freed memory only to later work on the same stream.
class Allocator {
 public:
  /// `hook`, unless null, is a Python function that takes torch's place: see `use_allocator`.
  Allocator(Device device, TVMFFIObjectHandle hook) : device_(device), hook_(hook) {}

  Device device() const { return device_; }

  /// Null for no bytes. `role` is for the hook.
  void* allocate(size_t bytes, const char* role);

 private:
  const DLTensor& from_torch(int64_t bytes);
  const DLTensor& from_hook(int64_t bytes, const char* role);

  Device device_;
  TVMFFIObjectHandle hook_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> held_;
};

/// Structs are read field by field, in the order of their declaration unless a comment says more.
class Reader {
 public:
  explicit Reader(std::span<const TVMFFIAny> arguments) : rest_(arguments) {}

  bool next_is_none() const { return rest_.empty() || rest_.front().type_index == kTVMFFINone; }

  int64_t integer(const char* name);
  int32_t small_integer(const char* name);
  float number(const char* name);
  std::string_view text(const char* name);
  TensorView tensor(const char* name);  ///< None gives an absent view.

  /// [..., n] as [rows, n], in place. Later tensors must have the same leading shape.
  TensorView input_rows(const char* name);
  TensorView output_rows(const char* name);
  TensorView rows(const char* name);  ///< It may also be flat already, or None.

  template <class Enum>
  Enum choice(const char* name) {
    return static_cast<Enum>(small_integer(name));
  }

  Device device();  ///< "cpu" or "cuda", and an index.
  WeightSpec spec();
  WeightView weight_view(const WeightSpec& spec);  ///< Its four tensors.
  PackedWeight layout();                           ///< The spec, compute and gated.
  PackedWeight packed();   ///< Its data, then its layout. Float data is read in place.
  RouteOptions routing();  ///< The bias, the integers, the scale.

  /// Marshalled settings: the `bytes` of float64s. All later numbers are read from them, and all
  /// tensors still from the arguments, of which those missing at the end count as None.
  void settings();
  Activation activation();
  Experts experts();  ///< Its tensors; the settings of up, of down and of the rest.
  Layer layer();      ///< Experts, routing, router and its bias, shared expert, its gate.

  /// The allocator's hook, or None. From here on, a weight that a GPU cannot read in place is
  /// packed into memory that lasts as long as this reader.
  Allocator& allocator(Device device);
  /// The thread count, for work on torch's current stream of `device`.
  Resources resources(Device device);
  /// The workspace, then as `resources`.
  Resources resources_with_workspace(Device device);

 private:
  const TVMFFIAny& next(const char* name);
  const DLTensor* next_tensor(const char* name);
  bool has_settings() const { return settings_.data() != nullptr; }
  double next_setting(const char* name);
  PackedWeight layout_in(const char* name, const TensorView& data);
  PackedWeight marshalled_weight(const char* name, const TensorView& data);
  PackedWeight readable(const TensorView& weight, const TensorView* gate);

  std::span<const TVMFFIAny> rest_;
  std::string_view settings_;
  std::span<const int64_t> leading_shape_;
  std::optional<Allocator> allocator_;
};

}  // namespace turnout::ffi
