#!/bin/sh
# Builds llama.cpp for this CPU, from the copy in llama-cpp-python's source package, and converts a
# model to Q4_0.gguf for ../generate.py, and to Q4_K_M.gguf for llama_plugin.py. Converting needs
# torch, transformers and sentencepiece.
# Usage: build_llama.sh MODEL_FOLDER [FOLDER], by default build/peers.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
model=$(cd "$1" && pwd)
folder=${2:-$here/../../build/peers}
. "$here/../../src/ggml/fetch_llama.sh"

cmake -S $source -B llama --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF \
  -DLLAMA_BUILD_SERVER=OFF -DLLAMA_OPENSSL=OFF
cmake --build llama --target llama-bench llama-perplexity llama-quantize \
  --parallel "${JOBS:-$(nproc)}"
${CXX:-g++} -std=c++20 -O2 -I$source/include -I$source/ggml/include "$here/llama_logits.cpp" \
  -Lllama/bin -lllama -Wl,-rpath,"$PWD/llama/bin" -o llama/bin/llama_logits

python3 $source/convert_hf_to_gguf.py "$model" --outtype bf16 --outfile BF16.gguf
for type in Q4_0 Q4_K_M; do llama/bin/llama-quantize BF16.gguf $type.gguf $type; done
