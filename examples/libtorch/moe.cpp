// Runs torch::nn experts as one MoE layer, in BF16 and in FP8, and compares it with their own
// `forward`. docs/libtorch.md says how to build it.
//
//     torch_moe [cpu | cuda | cuda:N]
#include <torch/cuda.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>
#include <turnout/experts.h>
#include <turnout/info.h>
#include <turnout/torch.h>

#ifdef WITH_CUDA
#include <c10/cuda/CUDAStream.h>
#endif

#include <cstdint>
#include <exception>
#include <iostream>
#include <vector>

namespace {

using torch::Tensor;
using turnout::view;

constexpr int64_t sequence = 37, batch = 3, hidden = 256, inner = 512, expert_count = 8;
constexpr int32_t top_k = 2;

struct ExpertImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) { return down(torch::relu(up(x))); }

  torch::nn::Linear up = register_module("up", torch::nn::Linear(hidden, inner));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(inner, hidden));
};
TORCH_MODULE(Expert);

/// One tensor of each expert, as [expert, ...].
Tensor stacked(const std::vector<Expert>& experts, const char* parameter) {
  std::vector<Tensor> parts;
  for (const Expert& expert : experts) parts.push_back(expert->named_parameters()[parameter]);
  return torch::stack(parts);
}

/// Turnout's work joins torch's own on its current stream, so that neither needs to wait.
turnout::Resources resources_for([[maybe_unused]] const Tensor& tensor) {
#ifdef WITH_CUDA
  if (tensor.is_cuda()) {
    return {.stream = c10::cuda::getCurrentCUDAStream(tensor.device().index()).stream()};
  }
#endif
  return {.threads = torch::get_num_threads()};
}

/// Where `weight` [expert, out, in] will be packed, less the address.
turnout::PackedWeight describe(const Tensor& weight, bool fp8) {
  const auto format = fp8 ? turnout::Format::fp8 : turnout::Format::bfloat16;
  return {.spec = {format, weight.size(0), weight.size(1), weight.size(2)},
          .compute = fp8 ? turnout::Compute::fp8 : turnout::Compute::native,
          .device = view(weight).device};
}

void pack(const turnout::PackedWeight& packed, const Tensor& weight) {
  const turnout::Resources resources = resources_for(weight);
  Tensor codes = weight, scales;
  if (packed.spec.format == turnout::Format::fp8) {
    codes = torch::empty_like(weight, torch::kFloat8_e4m3fn);
    scales = weight.new_empty({weight.size(0), weight.size(1), 1}, torch::kFloat32);
    turnout::quantize({packed.spec, view(codes), view(scales)}, view(weight), resources);
  }
  turnout::prepack(packed, {packed.spec, view(codes), view(scales)}, nullptr, resources);
}

/// All experts' weights in one tensor. It owns the memory that `layer_` points into.
class PackedExperts {
 public:
  PackedExperts(const std::vector<Expert>& experts, bool fp8)
      : up_bias_(stacked(experts, "up.bias")), down_bias_(stacked(experts, "down.bias")) {
    const Tensor up = stacked(experts, "up.weight"), down = stacked(experts, "down.weight");
    layer_ = {.up = describe(up, fp8),
              .down = describe(down, fp8),
              .activation = {.kind = turnout::ActivationKind::relu},
              .up_bias = view(up_bias_),
              .down_bias = view(down_bias_)};
    const auto bytes = [](const turnout::PackedWeight& weight) {
      return weight.spec.experts * static_cast<int64_t>(turnout::packed_expert_bytes(weight));
    };
    // Torch aligns a new tensor to 64 bytes or more, which is turnout::packed_alignment.
    weights_ = up.new_empty({bytes(layer_.up) + bytes(layer_.down)}, torch::kUInt8);
    layer_.up.data = weights_.data_ptr<uint8_t>();
    layer_.down.data = weights_.data_ptr<uint8_t>() + bytes(layer_.up);
    pack(layer_.up, up);
    pack(layer_.down, down);
  }

  /// `x` is [s, b, h] and `logits` [s, b, expert].
  Tensor forward(const Tensor& x, const Tensor& logits) const {
    const Tensor tokens = x.flatten(0, -2), token_logits = logits.flatten(0, -2);
    const Tensor y = torch::empty_like(tokens);
    turnout::Resources resources = resources_for(x);
    resources.workspace_bytes =
        turnout::experts_workspace_bytes(layer_, tokens.size(0), top_k, view(y).dtype);
    const Tensor workspace =
        x.new_empty({static_cast<int64_t>(resources.workspace_bytes)}, torch::kUInt8);
    resources.workspace = workspace.data_ptr();
    turnout::run_moe(view(y), view(tokens), view(token_logits), {.top_k = top_k}, layer_, {},
                     resources);
    return y.view_as(x);
  }

  size_t nbytes() const { return weights_.nbytes(); }

 private:
  Tensor weights_, up_bias_, down_bias_;
  turnout::Experts layer_;
};

/// The same layer in torch alone: every expert on every token, weighted by zero unless chosen.
Tensor reference(std::vector<Expert>& experts, const Tensor& x, const Tensor& logits) {
  const auto [best, ids] = logits.topk(top_k);
  const Tensor weights = torch::zeros_like(logits).scatter(-1, ids, best.softmax(-1));
  Tensor y = torch::zeros_like(x, torch::kFloat32);
  for (int64_t id = 0; id < expert_count; ++id) {
    y += weights.narrow(-1, id, 1) * experts[id]->forward(x);
  }
  return y;
}

bool run(torch::Device device) {
  const torch::NoGradGuard inference;
  torch::manual_seed(0);
  std::vector<Expert> experts(expert_count);
  for (Expert& expert : experts) expert->to(device, torch::kBFloat16);
  torch::nn::Linear router(hidden, expert_count);
  router->to(device);

  const Tensor x = torch::randn({sequence, batch, hidden}).to(device, torch::kBFloat16);
  const Tensor logits = router(x.to(torch::kFloat32));
  const Tensor expected = reference(experts, x, logits);
  std::cout << "Turnout " << turnout::version() << " on " << turnout::describe(view(x).device)
            << '\n';

  bool passed = true;
  for (const bool fp8 : {false, true}) {
    const PackedExperts layer(experts, fp8);
    const Tensor difference = layer.forward(x, logits) - expected;
    const auto worst = (difference.norm(2, -1) / expected.norm(2, -1)).max().item<double>();
    // Either side rounds up to four times. Four roundings add up to 0.33% in BF16 and 5.3% in FP8.
    const double allowed = fp8 ? 0.08 : 0.01;
    std::cout << (fp8 ? "FP8" : "BF16") << ": " << layer.nbytes() << " bytes of weights; worst of "
              << sequence * batch << " tokens off by " << worst << ", allowed " << allowed << '\n';
    passed = passed && worst < allowed;
  }
  return passed;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const char* usual = torch::cuda::is_available() ? "cuda" : "cpu";
    return run(torch::Device(argc > 1 ? argv[1] : usual)) ? 0 : 1;
  } catch (const c10::Error& failure) {
    std::cerr << "error: " << failure.what_without_backtrace() << '\n';
  } catch (const std::exception& failure) {
    std::cerr << "error: " << failure.what() << '\n';
  }
  return 2;
}
