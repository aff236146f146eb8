// The operand lists of wgmma, which inline assembly wants spelled out for each width. A width of N
// has N / 2 sums per thread.
#pragma once

// clang-format off
#define TURNOUT_FOUR_SUMS(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define TURNOUT_EIGHT_SUMS(c, i) TURNOUT_FOUR_SUMS(c, i), TURNOUT_FOUR_SUMS(c, i + 4)

#define TURNOUT_SUMS_8(c) TURNOUT_FOUR_SUMS(c, 0)
#define TURNOUT_SUMS_16(c) TURNOUT_SUMS_8(c), TURNOUT_FOUR_SUMS(c, 4)
#define TURNOUT_SUMS_32(c) TURNOUT_SUMS_16(c), TURNOUT_EIGHT_SUMS(c, 8)
#define TURNOUT_SUMS_48(c) TURNOUT_SUMS_32(c), TURNOUT_EIGHT_SUMS(c, 16)
#define TURNOUT_SUMS_64(c) TURNOUT_SUMS_48(c), TURNOUT_EIGHT_SUMS(c, 24)
#define TURNOUT_SUMS_80(c) TURNOUT_SUMS_64(c), TURNOUT_EIGHT_SUMS(c, 32)
#define TURNOUT_SUMS_96(c) TURNOUT_SUMS_80(c), TURNOUT_EIGHT_SUMS(c, 40)
#define TURNOUT_SUMS_112(c) TURNOUT_SUMS_96(c), TURNOUT_EIGHT_SUMS(c, 48)
#define TURNOUT_SUMS_128(c) TURNOUT_SUMS_112(c), TURNOUT_EIGHT_SUMS(c, 56)
#define TURNOUT_SUMS_144(c) TURNOUT_SUMS_128(c), TURNOUT_EIGHT_SUMS(c, 64)
#define TURNOUT_SUMS_160(c) TURNOUT_SUMS_144(c), TURNOUT_EIGHT_SUMS(c, 72)
#define TURNOUT_SUMS_176(c) TURNOUT_SUMS_160(c), TURNOUT_EIGHT_SUMS(c, 80)
#define TURNOUT_SUMS_192(c) TURNOUT_SUMS_176(c), TURNOUT_EIGHT_SUMS(c, 88)

#define TURNOUT_NAMES_8 "%0, %1, %2, %3"
#define TURNOUT_NAMES_16 TURNOUT_NAMES_8 ", %4, %5, %6, %7"
#define TURNOUT_NAMES_32 TURNOUT_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TURNOUT_NAMES_48 TURNOUT_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TURNOUT_NAMES_64 TURNOUT_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TURNOUT_NAMES_80 TURNOUT_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TURNOUT_NAMES_96 TURNOUT_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TURNOUT_NAMES_112 TURNOUT_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define TURNOUT_NAMES_128 TURNOUT_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TURNOUT_NAMES_144 TURNOUT_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define TURNOUT_NAMES_160 TURNOUT_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TURNOUT_NAMES_176 TURNOUT_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define TURNOUT_NAMES_192 TURNOUT_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"

// Each width, with the numbers of the six operands that follow its sums.
#define TURNOUT_FOR_EACH_WIDTH(X) \
  X(8, 4, 5, 6, 7, 8, 9) \
  X(16, 8, 9, 10, 11, 12, 13) \
  X(32, 16, 17, 18, 19, 20, 21) \
  X(48, 24, 25, 26, 27, 28, 29) \
  X(64, 32, 33, 34, 35, 36, 37) \
  X(80, 40, 41, 42, 43, 44, 45) \
  X(96, 48, 49, 50, 51, 52, 53) \
  X(112, 56, 57, 58, 59, 60, 61) \
  X(128, 64, 65, 66, 67, 68, 69) \
  X(144, 72, 73, 74, 75, 76, 77) \
  X(160, 80, 81, 82, 83, 84, 85) \
  X(176, 88, 89, 90, 91, 92, 93) \
  X(192, 96, 97, 98, 99, 100, 101)
// clang-format on
