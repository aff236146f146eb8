// One MoE layer on the CPU, from C++ alone: a router, gated INT4 experts, and a shared expert with
// its gate. The result is checked against plain loops over the same codes and scales. On a GPU the
// calls are the same, with device memory, 16-bit floats and a stream in `Resources`.
//
//     cmake -S . -B build/cpp && cmake --build build/cpp
//     cmake --install build/cpp --prefix build/prefix
//     cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=$PWD/build/prefix
//     cmake --build build/example && build/example/layer
#include <turnout/info.h>
#include <turnout/layer.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <random>
#include <vector>

namespace {

using turnout::DType;
using turnout::view;
using Vector = std::vector<double>;

constexpr int64_t experts = 8, hidden = 256, inner = 128, tokens = 5;
constexpr int32_t top_k = 2, group_size = 32;

std::vector<float> random_values(int64_t count, double deviation) {
  static std::mt19937 engine;
  std::normal_distribution<float> normal(0, static_cast<float>(deviation));
  std::vector<float> values(count);
  for (float& value : values) value = normal(engine);
  return values;
}

/// What a checkpoint holds for a stack of INT4 matrices. Here they are random.
class Int4Weight {
 public:
  Int4Weight(int64_t count, int64_t outputs, int64_t inputs)
      : spec_{turnout::Format::int4, count, outputs, inputs, group_size},
        codes_(count * outputs * inputs / 2),
        scales_(count * outputs * inputs / group_size) {
    const auto values = random_values(count * outputs * inputs, 1 / std::sqrt(inputs));
    turnout::quantize(tensors(), view(values.data(), DType::float32, {count, outputs, inputs}));
  }

  turnout::WeightView tensors() const {
    const int64_t count = spec_.experts, outputs = spec_.out_features, inputs = spec_.in_features;
    return {.spec = spec_,
            .codes = view(codes_.data(), DType::uint8, {count, outputs, inputs / 2}),
            .scales = view(scales_.data(), DType::float32, {count, outputs, inputs / group_size})};
  }

  /// For the reference: one matrix times `x`.
  Vector times(int64_t expert, const Vector& x) const {
    Vector y(spec_.out_features);
    int64_t index = expert * spec_.out_features * spec_.in_features;
    for (double& sum : y) {
      for (const double input : x) {
        const int code = codes_[index / 2] >> (index % 2 * 4) & 15;  // The even input is low.
        sum += (code - 8) * input * scales_[index++ / group_size];
      }
    }
    return y;
  }

 private:
  turnout::WeightSpec spec_;
  std::vector<uint8_t> codes_;
  std::vector<float> scales_;
};

struct Mlp {
  explicit Mlp(int64_t count)
      : gate(count, inner, hidden), up(count, inner, hidden), down(count, hidden, inner) {}

  Int4Weight gate, up, down;
};

struct Checkpoint {
  Int4Weight router{1, experts, hidden};
  Mlp routed{experts};
  Mlp shared{1};
  Int4Weight shared_gate{1, 1, hidden};
};

/// Turnout owns no memory: a PackedWeight points into the caller's.
class Packer {
 public:
  turnout::PackedWeight pack(const Int4Weight& weight, const Int4Weight* gate = nullptr) {
    turnout::PackedWeight packed = {.spec = weight.tensors().spec, .gated = gate != nullptr};
    const size_t bytes = turnout::packed_expert_bytes(packed) * packed.spec.experts;
    packed.data = memory_.emplace_back(bytes / sizeof(Block)).data();
    const turnout::WeightView gate_tensors = gate ? gate->tensors() : turnout::WeightView{};
    turnout::prepack(packed, weight.tensors(), gate ? &gate_tensors : nullptr);
    return packed;
  }

  turnout::Experts pack(const Mlp& mlp) {
    return {.up = pack(mlp.up, &mlp.gate), .down = pack(mlp.down)};  // SwiGLU is the default.
  }

 private:
  struct alignas(turnout::packed_alignment) Block {
    std::byte bytes[turnout::packed_alignment];
  };
  std::vector<std::vector<Block>> memory_;
};

std::vector<float> run(const Checkpoint& weights, const std::vector<float>& x) {
  Packer packer;
  const turnout::Layer layer = {.router = packer.pack(weights.router),
                                .routing = {.top_k = top_k},
                                .experts = packer.pack(weights.routed),
                                .shared = packer.pack(weights.shared),
                                .shared_gate = packer.pack(weights.shared_gate)};
  std::vector<std::byte> workspace(turnout::layer_workspace_bytes(layer, tokens, DType::float32));
  std::vector<float> y(x.size());
  turnout::run_layer(view(y.data(), DType::float32, {tokens, hidden}),
                     view(x.data(), DType::float32, {tokens, hidden}), layer, {},
                     {.workspace = workspace.data(), .workspace_bytes = workspace.size()});
  return y;
}

/// The same layer for one token, in double precision and without Turnout.
Vector reference(const Checkpoint& weights, const Vector& x) {
  const auto sigmoid = [](double value) { return 1 / (1 + std::exp(-value)); };
  Vector y(hidden);
  const auto add = [&](const Mlp& mlp, int64_t expert, double weight) {
    const Vector gate = mlp.gate.times(expert, x);
    Vector activated = mlp.up.times(expert, x);
    for (int64_t i = 0; i < inner; ++i) activated[i] *= gate[i] * sigmoid(gate[i]);
    const Vector output = mlp.down.times(expert, activated);
    for (int64_t i = 0; i < hidden; ++i) y[i] += weight * output[i];
  };
  const Vector logits = weights.router.times(0, x);
  std::vector<int64_t> best(experts);
  std::iota(best.begin(), best.end(), 0);
  std::ranges::stable_sort(best, [&](int64_t a, int64_t b) { return logits[a] > logits[b]; });
  best.resize(top_k);
  double sum = 0;
  for (const int64_t expert : best) sum += std::exp(logits[expert]);
  for (const int64_t expert : best) add(weights.routed, expert, std::exp(logits[expert]) / sum);
  add(weights.shared, 0, sigmoid(weights.shared_gate.times(0, x)[0]));
  return y;
}

}  // namespace

int main() {
  const Checkpoint weights;
  const auto x = random_values(tokens * hidden, 1);
  const auto y = run(weights, x);

  std::cout << "Turnout " << turnout::version() << " on " << turnout::describe({}) << '\n';
  bool agrees = true;
  for (int64_t token = 0; token < tokens; ++token) {
    const auto row = x.begin() + token * hidden;
    const Vector expected = reference(weights, Vector(row, row + hidden));
    double distance = 0, norm = 0;
    for (int64_t i = 0; i < hidden; ++i) {
      distance = std::hypot(distance, y[token * hidden + i] - expected[i]);
      norm = std::hypot(norm, expected[i]);
    }
    std::cout << "token " << token << ": relative error " << distance / norm << '\n';
    agrees &= distance / norm < 1e-5;
  }
  return agrees ? 0 : 1;
}
