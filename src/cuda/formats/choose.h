// Which policy of this folder serves a weight. The host only names them, so a kernel family can
// compile each in a file of its own.
#pragma once

#include <string>

#include "core/formats.h"
#include "cuda/weights/layout.h"
#include "turnout/error.h"
#include "turnout/tile/types.h"

namespace turnout::cuda {

template <class T, bool BlockScales>
struct Passthrough;
template <class T>
struct SplitInputs;
template <class T, bool Transposed>
struct Strided;
template <class T, class Code>
struct Bytes;
template <class T>
struct Int4;
template <class T, bool SmallGroups, bool Symmetric>
struct GroupedInt4;
template <class T, int GroupSteps>
struct Int4To8;
template <class T>
struct SymmetricInt4To8;
struct Int4ToGrouped8;
template <class T, ScaleKind Kind>
struct Fp4;
template <class T, int Bits>
struct GgufCodes;

namespace detail {

template <class Family, class T>
auto kernels_for_8_bit_tokens(const FormatInfo& format, const BlockLayout& block) {
  if (format.code_bits == 8) {
    if constexpr (tile::same_type<T, tile::e4m3>) {
      if (format.block_outputs > 1) return Family::template kernels<Passthrough<T, true>>();
    }
    return Family::template kernels<Passthrough<T, false>>();
  }
  if (block.is_symmetric_group()) return Family::template kernels<SymmetricInt4To8<T>>();
  return block.groups == 1 ? Family::template kernels<Int4To8<T, block_spans>>()
                           : Family::template kernels<Int4To8<T, 1>>();
}

template <class Family, class T, bool Symmetric>
auto grouped_int4_kernels(const BlockLayout& block) {
  return block.groups > 1 ? Family::template kernels<GroupedInt4<T, true, Symmetric>>()
                          : Family::template kernels<GroupedInt4<T, false, Symmetric>>();
}

/// Lists every kind of code, so that a new one cannot take another's kernels unnoticed.
template <class Family, class T>
auto kernels_for_16_bit_tokens(const FormatInfo& format, const WeightLayout& layout, DType tokens) {
  switch (format.code) {
    case CodeKind::bfloat16:
    case CodeKind::float16:
      if (!layout.is_strided()) return Family::template kernels<Passthrough<T, false>>();
      return layout.order == Order::strided_rows ? Family::template kernels<Strided<T, false>>()
                                                 : Family::template kernels<Strided<T, true>>();
    case CodeKind::int8: return Family::template kernels<Bytes<T, tile::s8>>();
    case CodeKind::e4m3: return Family::template kernels<Bytes<T, tile::e4m3>>();
    case CodeKind::uint4:
      if (layout.block.scale_type != tokens) return Family::template kernels<Int4<T>>();
      if constexpr (tile::same_type<T, tile::bf16>) {
        if (layout.block.zero_offset == 0)
          return grouped_int4_kernels<Family, T, true>(layout.block);
      }
      return grouped_int4_kernels<Family, T, false>(layout.block);
    case CodeKind::e2m1:
      return format.scale == ScaleKind::e8m0 ? Family::template kernels<Fp4<T, ScaleKind::e8m0>>()
                                             : Family::template kernels<Fp4<T, ScaleKind::e4m3>>();
    case CodeKind::gguf:
      if (format.code_bits == 4) return Family::template kernels<GgufCodes<T, 4>>();
      return format.code_bits == 5 ? Family::template kernels<GgufCodes<T, 5>>()
                                   : Family::template kernels<GgufCodes<T, 6>>();
    case CodeKind::float32: break;
  }
  throw ValueError(std::string("GPUs have no kernel for ") + format.name + " weights; use the CPU");
}

}  // namespace detail

/// `Family::kernels<F>()` for the policy F of a weight that meets activations of type `tokens`.
template <class Family>
auto choose_kernels(Format format, const WeightLayout& layout, DType tokens) {
  const FormatInfo info = format_info(format);
  if (tokens == DType::int8)
    return detail::kernels_for_8_bit_tokens<Family, tile::s8>(info, layout.block);
  if (tokens == DType::float8_e4m3)
    return detail::kernels_for_8_bit_tokens<Family, tile::e4m3>(info, layout.block);
  return tokens == DType::bfloat16
             ? detail::kernels_for_16_bit_tokens<Family, tile::bf16>(info, layout, tokens)
             : detail::kernels_for_16_bit_tokens<Family, tile::f16>(info, layout, tokens);
}

/// The same for a router that splits its inputs.
template <class Family>
auto choose_router_kernels(DType tokens) {
  return tokens == DType::bfloat16 ? Family::template kernels<SplitInputs<tile::bf16>>()
                                   : Family::template kernels<SplitInputs<tile::f16>>();
}

}  // namespace turnout::cuda
