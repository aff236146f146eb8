// Spells a kernel's parameters as integers in a symbol's name, where `turnout.tile` reads them.
// python/turnout/tile/_kernel.py has the same codes.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile {

template <class T, int Batches, int Depth, int Rows, int Columns>
class Global;
template <class T>
struct Tma;

namespace detail {

template <class T, class... Choices>
__host__ __device__ constexpr int position_among() {
  int position = 0;
  return ((++position, same_type<T, Choices>) || ...) ? position : 0;
}

/// Zero for any other type.
template <class T>
inline constexpr int type_code = position_among<
    Plain<T>, float, int32_t, bf16, f16, e4m3, s8, double, bool, int8_t, uint8_t, int16_t, uint16_t,
    uint32_t, long, long long, unsigned long, unsigned long long>();

template <int... Values>
struct Codes {};

/// Kind, type, whether it is const, size, and four extents.
template <int Kind, class Parameter, class T, int B = -1, int D = -1, int R = -1, int C = -1>
using CodesFor = Codes<Kind, type_code<T>, !same_type<T, Plain<T>>, sizeof(Parameter), B, D, R, C>;

template <class T>
struct ParameterCodes {
  using Type = CodesFor<0, T, T>;
};
template <class T>
struct ParameterCodes<T*> {
  using Type = CodesFor<1, T*, T>;
};
template <class T, int B, int D, int R, int C>
struct ParameterCodes<Global<T, B, D, R, C>> {
  using Type = CodesFor<2, Global<T, B, D, R, C>, T, B, D, R, C>;
};
template <class T>
struct ParameterCodes<Tma<T>> {
  using Type = CodesFor<3, Tma<T>, T>;
};

/// One flat list, because a mangled name abbreviates a type that it has spelled before.
template <int... First, int... Second>
__host__ __device__ Codes<First..., Second...> operator+(Codes<First...>, Codes<Second...>);

template <class... Parameters>
__host__ __device__ auto signature_of(void (*kernel)(Parameters...))
    -> decltype((Codes<>{} + ... + typename ParameterCodes<Parameters>::Type{}));

template <class Signature>
__device__ char signature_symbol;

}  // namespace detail
}  // namespace turnout::tile
