// Runs the pipelined matmul with no Python, and prints how many of its results are wrong.
//
//     nvcc -std=c++20 -gencode=arch=compute_90a,code=sm_90a -I include examples/tile/from_cpp.cu
#include <cuda_bf16.h>

#include <cstdio>
#include <vector>

#include "pipelined_matmul.cu"
#include "turnout/tile/describe.h"

namespace {

constexpr int size = 200;
constexpr size_t bytes = size * size * sizeof(bf16);

void check(cudaError_t status) {
  if (status != cudaSuccess) throw turnout::DeviceError(cudaGetErrorString(status));
}

int count_wrong() {
  // Small integers, so that every sum is exact.
  const auto value = [](int row, int k) { return (row * 7 + k * k) % 3 - 1; };
  std::vector<__nv_bfloat16> host(size * size);
  for (int i = 0; i < size * size; ++i) host[i] = static_cast<float>(value(i / size, i % size));

  bf16* data = nullptr;
  check(cudaMalloc(&data, 2 * bytes));
  check(cudaMemcpy(data, host.data(), bytes, cudaMemcpyHostToDevice));
  const Matrix<bf16> c(data + size * size, size, size);
  const Tma<const bf16> a = describe(Matrix<const bf16>(data, size, size));
  matmul_from_descriptors<<<2, 384>>>(c, a, a);
  check(cudaGetLastError());
  check(cudaMemcpy(host.data(), c.data(), bytes, cudaMemcpyDeviceToHost));
  check(cudaFree(data));

  int wrong = 0;
  for (int i = 0; i < size * size; ++i) {
    int sum = 0;
    for (int k = 0; k < size; ++k) sum += value(i / size, k) * value(i % size, k);
    wrong += static_cast<float>(host[i]) != static_cast<float>(sum);
  }
  return wrong;
}

}  // namespace

int main() {
  try {
    const int wrong = count_wrong();
    std::printf("%d of %d are wrong\n", wrong, size * size);
    return wrong == 0 ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
