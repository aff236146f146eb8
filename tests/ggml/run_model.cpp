// Runs a model in llama.cpp, and writes its logits as float32 [token][vocabulary]. The last four
// tokens are decoded one at a time.
//
//     run_model MODEL.gguf [--watch] [--mock-gpu] [--lora FILE] TOKEN...
#include <cstdio>
#include <string>
#include <string_view>
#include <vector>

#include "ggml-backend-impl.h"
#include "llama.h"

namespace {

/// A device that is a GPU in name only.
void add_mock_gpu() {
  static ggml_backend_device gpu = *ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  gpu.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
  ggml_backend_device_register(&gpu);
}

bool decode(llama_context* context, const std::vector<llama_token>& tokens, int first, int end) {
  const llama_vocab* vocabulary = llama_model_get_vocab(llama_get_model(context));
  llama_batch_ext* batch = llama_batch_ext_init(context);
  for (llama_pos position = first; position < end; ++position) {
    const int index = llama_batch_ext_add_token(batch, 0, tokens[position]);
    llama_batch_ext_set_pos(batch, index, &position);
    llama_batch_ext_set_output_logits(batch, index, true);
  }
  const bool has_run = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0;
  for (int index = 0; has_run && index < end - first; ++index) {
    std::fwrite(llama_get_logits_ith(context, index), sizeof(float),
                llama_vocab_n_tokens(vocabulary), stdout);
  }
  llama_batch_ext_free(batch);
  return has_run;
}

}  // namespace

int main(int count, char** arguments) {
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = 256;
  settings.n_threads = settings.n_threads_batch = 2;
  std::vector<llama_token> tokens;
  const char* lora = nullptr;
  for (int i = 2; i < count; ++i) {
    const std::string_view argument = arguments[i];
    if (argument == "--watch") {  // As llama-imatrix does, which cuts the graph at each such node.
      settings.cb_eval = [](ggml_tensor* node, bool asks, void*) {
        return !asks || node->op == GGML_OP_MUL_MAT_ID;
      };
    } else if (argument == "--mock-gpu") {
      add_mock_gpu();
    } else if (argument == "--lora") {
      lora = arguments[++i];
    } else {
      tokens.push_back(std::stoi(arguments[i]));
    }
  }
  ggml_backend_load_all();
  ggml_backend_load_all();  // llama.cpp's programs may do so repeatedly.
  ggml_backend_dev_t no_gpus[] = {nullptr};
  llama_model_params placement = llama_model_default_params();
  placement.devices = no_gpus;
  llama_model* model = llama_model_load_from_file(arguments[1], placement);
  llama_context* context = model == nullptr ? nullptr : llama_init_from_model(model, settings);
  if (context == nullptr) return 1;
  if (lora != nullptr) {
    llama_adapter_lora* adapter = llama_adapter_lora_init(model, lora);
    float scale = 1.0F;
    if (adapter == nullptr || llama_set_adapters_lora(context, &adapter, 1, &scale) != 0) return 1;
  }
  const auto length = static_cast<int>(tokens.size());
  for (int first = 0, end = length - 4; first < length; first = end++) {
    if (!decode(context, tokens, first, end)) return 1;
  }
  llama_free(context);
  llama_model_free(model);
}
