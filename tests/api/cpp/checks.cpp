// What only a C++ caller can pass: its own views, pointers and enums. Prints each failure.
#include <turnout/error.h>
#include <turnout/experts.h>
#include <turnout/info.h>
#include <turnout/layer.h>
#include <turnout/linear.h>
#include <turnout/plan.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <source_location>
#include <string_view>
#include <vector>

namespace {

using namespace turnout;
using Where = std::source_location;

int failures = 0;
int allocations = 0;

void expect(bool holds, std::string_view detail = "", Where where = Where::current()) {
  if (holds) return;
  ++failures;
  std::cout << "line " << where.line() << " failed: " << detail << '\n';
}

template <class Error = ValueError>
void expect_refusal(std::string_view words, auto call, Where where = Where::current()) {
  try {
    call();
    expect(false, "nothing was thrown", where);
  } catch (const Error& error) {
    expect(std::string_view(error.what()).find(words) != std::string_view::npos, error.what(),
           where);
  }
}

TensorView matrix(const void* data, DType type, std::array<int64_t, 2> shape,
                  std::array<int64_t, 2> strides) {
  TensorView tensor = view(data, type, {shape[0], shape[1]});
  tensor.strides[0] = strides[0];
  tensor.strides[1] = strides[1];
  return tensor;
}

/// The matrix {{1, 2}, {3, 4}}, packed from a transposed view.
struct SmallWeight {
  static constexpr float transposed[] = {1, 3, 2, 4};
  alignas(packed_alignment) std::byte memory[1 << 16];
  PackedWeight packed = {.spec = {Format::float32, 1, 2, 2}, .data = memory};
  WeightView portable = {packed.spec, view(transposed, DType::float32, {1, 2, 2})};

  SmallWeight() {
    expect(packed_expert_bytes(packed) <= sizeof memory);
    std::swap(portable.codes.strides[1], portable.codes.strides[2]);
    prepack(packed, portable);
  }
};

void strided_linear_with_any_workspace_alignment(const PackedWeight& weight) {
  for (const size_t misalignment : {0, 1, 255}) {
    // Each row holds x, out, and a value that nothing may touch.
    std::array<float, 10> rows = {1, 10, -1, -1, 7, 2, 20, -1, -1, 7};
    const TensorView x = matrix(&rows[0], DType::float32, {2, 2}, {5, 1});
    std::array<float, 4> transposed_out = {};
    const size_t bytes = linear_workspace_bytes(x, weight);
    std::vector<std::byte> workspace(misalignment + bytes);
    const Resources resources = {workspace.data() + misalignment, bytes};
    linear(matrix(&transposed_out, DType::float32, {2, 2}, {1, 2}), x, weight, {}, resources);
    expect(transposed_out == std::array<float, 4>{21, 42, 43, 86});
    linear(matrix(&rows[2], DType::float32, {2, 2}, {5, 1}), x, weight, {}, resources);
    expect(rows == std::array<float, 10>{1, 10, 21, 43, 7, 2, 20, 42, 86, 7});
  }
}

void plan_of_strided_ids() {
  const int64_t transposed[] = {2, 2, -1, 0, 2, 0};
  std::array<int32_t, 4> counts;
  std::array<int32_t, 5> offsets;
  std::array<int32_t, 6> token, expert, slot, inverse;
  const auto of = [](auto& values) { return view(&values, DType::int32, {std::ssize(values)}); };
  Plan out = {of(counts), of(offsets), of(token), of(expert), of(slot), of(inverse)};
  const TensorView ids = matrix(transposed, DType::int64, {3, 2}, {1, 3});
  std::vector<std::byte> workspace(plan_workspace_bytes({}, 6, 4));
  const Resources resources = {workspace.data(), workspace.size()};
  plan(out, ids, 4, resources);
  expect(offsets == std::array{0, 2, 2, 5, 5});
  expect(slot == std::array{1, 5, 0, 2, 3, -1});
  out.inverse = out.packed_slot;
  expect_refusal("packed_slot overlaps inverse", [&] { plan(out, ids, 4, resources); });
}

void bad_views(const PackedWeight& weight) {
  std::array<float, 8> in = {};
  std::array<float, 4> result = {5, 5, 5, 5};
  const TensorView x = view(&in, DType::float32, {2, 2});
  const TensorView out = view(&result, DType::float32, {2, 2});
  std::vector<std::byte> workspace(linear_workspace_bytes(x, weight));
  const auto with = [&](TensorView output, TensorView input) {
    return [&, output, input] {
      linear(output, input, weight, {}, {workspace.data(), workspace.size()});
    };
  };
  expect_refusal("x is missing", with(out, {}));
  expect_refusal("x has a null pointer", with(out, view(nullptr, DType::float32, {2, 2})));
  const auto* odd_address = reinterpret_cast<const std::byte*>(&in) + 1;
  expect_refusal("aligned to 4 bytes", with(out, view(odd_address, DType::float32, {2, 2})));
  expect_refusal("none may be negative", with(out, matrix(&in[4], x.dtype, {2, 2}, {-2, 1})));
  expect_refusal("63 bits", with(out, matrix(&in, x.dtype, {2, 2}, {int64_t{1} << 62, 1})));
  expect_refusal("elements may overlap", with(matrix(&result, x.dtype, {2, 2}, {1, 1}), x));
  expect_refusal("out overlaps x", with(view(&in[3], x.dtype, {2, 2}), x));
  expect_refusal("out overlaps weight", with(view(weight.data, x.dtype, {2, 2}), x));
  expect_refusal("x is on cuda:1", with(out, view(&in, x.dtype, {2, 2}, {DeviceType::cuda, 1})));
  expect_refusal<TypeError>("unknown value 99", with(out, view(&in, DType{99}, {2, 2})));
  expect_refusal("rank of shape is 5", [&] { view(&in, x.dtype, {1, 1, 1, 1, 1}); });
  expect_refusal("size -2", [&] { view(&in, x.dtype, {-2, 1}); });
  expect_refusal("threads is -1", [&] { linear(out, x, weight, {}, {.threads = -1}); });
  expect(result == std::array<float, 4>{5, 5, 5, 5}, "a refused call wrote its output");
}

void bad_weights(const SmallWeight& good) {
  const auto changed = [&](auto change) {
    return [&, change] {
      PackedWeight packed = good.packed;
      WeightView portable = good.portable;
      change(packed, portable);
      prepack(packed, portable);
    };
  };
  expect_refusal("aligned to 64", changed([](auto& packed, auto&) {
                   packed.data = static_cast<std::byte*>(packed.data) + 16;
                 }));
  expect_refusal("gate is missing", changed([](auto& packed, auto&) { packed.gated = true; }));
  expect_refusal("turnout::Format", changed([](auto& p, auto&) { p.spec.format = Format{40}; }));
  expect_refusal("group_size 32",
                 changed([](auto& packed, auto&) { packed.spec.group_size = 32; }));
  expect_refusal("spec differs", changed([](auto&, auto& weight) { weight.spec.experts = 2; }));
  expect_refusal("scales was given", changed([](auto&, auto& w) { w.scales = w.codes; }));
  expect_refusal("prepack float weights", [&] { quantize(good.portable, good.portable.codes); });

  Experts experts = {.up = good.packed, .down = good.packed};
  const auto size = [&] { return experts_workspace_bytes(experts, 1, 1, DType::float32); };
  expect(size() > 0);
  experts.down.spec.in_features = 3;
  expect_refusal("down has shape [1, 2, 3]", size);
  experts.down = good.packed;
  experts.down.gated = true;
  expect_refusal("down is gated", size);
  if (!built_with_cuda()) {
    expect_refusal<DeviceError>("built without CUDA", [] { describe({DeviceType::cuda, 0}); });
  }
}

/// The same matrix where it lies, before and after a write.
void linear_in_place() {
  float values[] = {1, 3, 2, 4};
  TensorView transposed = view(values, DType::float32, {1, 2, 2});
  std::swap(transposed.strides[1], transposed.strides[2]);
  const PackedWeight weight = in_place(transposed);
  const float x[] = {10, 1};
  float y[2] = {};
  const TensorView input = view(x, DType::float32, {1, 2});
  std::vector<std::byte> workspace(linear_workspace_bytes(input, weight));
  const auto multiply = [&](void* out) {
    linear(view(out, DType::float32, {1, 2}), input, weight, {},
           {workspace.data(), workspace.size()});
  };
  multiply(y);
  expect(is_readable(weight) && y[0] == 12 && y[1] == 34);
  values[0] = 5;
  multiply(y);
  expect(y[0] == 52 && y[1] == 34);

  expect_refusal("out overlaps weight", [&] { multiply(values); });
  expect_refusal("read in place", [&] { prepack(weight, {weight.spec, transposed}); });
  const TensorView plain = view(values, DType::float32, {1, 2, 2});
  expect_refusal("gate has strides", [&] { in_place(transposed, &plain); });
  expect_refusal<TypeError>("int8", [&] { in_place(view(values, DType::int8, {1, 2, 2})); });
}

/// Layers of hidden size 2 that have the same matrix everywhere, and no activation.
class SmallLayer {
 public:
  static constexpr std::array<float, 2> untouched = {5, 5};

  explicit SmallLayer(const PackedWeight& weight) {
    const Experts one = {.up = weight, .down = weight, .activation = {ActivationKind::identity}};
    // The router chooses between two experts, of which the map leaves the second out.
    layer = {.router = weight,
             .router_bias = view(router_bias, DType::float32, {2}),
             .routing = {.top_k = 2},
             .experts = one,
             .shared = one,
             .shared_gate = in_place(view(gate, DType::float32, {1, 1, 2}))};
    options.expert_map = view(map, DType::int32, {2});
    workspace.assign(layer_workspace_bytes(layer, 1, DType::float32), std::byte{0xFF});
    resources = {workspace.data(), workspace.size()};
  }

  void run() const { run_layer(out, input, layer, options, resources); }

  // With x = {1, 2} the logits are {5, 11} + {6, 0}, the gate's is 0, and an expert gives {27, 59}.
  float x[2] = {1, 2}, router_bias[2] = {6, 0}, gate[2] = {2, -1};
  int32_t map[2] = {0, -1};
  std::array<float, 2> y = untouched;
  TensorView input = view(x, DType::float32, {1, 2}), out = view(&y, DType::float32, {1, 2});
  Layer layer;
  LayerOptions options;
  std::vector<std::byte> workspace;
  Resources resources;
};

void whole_layers(const PackedWeight& weight) {
  const auto expect_share = [&](float share, auto change, Where where = Where::current()) {
    SmallLayer small(weight);
    change(small);
    const int before = allocations;
    small.run();
    expect(allocations == before, "the call allocated", where);
    const auto* y = static_cast<const float*>(small.out.data);
    expect(y[0] == 27 * share && y[1] == 59 * share, "wrong output", where);
  };
  static constexpr float logits[] = {0, -INFINITY}, addend[] = {54, 118};
  expect_share(1, [](SmallLayer&) {});
  expect_share(1, [](SmallLayer& s) { s.out = s.input; });
  expect_share(1.5, [](SmallLayer& s) { s.layer.shared_gate.reset(); });
  expect_share(1.5, [](SmallLayer& s) { s.options.logits = view(logits, s.out.dtype, {1, 2}); });
  expect_share(2.5, [](SmallLayer& s) {
    s.layer.shared.reset();
    s.layer.shared_gate.reset();
    s.options.addend = view(addend, DType::float32, {1, 2});
  });
  expect_share(1, [](SmallLayer& s) {
    s.layer = {.experts = s.layer.experts};
    s.options = {};
  });
}

/// The shared expert runs first, into the workspace, so an untouched workspace shows that a mistake
/// in any later step was found before anything ran.
void bad_layers(const PackedWeight& weight) {
  const auto refused = [&]<class Error = ValueError>(std::string_view words, auto change,
                                                     Where where = Where::current()) {
    SmallLayer small(weight);
    change(small);
    expect_refusal<Error>(
        words, [&] { small.run(); }, where);
    const bool unused =
        std::ranges::count(small.workspace, std::byte{0xFF}) == std::ssize(small.workspace);
    expect(unused && small.y == SmallLayer::untouched, "a refused call wrote something", where);
  };
  refused("router has shape [1, 2, 2]; it must be [1, logits, hidden] = [1, 1, 2]",
          [](SmallLayer& s) { s.options = {}; });
  refused("router is gated", [](SmallLayer& s) { s.layer.router->gated = true; });
  refused("router has a null pointer", [](SmallLayer& s) { s.layer.router->data = nullptr; });
  refused("router_bias has shape [1]", [](SmallLayer& s) { s.layer.router_bias.shape[0] = 1; });
  refused("router_bias was given without router", [](SmallLayer& s) { s.layer.router.reset(); });
  refused("logits is missing", [](SmallLayer& s) { s.layer = {.experts = s.layer.experts}; });
  refused("logits has shape [1, 1]", [](SmallLayer& s) {
    s.options.logits = view(s.gate, DType::float32, {1, 1});
  });
  refused("top_k is 3", [](SmallLayer& s) { s.layer.routing.top_k = 3; });
  refused("shared_gate was given without shared", [](SmallLayer& s) { s.layer.shared.reset(); });
  refused("shared_gate has shape [1, 2, 2]", [&](SmallLayer& s) { s.layer.shared_gate = weight; });
  refused("shared has 2 experts", [](SmallLayer& s) {
    s.layer.shared->up.spec.experts = s.layer.shared->down.spec.experts = 2;
  });
  refused("in shared, down is gated", [](SmallLayer& s) { s.layer.shared->down.gated = true; });
  refused("addend was given", [](SmallLayer& s) { s.options.addend = s.input; });
  refused("down has a null pointer", [](SmallLayer& s) { s.layer.experts.down.data = nullptr; });
  refused("out has shape [1, 1]", [](SmallLayer& s) { s.out.shape[1] = 1; });
  refused("out overlaps router_bias", [](SmallLayer& s) { s.out.data = s.router_bias; });
  refused("out overlaps shared_gate", [](SmallLayer& s) { s.out.data = s.gate; });
  refused("workspace has 64 bytes", [](SmallLayer& s) { s.resources.workspace_bytes = 64; });
  refused("router is on cuda:0", [](SmallLayer& s) {
    s.layer.router->spec.format = Format::bfloat16;
    s.layer.router->device.type = DeviceType::cuda;
  });
  refused.operator()<TypeError>("out has type int32",
                                [](SmallLayer& s) { s.out.dtype = DType::int32; });

  const SmallLayer small(weight);
  const auto size = [&](int64_t tokens, DType out_type) {
    return [=, &small] {
      return layer_workspace_bytes(small.layer, tokens, DType::float32, out_type);
    };
  };
  expect(size(0, DType::float32)() == 0);
  expect_refusal("-1 tokens", size(-1, DType::float32));
  expect_refusal<TypeError>("out_type is float16", size(1, DType::float16));
}

}  // namespace

void* operator new(size_t bytes) {
  ++allocations;
  void* memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

int main() {
  static const SmallWeight weight;
  bad_views(weight.packed);
  bad_weights(weight);
  strided_linear_with_any_workspace_alignment(weight.packed);
  plan_of_strided_ids();
  linear_in_place();
  whole_layers(weight.packed);
  bad_layers(weight.packed);
  return failures == 0 ? 0 : 1;
}
