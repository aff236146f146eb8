// The same MoE layer in ggml, built from the operations that llama.cpp uses, for compare.py.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <strings.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string_view>
#include <vector>

namespace {

ggml_context_ptr new_context() {
  const size_t bytes = ggml_tensor_overhead() * GGML_DEFAULT_GRAPH_SIZE + ggml_graph_overhead();
  return ggml_context_ptr(ggml_init({bytes, nullptr, true}));
}

/// The buffer type in which ggml interleaves rows for its own kernels.
ggml_backend_buffer_type_t repacking_buffer_type() {
  const auto list =
      reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(ggml_backend_reg_get_proc_address(
          ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts"));
  for (auto* type = list(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0)); *type; ++type) {
    if (std::string_view(ggml_backend_buft_name(*type)) == "CPU_REPACK") return *type;
  }
  return nullptr;
}

ggml_type type_named(const char* name) {
  int type = 0;
  while (strcasecmp(ggml_type_name(static_cast<ggml_type>(type)), name) != 0) ++type;
  return static_cast<ggml_type>(type);
}

/// In huge pages, as Turnout's weights are.
std::shared_ptr<void> copy_of(const ggml_tensor* weight) {
  constexpr size_t page_bytes = 2 << 20;
  const size_t bytes = GGML_PAD(ggml_nbytes(weight), page_bytes);
  std::shared_ptr<void> copy(std::aligned_alloc(page_bytes, bytes), std::free);
  madvise(copy.get(), bytes, MADV_HUGEPAGE);
  std::memcpy(copy.get(), weight->data, ggml_nbytes(weight));
  return copy;
}

struct Layer {
  ggml_backend_ptr backend{ggml_backend_cpu_init()};
  ggml_context_ptr weights = new_context();
  ggml_backend_buffer_ptr buffer;
  ggml_tensor* gate_up = nullptr;
  ggml_tensor* down = nullptr;
  std::vector<std::shared_ptr<void>> copies;  ///< Of gate_up and down, in turn.
  size_t turn = 0;

  ggml_context_ptr nodes;
  ggml_gallocr_ptr allocator{ggml_gallocr_new(ggml_backend_cpu_buffer_type())};
  ggml_cgraph* graph = nullptr;
  ggml_tensor* x = nullptr;
  ggml_tensor* logits = nullptr;
  ggml_tensor* out = nullptr;

  void build_graph(int64_t tokens, int top_k) {
    const int64_t hidden = gate_up->ne[0], experts = gate_up->ne[2];
    nodes = new_context();
    ggml_context* c = nodes.get();
    graph = ggml_new_graph(c);
    x = ggml_new_tensor_3d(c, GGML_TYPE_F32, hidden, 1, tokens);
    logits = ggml_new_tensor_2d(c, GGML_TYPE_F32, experts, tokens);
    ggml_set_input(x);
    ggml_set_input(logits);

    ggml_tensor* scores = ggml_soft_max(c, logits);
    ggml_tensor* ids = ggml_argsort_top_k(c, scores, top_k);
    ggml_tensor* chosen = ggml_get_rows(c, ggml_reshape_3d(c, scores, 1, experts, tokens), ids);
    chosen = ggml_reshape_2d(c, chosen, top_k, tokens);
    chosen = ggml_reshape_3d(c, ggml_div(c, chosen, ggml_sum_rows(c, chosen)), 1, top_k, tokens);

    ggml_tensor* inner = ggml_swiglu(c, ggml_mul_mat_id(c, gate_up, x, ids));
    ggml_tensor* routes = ggml_mul(c, ggml_mul_mat_id(c, down, inner, ids), chosen);
    for (int slot = 0; slot < top_k; ++slot) {
      ggml_tensor* route =
          ggml_view_2d(c, routes, hidden, tokens, routes->nb[2], slot * routes->nb[1]);
      out = slot == 0 ? ggml_cont(c, route) : ggml_add(c, out, route);
    }
    ggml_set_output(out);
    ggml_build_forward_expand(graph, out);
    ggml_gallocr_alloc_graph(allocator.get(), graph);
  }
};

}  // namespace

extern "C" {

/// `type` is one of ggml's names.
void quantize_rows(void* blocks, const char* type, const float* values, int rows, int inputs) {
  const ggml_type codes = type_named(type);
#pragma omp parallel for
  for (int64_t row = 0; row < rows; ++row) {
    ggml_quantize_chunk(codes, values, blocks, row * inputs, 1, inputs, nullptr);
  }
}

/// The weights are in that type. Null if `repack` is set and ggml cannot repack that type.
void* layer_new(const char* type, int repack, int copies, int threads, int experts, int hidden,
                int inner, const void* gate_up, const void* down) {
  const ggml_type codes = type_named(type);
  auto layer = std::make_unique<Layer>();
  ggml_backend_cpu_set_n_threads(layer->backend.get(), threads);
  ggml_context* context = layer->weights.get();
  layer->gate_up = ggml_new_tensor_3d(context, codes, hidden, 2 * inner, experts);
  layer->down = ggml_new_tensor_3d(context, codes, inner, hidden, experts);
  const auto buffer_type = repack ? repacking_buffer_type() : ggml_backend_cpu_buffer_type();
  if (buffer_type == nullptr) return nullptr;
  layer->buffer.reset(ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type));
  if (repack && (layer->gate_up->extra == nullptr || layer->down->extra == nullptr)) return nullptr;
  ggml_backend_tensor_set(layer->gate_up, gate_up, 0, ggml_nbytes(layer->gate_up));
  ggml_backend_tensor_set(layer->down, down, 0, ggml_nbytes(layer->down));
  for (int i = 0; i < copies; ++i) {
    layer->copies.push_back(copy_of(layer->gate_up));
    layer->copies.push_back(copy_of(layer->down));
  }
  return layer.release();
}

/// Runs on the next copy of the weights, and returns float32 [tokens, hidden], good until the next
/// call. The graph is built again only when `tokens` changes.
const void* layer_run(void* handle, const float* x, const float* logits, int tokens, int top_k) {
  Layer& layer = *static_cast<Layer*>(handle);
  if (layer.x == nullptr || layer.x->ne[2] != tokens) layer.build_graph(tokens, top_k);
  for (ggml_tensor* weight : {layer.gate_up, layer.down}) {
    weight->data = layer.copies[layer.turn++ % layer.copies.size()].get();
  }
  ggml_backend_tensor_set(layer.x, x, 0, ggml_nbytes(layer.x));
  ggml_backend_tensor_set(layer.logits, logits, 0, ggml_nbytes(layer.logits));
  ggml_backend_graph_compute(layer.backend.get(), layer.graph);
  return layer.out->data;
}

void layer_free(void* handle) { delete static_cast<Layer*>(handle); }
}
