#include "ggml/expert_block.h"

#include <bit>
#include <string_view>

#include "core/limits.h"
#include "ggml/weights.h"

namespace turnout::ggml {
namespace {

bool is_floats(const ggml_tensor& tensor) {
  return tensor.type == GGML_TYPE_F32 && tensor.nb[0] == sizeof(float);
}

/// By name, since the list differs between versions of ggml.
std::optional<Activation> activation_of(const ggml_tensor& glu) {
  const std::string_view name = ggml_glu_op_name(ggml_get_glu_op(&glu));
  const auto alpha = std::bit_cast<float>(glu.op_params[2]);
  const auto limit = std::bit_cast<float>(glu.op_params[3]);
  if (name == "SWIGLU") return Activation{};
  if (name == "REGLU") return Activation{ActivationKind::relu};
  if (name == "GEGLU") return Activation{ActivationKind::gelu_tanh};
  if (name == "GEGLU_ERF") return Activation{ActivationKind::gelu};
  if (name == "GEGLU_QUICK") return Activation{.alpha = 1.702F};
  if (!(limit >= 0)) return std::nullopt;
  if (name == "SWIGLU_CLAMP") return Activation{.gate_limit = limit, .up_limit = limit};
  if (name != "SWIGLU_OAI") return std::nullopt;
  return Activation{.alpha = alpha, .gate_limit = limit, .up_limit = limit, .up_offset = 1.0F};
}

/// A MUL_MAT_ID on a packed weight, with its bias if it has one.
struct Projection {
  const ggml_tensor* product;
  const ggml_tensor* bias;

  const ggml_tensor& weight() const { return *product->src[0]; }
  const ggml_tensor* input() const { return product->src[1]; }

  PackedWeight packed(int part) const {
    PackedWeight packed = packed_part(weight(), part);
    packed.compute = compute_of(*product);
    return packed;
  }

  TensorView bias_of(int part) const {
    if (bias == nullptr) return {};
    const int64_t outputs = bias->ne[0] / part_count(weight());
    TensorView rows = view(static_cast<const float*>(bias->data) + part * outputs, DType::float32,
                           {bias->ne[1], outputs});
    rows.strides[0] = static_cast<int64_t>(bias->nb[1] / sizeof(float));
    return rows;
  }
};

/// Walks from a node to its sources. Each step adds the nodes that it has accepted to the block.
class Matcher {
 public:
  ExpertBlock block;

  bool sum(const ggml_tensor& node) {
    if (node.op == GGML_OP_VIEW) return weighted(*node.src[0]) && slot(node);
    if (node.op != GGML_OP_ADD || ++depth_ > limits::top_k) return false;
    return sum(*node.src[0]) && slot(*node.src[1]) && add(node);
  }

  bool weighted(const ggml_tensor& node) {
    if (node.op != GGML_OP_MUL || !down(*node.src[0])) return false;
    const ggml_tensor& weights = *node.src[1];
    block.weights = &weights;
    routes_ = &node;
    return weights.type == GGML_TYPE_F32 && weights.ne[0] == 1 && weights.ne[1] == node.ne[1] &&
           weights.ne[2] == node.ne[2] && add(node);
  }

  bool down(const ggml_tensor& node) {
    const std::optional<Projection> found = projection(node);
    if (!found || part_count(found->weight()) != 1 || !activated(*found->input())) return false;
    Experts& experts = block.experts;
    experts.down = found->packed(0);
    experts.down_bias = found->bias_of(0);
    if (experts.down.compute != experts.up.compute) {
      experts.down.compute = experts.up.compute = Compute::native;
    }
    return experts.down.spec.experts == experts.up.spec.experts &&
           experts.down.spec.out_features == experts.up.spec.in_features;
  }

  bool activated(const ggml_tensor& node) {
    if (node.op != GGML_OP_GLU || node.src[1] == nullptr || node.op_params[1] != 0) return false;
    const std::optional<Activation> activation = activation_of(node);
    const bool is_merged = node.src[0]->op == GGML_OP_VIEW;
    const auto gate = is_merged ? merged(*node.src[0], *node.src[1]) : projection(*node.src[0]);
    const auto up = is_merged ? gate : projection(*node.src[1]);
    if (!activation || !gate || !up || gate->input() != up->input()) return false;
    const int parts = is_merged ? 2 : 1;
    if (part_count(gate->weight()) != parts || part_count(up->weight()) != parts) return false;

    Experts& experts = block.experts;
    const PackedWeight gates = gate->packed(0);
    experts.up = up->packed(parts - 1);
    experts.up.gated = true;
    experts.up.gate_format = gates.spec.format;
    experts.up.gate_data = gates.data;
    if (gates.compute != experts.up.compute) experts.up.compute = Compute::native;
    experts.gate_bias = gate->bias_of(0);
    experts.up_bias = up->bias_of(parts - 1);
    experts.activation = *activation;
    block.x = up->input();
    return gates.spec == experts.up.gate_spec() && block.x->ne[1] == 1 && add(node);
  }

  std::optional<Projection> projection(const ggml_tensor& node) {
    const bool has_bias = node.op == GGML_OP_ADD_ID;
    const ggml_tensor& product = has_bias ? *node.src[0] : node;
    if (product.op != GGML_OP_MUL_MAT_ID || !is_packed(*product.src[0]) ||
        !is_floats(*product.src[1]) || !has_ids(product)) {
      return std::nullopt;
    }
    add(product);
    if (!has_bias) return Projection{&product, nullptr};
    const ggml_tensor& bias = *node.src[1];
    if (!is_floats(bias) || bias.ne[1] != product.src[0]->ne[2] || !has_ids(node))
      return std::nullopt;
    add(node);
    return Projection{&product, &bias};
  }

 private:
  bool add(const ggml_tensor& node) {
    block.nodes.push_back(&node);
    return true;
  }

  bool has_ids(const ggml_tensor& node) {
    if (block.ids == nullptr) block.ids = node.src[2];
    return node.src[2] == block.ids && block.ids->ne[0] <= limits::top_k;
  }

  /// Whether `node` is the view of the next slot's routes.
  bool slot(const ggml_tensor& node) {
    return node.op == GGML_OP_VIEW && node.src[0] == routes_ && node.view_src == routes_ &&
           node.view_offs == static_cast<size_t>(block.slots++) * routes_->nb[1] &&
           node.ne[0] == routes_->ne[0] && node.ne[1] == routes_->ne[2] &&
           ggml_nrows(&node) == node.ne[1] && node.nb[1] == routes_->nb[2] && add(node);
  }

  std::optional<Projection> merged(const ggml_tensor& gate, const ggml_tensor& up) {
    const ggml_tensor& both = *gate.src[0];
    const auto is_half = [&](const ggml_tensor& half, size_t index) {
      return half.op == GGML_OP_VIEW && half.src[0] == &both && half.view_src == &both &&
             2 * half.ne[0] == both.ne[0] && half.ne[1] == both.ne[1] && half.ne[2] == both.ne[2] &&
             half.nb[1] == both.nb[1] && half.nb[2] == both.nb[2] &&
             2 * half.view_offs == index * both.nb[1] && add(half);
    };
    return is_half(gate, 0) && is_half(up, 1) ? projection(both) : std::nullopt;
  }

  const ggml_tensor* routes_ = nullptr;  ///< The MUL.
  int64_t depth_ = 0;
};

bool matches(Matcher& matcher, const ggml_tensor& node) {
  switch (node.op) {
    case GGML_OP_ADD_ID: return matcher.projection(node).has_value();
    case GGML_OP_GLU: return matcher.activated(node);
    case GGML_OP_MUL: return matcher.weighted(node);
    case GGML_OP_ADD: return matcher.sum(node);
    default: return false;
  }
}

}  // namespace

std::optional<ExpertBlock> block_until(const ggml_tensor& node) {
  Matcher matcher;
  if (!matches(matcher, node)) return std::nullopt;
  return std::move(matcher.block);
}

Compute compute_of(const ggml_tensor& product) {
  // What `ggml_prec_set_src` has stored, in the versions that have it: a lower number is finer.
  constexpr int32_t eight_bits = 30;
  const int32_t precision = product.op_params[3];
  return precision > 0 && precision < eight_bits ? Compute::native : Compute::int8_group;
}

}  // namespace turnout::ggml
