// The first include of a file in isa/. The headers of this folder are compiled once for each
// instruction set, between TURNOUT_BEGIN_TARGET and TURNOUT_END_TARGET, and have internal linkage.
//
// Every shared header that they use is included here, before the target changes. If the target
// were a compiler flag, a shared inline function could be compiled for AVX-512, and the linker
// could pick that copy for callers on any CPU.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/activation_scale.h"
#include "core/numbers.h"
#include "core/portable.h"
#include "cpu/kernels.h"

#define TURNOUT_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define TURNOUT_BEGIN_TARGET(features) \
  TURNOUT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TURNOUT_END_TARGET TURNOUT_PRAGMA(clang attribute pop)
#define TURNOUT_UNROLL TURNOUT_PRAGMA(unroll)
#define TURNOUT_KEEP_LOOP TURNOUT_PRAGMA(nounroll)
#else
#define TURNOUT_BEGIN_TARGET(features) TURNOUT_PRAGMA(GCC target(features))
#define TURNOUT_END_TARGET
#define TURNOUT_UNROLL TURNOUT_PRAGMA(GCC unroll 16)
#define TURNOUT_KEEP_LOOP TURNOUT_PRAGMA(GCC unroll 1)
#endif

/// Makes the compiler forget what it knows of a value, which stays in a register. It is no
/// instruction.
#define TURNOUT_PIN(value, constraint) asm("" : constraint(value))

/// For functions whose arguments and results must stay in a kernel's registers.
#define TURNOUT_INLINE inline __attribute__((always_inline))
