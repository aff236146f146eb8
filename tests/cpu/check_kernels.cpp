// Checks every format on each instruction set named on the command line, against FP64.
// It needs no Python, so it also runs under an emulator: see run.sh.
#include <cstdio>
#include <string>

#include "core/tuning.h"
#include "problem.h"

namespace turnout::check {
namespace {

struct Case {
  Format format;
  Compute compute = Compute::native;
  int32_t group_size = 0;
  bool has_zeros = false;
  DType scale_type = DType::float32;
  DType x_type = DType::bfloat16;

  WeightSpec spec(int64_t experts, int64_t outputs, int64_t inputs) const {
    return {format, experts, outputs, inputs, group_size, scale_type, has_zeros};
  }
};

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (const DType x : {DType::bfloat16, DType::float16}) {
    const auto add = [&](Case next) { next.x_type = x, cases.push_back(next); };
    add({x == DType::bfloat16 ? Format::bfloat16 : Format::float16});
    for (const Format format : {Format::float32, Format::mxfp4, Format::nvfp4}) add({format});
    for (const Compute compute : {Compute::native, Compute::fp8}) {
      add({Format::fp8, compute});
      add({Format::fp8_block, compute, 0, false, x});
    }
    add({Format::int8, Compute::int8});
    for (const int32_t group : {0, 32, 64, 128}) {
      const bool has_zeros = (group == 0 || group == 64) == (x == DType::bfloat16);
      const DType scale_type = group == 32 ? DType::float32 : x;
      add({Format::int8, Compute::native, group, has_zeros, scale_type});
      for (const Compute compute : {Compute::native, Compute::int8, Compute::fp8}) {
        add({Format::int4, compute, group, has_zeros, scale_type});
      }
    }
  }
  cases.push_back({.format = Format::bfloat16, .x_type = DType::float32});
  return cases;
}

std::vector<std::string> sets;
std::string subject;
int checks = 0;
int failures = 0;

void expect(bool holds, const char* what, double value = 0) {
  ++checks;
  if (holds || ++failures > 40) return;
  std::printf("FAILED on %s, %s: %s (%g)\n", tuning().cpu_isa.c_str(), subject.c_str(), what,
              value);
}

template <class Check>
void on_each_set(const Check& check) {
  for (const std::string& set : sets) {
    set_tuning("cpu_isa=" + set);
    check();
  }
}

void run_linear(const LinearCall& call, int32_t threads) {
  const Tensor workspace = bytes(cpu_backend().linear_workspace_bytes(call.x, call.weight));
  cpu_backend().linear(call, {.workspace = workspace.view.data, .threads = threads});
}

void check_linear(const Case& kind, int64_t rows, int64_t outputs, int64_t inputs) {
  const Weight weight = Weight::random(kind.spec(1, outputs, inputs));
  const Packed packed(weight, nullptr, kind.compute);
  const Weight unpacked(weight.spec);
  cpu_backend().unpack(unpacked.view(), nullptr, packed.weight, {});
  expect(unpacked.codes == weight.codes && unpacked.scales == weight.scales &&
             unpacked.zeros == weight.zeros && unpacked.globals == weight.globals,
         "unpack differs");

  const Tensor x = Tensor::random(kind.x_type, {rows, inputs});
  std::vector<Row> expected;
  for (int64_t r = 0; r < rows; ++r) expected.push_back(weight.times(0, x.row(r), kind.compute));
  on_each_set([&] {
    const Tensor out(DType::float32, {rows, outputs});
    run_linear({out.view, x.view, packed.weight}, 3);
    for (int64_t r = 0; r < rows; ++r) {
      const double error = error_of(out.row(r), expected[r]);
      expect(error < 1e-5, "a row of linear is wrong", error);
    }
    const Tensor again(DType::float32, {rows, outputs});
    for (int64_t first = 0, height = 1; first < rows; first += height++) {
      const int64_t count = std::min(height, rows - first);
      run_linear({again.rows(first, count), x.rows(first, count), packed.weight}, 1);
    }
    expect(again == out, "bits depend on the batch");
  });
}

/// Rows of the extreme codes, which saturate 16-bit accumulators, and rows of all codes.
void check_int8_linear(int64_t rows, int64_t outputs, int64_t inputs) {
  Weight weight = Weight::random(Case{Format::int8}.spec(1, outputs, inputs));
  const Tensor x(DType::int8, {rows, inputs});
  for (const Tensor& tensor : {x, weight.codes}) {
    for (int64_t i = 0; i < tensor.size; ++i) {
      const int64_t row = i / inputs;
      tensor.at<int8_t>(i) = static_cast<int8_t>(row == 0 ? -128 : row == 1 ? 127 : i * 37 + row);
    }
  }
  const Packed packed(weight, nullptr, Compute::int8);
  on_each_set([&] {
    const Tensor out(DType::int32, {rows, outputs});
    run_linear({out.view, x.view, packed.weight}, 2);
    for (int64_t i = 0; i < out.size; ++i) {
      int64_t sum = 0;
      for (int64_t k = 0; k < inputs; ++k) {
        sum += x.at<int8_t>(i / outputs * inputs + k) *
               weight.codes.at<int8_t>(i % outputs * inputs + k);
      }
      expect(out.at<int32_t>(i) == sum, "an integer sum is wrong", out.at<int32_t>(i));
    }
  });
}

Row expert_output(const Case& kind, const Weight* weights, int64_t expert, const Row& x) {
  Row hidden = weights[0].times(expert, x, kind.compute);
  const Row gate = weights[1].times(expert, x, kind.compute);
  const bool narrows = kind.x_type == DType::bfloat16 || kind.compute != Compute::native;
  for (size_t i = 0; i < hidden.size(); ++i) {
    hidden[i] *= gate[i] / (1 + std::exp(-gate[i]));
    if (narrows) hidden[i] = bf16_to_float(float_to_bf16(static_cast<float>(hidden[i])));
  }
  return weights[2].times(expert, hidden, kind.compute);
}

void check_layer(const Case& kind, int64_t tokens, int64_t hidden, int64_t inner) {
  constexpr int32_t experts = 3, top_k = 2;
  const Weight weights[] = {Weight::random(kind.spec(experts, inner, hidden)),
                            Weight::random(kind.spec(experts, inner, hidden)),
                            Weight::random(kind.spec(experts, hidden, inner))};
  const Packed up(weights[0], &weights[1], kind.compute), down(weights[2], nullptr, kind.compute);
  const Tensor x = Tensor::random(kind.x_type, {tokens, hidden});
  const Tensor gains = Tensor::random(DType::float32, {tokens, top_k});
  const Tensor ids(DType::int32, {tokens, top_k});
  std::vector<Row> expected(tokens, Row(hidden));
  for (int32_t route = 0; route < ids.size; ++route) {
    const int32_t id = ids.at<int32_t>(route) = route * 5 % 7 % (experts + 1) - 1;
    if (id < 0) continue;
    const Row y = expert_output(kind, weights, id, x.row(route / top_k));
    for (int64_t i = 0; i < hidden; ++i) expected[route / top_k][i] += gains[route] * y[i];
  }
  on_each_set([&] {
    const Tensor out(kind.x_type, {tokens, hidden});
    const LayerCall call{
        out.view, x.view, ids.view, gains.view, {}, {top_k}, {up.weight, down.weight}};
    const Tensor workspace =
        bytes(cpu_backend().layer_workspace_bytes(call.experts, tokens, top_k, kind.x_type));
    cpu_backend().layer(
        {.routed = {.experts = call,
                    .experts_resources = {.workspace = workspace.view.data, .threads = 3}}});
    for (int64_t t = 0; t < tokens; ++t) {
      // Narrowing the output costs up to 2^-8, and a hidden value near a tie may round either way.
      const double error = error_of(out.row(t), expected[t]);
      expect(error < 0x1p-7, "a row of the layer is wrong", error);
    }
  });
}

}  // namespace
}  // namespace turnout::check

int main(int count, char** arguments) {
  using namespace turnout::check;
  sets.assign(arguments + 1, arguments + count);
  if (sets.empty()) sets.emplace_back();
  for (const Case& kind : all_cases()) {
    subject = "format " + std::to_string(static_cast<int>(kind.format)) + ", compute " +
              std::to_string(static_cast<int>(kind.compute)) + ", group " +
              std::to_string(kind.group_size) + ", x type " +
              std::to_string(static_cast<int>(kind.x_type));
    check_linear(kind, 2, 5, 3);
    check_linear(kind, 37, 70, 571);
    check_layer(kind, 9, 130, 150);
  }
  subject = "tall blocks";
  check_linear({turnout::Format::int4, turnout::Compute::int8, 128}, 250, 17, 200);
  check_linear({turnout::Format::bfloat16}, 250, 17, 200);
  subject = "int8_linear";
  check_int8_linear(35, 67, 1041);
  check_int8_linear(2, 2, 131071);
  on_each_set([] { std::puts(turnout::cpu_backend().describe({}).c_str()); });
  std::printf("%d of %d checks failed\n", failures, checks);
  return failures == 0 ? 0 : 1;
}
