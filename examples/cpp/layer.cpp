// One MoE layer on the CPU, from C++ alone: quantize to INT4, prepack, run, and compare with the
// float weights. On a GPU the calls are the same, with device memory and a stream in `Resources`.
//
//     cmake -S . -B build/cpp && cmake --build build/cpp
//     cmake --install build/cpp --prefix build/prefix
//     cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=$PWD/build/prefix
//     cmake --build build/example && build/example/layer
#include <turnout/experts.h>
#include <turnout/info.h>

#include <cmath>
#include <cstdint>
#include <iostream>
#include <random>
#include <vector>

namespace {

using turnout::DType;
using turnout::view;

constexpr int64_t experts = 8, hidden = 256, inner = 128, tokens = 5;
constexpr int32_t top_k = 2, group_size = 32;

std::vector<float> random_values(int64_t count, float deviation) {
  static std::mt19937 engine;
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(engine);
  return values;
}

/// Turnout owns no memory: a PackedWeight points into the caller's.
class OwnedWeight {
 public:
  explicit OwnedWeight(const turnout::WeightView& weight) : packed_{.spec = weight.spec} {
    memory_.resize(turnout::packed_expert_bytes(packed_) * experts / sizeof(Block));
    packed_.data = memory_.data();
    turnout::prepack(packed_, weight);
  }
  OwnedWeight(const OwnedWeight&) = delete;
  OwnedWeight& operator=(const OwnedWeight&) = delete;

  const turnout::PackedWeight& packed() const { return packed_; }

 private:
  struct alignas(turnout::packed_alignment) Block {
    std::byte bytes[turnout::packed_alignment];
  };
  std::vector<Block> memory_;
  turnout::PackedWeight packed_;
};

OwnedWeight pack_floats(const std::vector<float>& values, int64_t outputs, int64_t inputs) {
  return OwnedWeight({.spec = {turnout::Format::float32, experts, outputs, inputs},
                      .codes = view(values.data(), DType::float32, {experts, outputs, inputs})});
}

OwnedWeight pack_int4(const std::vector<float>& values, int64_t outputs, int64_t inputs) {
  std::vector<uint8_t> codes(values.size() / 2);
  std::vector<float> scales(values.size() / group_size);
  const turnout::WeightView quantized = {
      .spec = {turnout::Format::int4, experts, outputs, inputs, group_size},
      .codes = view(codes.data(), DType::uint8, {experts, outputs, inputs / 2}),
      .scales = view(scales.data(), DType::float32, {experts, outputs, inputs / group_size})};
  turnout::quantize(quantized, view(values.data(), DType::float32, {experts, outputs, inputs}));
  return OwnedWeight(quantized);
}

std::vector<float> run(const OwnedWeight& up, const OwnedWeight& down, const std::vector<float>& x,
                       const std::vector<float>& logits) {
  const turnout::Experts layer = {.up = up.packed(),
                                  .down = down.packed(),
                                  .activation = {.kind = turnout::ActivationKind::gelu}};
  std::vector<std::byte> workspace(
      turnout::experts_workspace_bytes(layer, tokens, top_k, DType::float32));
  std::vector<float> y(x.size());
  turnout::run_moe(view(y.data(), DType::float32, {tokens, hidden}),
                   view(x.data(), DType::float32, {tokens, hidden}),
                   view(logits.data(), DType::float32, {tokens, experts}), {.top_k = top_k}, layer,
                   {}, {.workspace = workspace.data(), .workspace_bytes = workspace.size()});
  return y;
}

}  // namespace

int main() {
  const auto up = random_values(experts * inner * hidden, 0.06F);
  const auto down = random_values(experts * hidden * inner, 0.09F);
  const auto x = random_values(tokens * hidden, 1);
  const auto logits = random_values(tokens * experts, 1);

  const auto exact =
      run(pack_floats(up, inner, hidden), pack_floats(down, hidden, inner), x, logits);
  const auto rounded = run(pack_int4(up, inner, hidden), pack_int4(down, hidden, inner), x, logits);

  double distance = 0, norm = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    distance += std::pow(rounded[i] - exact[i], 2);
    norm += std::pow(exact[i], 2);
  }
  std::cout << "Turnout " << turnout::version() << " on " << turnout::describe({}) << '\n'
            << "INT4 against float32 weights: relative error " << std::sqrt(distance / norm)
            << '\n';
}
