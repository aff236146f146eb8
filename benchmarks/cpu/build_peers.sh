#!/bin/sh
# Builds ggml for this CPU, from the copy in llama-cpp-python's source package, and over it the
# library that compare.py loads. Usage: build_peers.sh [FOLDER], by default build/peers.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
folder=${1:-$here/../../build/peers}
. "$here/../../src/ggml/fetch_llama.sh"

cmake -S $source -B ggml --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_TESTS=OFF \
  -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_BUILD_SERVER=OFF
cmake --build ggml --target ggml-cpu --parallel "${JOBS:-$(nproc)}"
${CXX:-g++} -std=c++20 -O3 -march=native -fopenmp -shared -fPIC -I$source/ggml/include \
  "$here/ggml_layer.cpp" "$here/ceilings.cpp" -Lggml/bin -lggml-cpu -lggml-base \
  -Wl,-rpath,"$PWD/ggml/bin" -o libpeers.so
