// Probes ptx/arithmetic.h, on every 16-bit code and on floats at and beside every rounding tie.
#include "turnout/tile/ptx/arithmetic.h"

#include <functional>

#include "number_format.h"
#include "probe.h"

namespace turnout::probe {
namespace {

namespace ptx = tile::ptx;

struct Operands {
  uint32_t a;
  uint32_t b;
  uint32_t c;
};

enum class Operation {
  permute,
  and_or,
  repeat_low,
  repeat_high,
  subtract_pair,
  multiply_pair,
  multiply_add_pair,
  narrow_pair,
  widen_pair,
  narrow_e4m3_pair,
  widen_e4m3_pair,
  narrow_s8,
  min_nan,
  max_nan,
  exp2_approx,
  reciprocal_approx,
};

struct Params {
  Operation operation;
  const Operands* operands;
  uint64_t* results;
  int count;
};

template <class T>
TURNOUT_DEVICE uint64_t apply(Operation operation, Operands in) {
  const float x = __uint_as_float(in.a);
  const float y = __uint_as_float(in.b);
  switch (operation) {
    case Operation::permute: return ptx::permute(in.a, in.b, in.c);
    case Operation::and_or: return ptx::and_or(in.a, in.b, in.c);
    case Operation::repeat_low: return ptx::repeat_half<0>(in.a);
    case Operation::repeat_high: return ptx::repeat_half<1>(in.a);
    case Operation::subtract_pair: return ptx::subtract_pair<T>(in.a, in.b);
    case Operation::multiply_pair: return ptx::multiply_pair<T>(in.a, in.b);
    case Operation::multiply_add_pair: return ptx::multiply_add_pair<T>(in.a, in.b, in.c);
    case Operation::narrow_pair: return ptx::narrow_pair<T>(x, y);
    case Operation::narrow_e4m3_pair: return ptx::narrow_e4m3_pair(x, y);
    case Operation::widen_e4m3_pair: return ptx::widen_e4m3_pair(static_cast<uint16_t>(in.a >> 16));
    case Operation::narrow_s8: return static_cast<uint32_t>(ptx::narrow_s8(x));
    case Operation::min_nan: return __float_as_uint(ptx::min_nan(x, y));
    case Operation::max_nan: return __float_as_uint(ptx::max_nan(x, y));
    case Operation::exp2_approx: return __float_as_uint(ptx::exp2_approx(x));
    case Operation::reciprocal_approx: return __float_as_uint(ptx::reciprocal_approx(x));
    case Operation::widen_pair: break;
  }
  const tile::FloatPair pair = ptx::widen_pair<T>(in.a);
  return uint64_t{__float_as_uint(pair.high)} << 32 | __float_as_uint(pair.low);
}

template <class T>
__global__ void apply_to_all(const Params params) {
  for (int i = static_cast<int>(threadIdx.x); i < params.count; i += static_cast<int>(blockDim.x)) {
    params.results[i] = apply<T>(params.operation, params.operands[i]);
  }
}

/// Every high half of `a`, under low halves that are ties for bf16 and f16, or just beside them.
std::vector<Operands> make_operands() {
  std::mt19937 generator(1);
  const auto random = [&] { return static_cast<uint32_t>(generator()); };
  std::vector<Operands> operands;
  for (uint32_t high = 0; high <= 0xFFFF; ++high) {
    for (const uint32_t low : {0U, 1U, 0x1000U, 0x3000U, 0x8000U, 0xFFFFU, random() >> 16}) {
      const uint32_t a = high << 16 | low;
      const uint32_t nearby = a ^ (random() & 0x81FF81FF);
      operands.push_back({a, random() % 2 == 0 ? random() : nearby, random()});
    }
  }
  const uint32_t specials[] = {0, 0x80000000, 1, 0x3F800000, 0x7F800000, 0xFF800000, 0xFFC00001};
  for (const uint32_t a : specials) {
    for (const uint32_t b : specials) operands.push_back({a, b, random()});
  }
  return operands;
}

/// Calls `judge` with the check, each set of operands and the device's result for it.
template <class T, class Judge>
void judge_each(const std::string& name, Operation operation, Judge judge) {
  static const std::vector<Operands> operands = make_operands();
  const DeviceArray<Operands> on_device(operands);
  const DeviceArray<uint64_t> results(operands.size());
  cuda::launch(apply_to_all<T>, {.threads = 256},
               {operation, on_device.data(), results.data(), static_cast<int>(operands.size())},
               nullptr);
  const std::vector<uint64_t> got = results.download();
  Check check(name);
  for (size_t i = 0; i < got.size(); ++i) judge(check, operands[i], got[i]);
}

template <class T = tile::bf16, class Reference>
void expect(const std::string& name, Operation operation, Reference reference) {
  judge_each<T>(name, operation, [&](Check& check, Operands in, uint64_t got) {
    check.equal(got, reference(in), uint64_t{in.a} << 32 | in.b);
  });
}

double real(uint32_t bits) { return f32_format.decode(bits); }

uint32_t permuted(Operands in) {
  uint32_t result = 0;
  for (int i = 3; i >= 0; --i) {
    const uint32_t nibble = in.c >> 4 * i & 15;
    const uint32_t byte = (nibble % 8 < 4 ? in.a : in.b) >> nibble % 4 * 8 & 255;
    result = result << 8 | (nibble < 8 ? byte : (byte < 128 ? 0 : 255));
  }
  return result;
}

template <class T>
void probe_pairs(const std::string& type, NumberFormat format) {
  // A double holds any product exactly, and rounds a difference too finely to matter.
  const auto pairwise = [=](auto combine) {
    return [=](Operands in) {
      const auto half = [&](int shift) {
        return format.encode(combine(format.decode(in.a >> shift), format.decode(in.b >> shift)));
      };
      return half(16) << 16 | half(0);
    };
  };
  expect<T>("subtract_pair " + type, Operation::subtract_pair, pairwise(std::minus<double>()));
  expect<T>("multiply_pair " + type, Operation::multiply_pair, pairwise(std::multiplies<double>()));
  expect<T>("multiply_add_pair " + type, Operation::multiply_add_pair, [=](Operands in) {
    const auto half = [&](int shift) {
      const double product = format.decode(in.a >> shift) * format.decode(in.b >> shift);
      const double addend = format.decode(in.c >> shift);
      // A product may be a tie, which an addend too small for a double still breaks.
      const bool lost = std::isfinite(product) && addend != 0 && product + addend == product;
      return format.encode(lost ? std::nextafter(product, addend * HUGE_VAL) : product + addend);
    };
    return half(16) << 16 | half(0);
  });
  expect<T>("narrow_pair " + type, Operation::narrow_pair, [=](Operands in) {
    return format.encode(real(in.b)) << 16 | format.encode(real(in.a));
  });
  expect<T>("widen_pair " + type, Operation::widen_pair, [=](Operands in) {
    const auto wide = [&](uint32_t code) {
      return tile::same_type<T, tile::bf16> ? code << 16 : f32_format.encode(format.decode(code));
    };
    return uint64_t{wide(in.a >> 16)} << 32 | wide(in.a & 0xFFFF);
  });
}

uint32_t extreme(Operands in, bool largest) {
  if (std::isnan(real(in.a)) || std::isnan(real(in.b))) return f32_format.nan();
  const auto rank = [](uint32_t bits) { return bits >> 31 != 0 ? ~bits : bits | 0x80000000; };
  return (rank(in.a) > rank(in.b)) == largest ? in.a : in.b;
}

template <class Function>
void expect_approximation(const std::string& name, Operation operation, double relative_error,
                          Function function) {
  constexpr double least_normal = 0x1p-126;
  const auto flush = [](double x) { return std::abs(x) < least_normal ? x * 0 : x; };
  judge_each<tile::bf16>(name, operation, [&](Check& check, Operands in, uint64_t got) {
    const double exact = function(flush(real(in.a)));
    // At the ends of the range, the error decides whether the result is flushed or overflows.
    for (const double edge : {least_normal, 0x1p128}) {
      if (std::abs(std::abs(exact) / edge - 1) <= relative_error) return;
    }
    const uint32_t rounded = f32_format.encode(flush(exact));
    if (std::isnormal(real(rounded))) {
      check.near(real(static_cast<uint32_t>(got)), exact, relative_error, in.a);
    } else {
      check.equal(got, rounded, in.a);
    }
  });
}

}  // namespace

void probe_arithmetic() {
  expect("permute", Operation::permute, permuted);
  expect("and_or", Operation::and_or, [](Operands in) { return ~(~(in.a & in.b) & ~in.c); });
  expect("repeat_half 0", Operation::repeat_low,
         [](Operands in) { return in.a << 16 | (in.a & 0xFFFF); });
  expect("repeat_half 1", Operation::repeat_high,
         [](Operands in) { return in.a >> 16 | (in.a & 0xFFFF0000); });
  probe_pairs<tile::bf16>("bf16", bf16_format);
  probe_pairs<tile::f16>("f16", f16_format);
  expect("narrow_e4m3_pair", Operation::narrow_e4m3_pair, [](Operands in) {
    return e4m3_format.encode(real(in.b)) << 8 | e4m3_format.encode(real(in.a));
  });
  expect("widen_e4m3_pair", Operation::widen_e4m3_pair, [](Operands in) {
    return f16_format.encode(e4m3_format.decode(in.a >> 24)) << 16 |
           f16_format.encode(e4m3_format.decode(in.a >> 16));
  });
  expect("narrow_s8", Operation::narrow_s8, [](Operands in) {
    const double x = std::isnan(real(in.a)) ? 0 : std::clamp(real(in.a), -128.0, 127.0);
    return static_cast<uint32_t>(static_cast<int>(x - std::remainder(x, 1.0)));
  });
  expect("min_nan", Operation::min_nan, [](Operands in) { return extreme(in, false); });
  expect("max_nan", Operation::max_nan, [](Operands in) { return extreme(in, true); });
  // The PTX manual allows 2 and 1 units in the last place from the rounded result, which is itself
  // up to half a unit from the exact one.
  expect_approximation("exp2_approx", Operation::exp2_approx, 2.5 * 0x1p-23,
                       [](double x) { return std::exp2(x); });
  expect_approximation("reciprocal_approx", Operation::reciprocal_approx, 1.5 * 0x1p-23,
                       [](double x) { return 1 / x; });
}

}  // namespace turnout::probe
