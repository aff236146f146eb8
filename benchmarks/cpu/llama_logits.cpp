// llama.cpp's logits, for benchmarks/generate.py. Usage: llama_logits MODEL.gguf THREADS
// Each line of the input is a sequence of at most 512 token ids. The output is float32
// [token][vocabulary].
#include <cstdio>
#include <iostream>
#include <sstream>
#include <string>

#include "llama.h"

int main(int count, char** arguments) {
  if (count != 3) return 2;
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
      },
      nullptr);
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  if (model == nullptr) return 1;
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = 512;
  settings.n_threads = settings.n_threads_batch = std::stoi(arguments[2]);
  llama_context* context = llama_init_from_model(model, settings);
  if (context == nullptr) return 1;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

  llama_batch_ext* batch = llama_batch_ext_init(context);
  for (std::string line; std::getline(std::cin, line);) {
    llama_memory_clear(llama_get_memory(context), true);
    llama_batch_ext_clear(batch);
    std::istringstream ids(line);
    llama_pos length = 0;
    for (llama_token id = 0; ids >> id; ++length) {
      const int index = llama_batch_ext_add_token(batch, 0, id);
      if (index < 0) return 1;
      llama_batch_ext_set_pos(batch, index, &length);
      llama_batch_ext_set_output_logits(batch, index, true);
    }
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) != 0) return 1;
    for (int token = 0; token < length; ++token) {
      std::fwrite(llama_get_logits_ith(context, token), sizeof(float), vocabulary, stdout);
    }
  }
}
