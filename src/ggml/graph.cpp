#include "ggml/graph.h"

#include <ggml-impl.h>
#include <omp.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "core/limits.h"
#include "ggml/weights.h"
#include "turnout/linear.h"
#include "turnout/plan.h"

namespace turnout::ggml {
namespace {

bool is_product(const ggml_tensor& node) {
  return node.op == GGML_OP_MUL_MAT || node.op == GGML_OP_MUL_MAT_ID;
}

bool does_nothing(const ggml_tensor& node) {
  return node.op == GGML_OP_NONE || node.op == GGML_OP_VIEW || node.op == GGML_OP_RESHAPE ||
         node.op == GGML_OP_PERMUTE || node.op == GGML_OP_TRANSPOSE;
}

bool is_wanted(const ggml_tensor& node) { return (node.flags & GGML_TENSOR_FLAG_COMPUTE) != 0; }

bool is_supported_product(const ggml_tensor& node) {
  const ggml_tensor& weight = *node.src[0];
  const ggml_tensor& x = *node.src[1];
  if (weight.buffer != nullptr && !is_ours(ggml_backend_buffer_get_type(weight.buffer)))
    return false;
  if (x.type != GGML_TYPE_F32) return false;
  // llama.cpp puts an adapter's floats beside the weight that they adapt, and ggml multiplies them
  // there. A weight that is still looking for its buffer has no data, and goes elsewhere.
  if (!can_pack(weight)) return weight.data != nullptr && weight.view_src == nullptr;
  const bool is_dense = node.op == GGML_OP_MUL_MAT;
  return x.nb[0] == sizeof(float) && ggml_nrows(&node) <= limits::routes &&
         (is_dense ? weight.ne[2] == 1 : node.ne[1] <= limits::top_k);
}

/// Two dimensions of a tensor of 32-bit numbers, from `offset` bytes on.
TensorView matrix_of(const ggml_tensor& tensor, int rows, int columns, size_t offset = 0) {
  const DType type = tensor.type == GGML_TYPE_I32 ? DType::int32 : DType::float32;
  TensorView matrix = view(static_cast<const std::byte*>(tensor.data) + offset, type,
                           {tensor.ne[rows], tensor.ne[columns]});
  matrix.strides[0] = static_cast<int64_t>(tensor.nb[rows] / 4);
  matrix.strides[1] = static_cast<int64_t>(tensor.nb[columns] / 4);
  return matrix;
}

/// The outputs that one part of a weight gives.
TensorView columns_of(TensorView matrix, const PackedWeight& weight, int part) {
  matrix.shape[1] = weight.spec.out_features;
  matrix.data = static_cast<float*>(matrix.data) + part * matrix.shape[1];
  return matrix;
}

/// Copies a matrix of 32-bit numbers to `target`, without gaps.
TensorView copied(void* target, const TensorView& matrix) {
  auto* next = static_cast<uint32_t*>(target);
  for (int64_t row = 0; row < matrix.shape[0]; ++row) {
    const auto* values = static_cast<const uint32_t*>(matrix.data) + row * matrix.strides[0];
    for (int64_t i = 0; i < matrix.shape[1]; ++i)
      std::memcpy(next++, values + i * matrix.strides[1], 4);
  }
  return view(target, matrix.dtype, {matrix.shape[0], matrix.shape[1]});
}

bool overlap(const ggml_tensor& a, const ggml_tensor& b) {
  const auto first = reinterpret_cast<uintptr_t>(a.data);
  const auto second = reinterpret_cast<uintptr_t>(b.data);
  return first < second + ggml_nbytes(&b) && second < first + ggml_nbytes(&a);
}

/// Whether the nodes from `first` to `last` are the block's, and only its last one is read
/// elsewhere.
bool is_private(const ExpertBlock& block, ggml_cgraph& graph, int first, int last) {
  size_t found = 0;
  for (int index = first; index <= last; ++index) {
    const ggml_tensor* node = graph.nodes[index];
    if (std::ranges::find(block.nodes, node) == block.nodes.end()) {
      if (!does_nothing(*node)) return false;
      continue;
    }
    ++found;
    int64_t uses = 0;
    for (const ggml_tensor* user : block.nodes) uses += std::ranges::count(user->src, node);
    const bool is_read = uses != ggml_node_get_use_count(&graph, index) ||
                         (node->flags & GGML_TENSOR_FLAG_OUTPUT) != 0;
    if (index != last && is_read) return false;
  }
  return found == block.nodes.size();
}

}  // namespace

bool is_supported(const ggml_tensor& node) {
  if (does_nothing(node)) return true;
  return is_product(node) ? is_supported_product(node) : block_until(node).has_value();
}

GraphRunner::GraphRunner()
    : cpu_(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)),
      context_(ggml_init({ggml_graph_overhead_custom(1, false), nullptr, true})),
      one_node_(ggml_new_graph_custom(context_.get(), 1, false)) {
  if (!cpu_) throw std::runtime_error("ggml has no CPU back end");
  set_threads(omp_get_max_threads());
}

void GraphRunner::set_threads(int threads) {
  threads_ = std::max(threads, 1);
  ggml_backend_reg_t owner = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu_.get()));
  void* setter = ggml_backend_reg_get_proc_address(owner, "ggml_backend_set_n_threads");
  reinterpret_cast<ggml_backend_set_n_threads_t>(setter)(cpu_.get(), threads_);
}

ggml_status GraphRunner::run(ggml_cgraph& graph) {
  for (int index = 0; index < graph.n_nodes; ++index) {
    ggml_tensor& node = *graph.nodes[index];
    if (does_nothing(node) || !is_wanted(node) || ggml_is_empty(&node)) continue;
    if (!is_product(node) || !is_packed(*node.src[0])) {
      if (const ggml_status status = run_in_ggml(node); status != GGML_STATUS_SUCCESS)
        return status;
    } else if (node.op == GGML_OP_MUL_MAT) {
      multiply(node);
    } else if (const int last = run_block_at(graph, index); last >= 0) {
      index = last;
    } else {
      multiply_by_id(node);
    }
  }
  return GGML_STATUS_SUCCESS;
}

Resources GraphRunner::lend(size_t workspace_bytes) {
  return {.workspace = workspace_.take<std::byte>(static_cast<int64_t>(workspace_bytes)),
          .workspace_bytes = workspace_bytes,
          .threads = threads_};
}

int GraphRunner::run_block_at(ggml_cgraph& graph, int first) {
  const int64_t slots = graph.nodes[first]->ne[1];
  int64_t sums = 0;
  for (int index = first; index < graph.n_nodes; ++index) {
    const ggml_tensor& node = *graph.nodes[index];
    if (node.op != GGML_OP_ADD || ++sums < slots - 1) continue;
    const std::optional<ExpertBlock> block = block_until(node);
    if (!block || block->slots != slots || !is_wanted(node) ||
        !is_private(*block, graph, first, index))
      break;
    run_block(*block, node);
    return index;
  }
  return -1;
}

void GraphRunner::run_block(const ExpertBlock& block, const ggml_tensor& out) {
  // ggml may have given the output the memory of any of the block's inputs.
  const int64_t tokens = out.ne[1];
  const int64_t routes = tokens * block.slots;
  auto* routing = routing_.take<int32_t>(2 * routes);
  const TensorView ids = copied(routing, matrix_of(*block.ids, 1, 0));
  const TensorView weights = copied(routing + routes, matrix_of(*block.weights, 2, 1));
  TensorView x = matrix_of(*block.x, 2, 0);
  const bool is_out = block.x->data == out.data && block.x->nb[2] == out.nb[1];
  if (!is_out && overlap(*block.x, out)) x = copied(rows_.take<float>(ggml_nelements(block.x)), x);
  run_experts(matrix_of(out, 1, 0), x, ids, weights, block.experts, {},
              lend(experts_workspace_bytes(block.experts, tokens, block.slots, DType::float32)));
  if (!std::exchange(has_reported_, true)) GGML_LOG_INFO("Turnout: the experts run fused\n");
}

void GraphRunner::multiply(const ggml_tensor& node) {
  const ggml_tensor& x = *node.src[1];
  const int64_t batches = ggml_is_contiguous(&x) ? 1 : x.ne[2] * x.ne[3];
  for (int64_t batch = 0; batch < batches; ++batch) {
    const auto at = [&](const ggml_tensor& tensor) {
      const auto offset = batch % x.ne[2] * tensor.nb[2] + batch / x.ne[2] * tensor.nb[3];
      TensorView rows = matrix_of(tensor, 1, 0, offset);
      rows.shape[0] = ggml_nrows(&x) / batches;
      if (ggml_is_contiguous(&tensor)) rows.strides[0] = rows.shape[1];
      return rows;
    };
    for (int part = 0; part < part_count(*node.src[0]); ++part) {
      PackedWeight weight = packed_part(*node.src[0], part);
      weight.compute = compute_of(node);
      linear(columns_of(at(node), weight, part), at(x), weight, {},
             lend(linear_workspace_bytes(at(x), weight)));
    }
  }
}

void GraphRunner::multiply_by_id(const ggml_tensor& node) {
  const ggml_tensor& x = *node.src[1];
  const int64_t experts = node.src[0]->ne[2];
  const int64_t routes = ggml_nrows(&node);
  int32_t* next = routing_.take<int32_t>(2 * experts + 1 + 4 * routes);
  const auto take = [&](int64_t count) {
    return view(std::exchange(next, next + count), DType::int32, {count});
  };
  const Plan order = {take(experts), take(experts + 1), take(routes),
                      take(routes),  take(routes),      take(routes)};
  plan(order, matrix_of(*node.src[2], 1, 0), experts,
       lend(plan_workspace_bytes({}, routes, experts)));
  const auto* row_of = static_cast<const int32_t*>(order.inverse.data);

  auto* rows = rows_.take<float>(routes * x.ne[0]);
  auto* results = results_.take<float>(routes * node.ne[0]);
  const bool is_large = routes >= 64;
#pragma omp parallel for num_threads(threads_) if (is_large)
  for (int64_t route = 0; route < routes; ++route) {
    if (row_of[route] < 0) continue;
    const size_t offset = route % node.ne[1] % x.ne[1] * x.nb[1] + route / node.ne[1] * x.nb[2];
    std::memcpy(rows + row_of[route] * x.ne[0], static_cast<const std::byte*>(x.data) + offset,
                static_cast<size_t>(x.ne[0]) * sizeof(float));
  }
  const TensorView sorted = view(rows, DType::float32, {routes, x.ne[0]});
  for (int part = 0; part < part_count(*node.src[0]); ++part) {
    PackedWeight weight = packed_part(*node.src[0], part);
    weight.compute = compute_of(node);
    grouped_linear(columns_of(view(results, DType::float32, {routes, node.ne[0]}), weight, part),
                   sorted, weight, order.offsets, {}, lend(linear_workspace_bytes(sorted, weight)));
  }
#pragma omp parallel for num_threads(threads_) if (is_large)
  for (int64_t route = 0; route < routes; ++route) {
    float* target = static_cast<float*>(node.data) + route * node.ne[0];
    if (row_of[route] < 0) {
      std::fill_n(target, node.ne[0], 0.0F);
    } else {
      std::copy_n(results + row_of[route] * node.ne[0], node.ne[0], target);
    }
  }
}

/// For the other nodes of a block that cannot run as a whole, and for adapters.
ggml_status GraphRunner::run_in_ggml(ggml_tensor& node) {
  ggml_graph_clear(one_node_);
  ggml_graph_add_node(one_node_, &node);
  return ggml_backend_graph_compute(cpu_.get(), one_node_);
}

}  // namespace turnout::ggml
