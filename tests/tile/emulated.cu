// Launches kernels by name on the emulated GPU. On a real one, NVRTC compiles the same sources.
#include <array>
#include <cstring>
#include <map>
#include <string>
#include <tuple>

#include "examples/tile/grouped_epilogue.cu"
#include "examples/tile/matmul.cu"
#include "examples/tile/pipelined_matmul.cu"
#include "kernels/arithmetic.cu"
#include "kernels/moves.cu"
#include "machine/shared_memory.h"
#include "turnout/tile/describe.h"
#include "turnout/tile/detail/signature.h"

namespace {

namespace emulation = turnout::emulation;

struct Entry {
  const char* signature;
  emulation::KernelCall call;
};

template <class T>
T take(const char* const*& next) {
  std::array<char, sizeof(T)> copy;
  std::memcpy(copy.data(), *next++, sizeof(T));
  return __builtin_bit_cast(T, copy);
}

template <class... Parameters>
Entry entry_for(void (*kernel)(Parameters...)) {
  const auto invoke = [](const emulation::KernelCall& call) {
    const auto* next = static_cast<const char* const*>(call.params);
    std::apply(reinterpret_cast<void (*)(Parameters...)>(call.kernel),
               std::tuple<Parameters...>{take<Parameters>(next)...});
  };
  return {typeid(decltype(detail::signature_of(kernel))).name(),
          {reinterpret_cast<void*>(kernel), nullptr, &typeid(kernel), invoke}};
}

#define KERNEL(...) \
  { #__VA_ARGS__, entry_for(&__VA_ARGS__) }

const std::map<std::string, Entry> kernels = {
    KERNEL(plain_matmul),
    KERNEL(matmul_from_descriptors),
    KERNEL(matmul_from_pointers),
    KERNEL(matmul_of_shape<130, 72, 64>),
    KERNEL(grouped_mish),

    KERNEL(through_shared<bf16, 24, 128>),
    KERNEL(through_shared<float, 64, 32>),
    KERNEL(through_shared<s8, 8, 256>),
    KERNEL(through_pipeline<bf16, 72, 128>),
    KERNEL(through_tma<bf16, 128, 128>),
    KERNEL(through_tma<float, 64, 32>),
    KERNEL(through_registers<float, float, float, 24>),
    KERNEL(through_registers<bf16, float, f16, 64>),
    KERNEL(through_registers<float, bf16, float, 32>),
    KERNEL(through_registers<int32_t, int32_t, s8, 8>),
    KERNEL(registers_then_shared<bf16, float, 128>),
    KERNEL(registers_then_shared<e4m3, f16, 128>),
    KERNEL(shared_then_registers<float, float, 64>),
    KERNEL(shared_then_registers<f16, f16, 128>),
    KERNEL(through_vectors<PerRow<float>>),
    KERNEL(through_vectors<PerColumn<float, 200>>),
    KERNEL(from_raw_pointers<3, 5>),
    KERNEL(shared_elements<64>),
    KERNEL(relay<1>),
    KERNEL(relay<3>),

    KERNEL(converted<float>),
    KERNEL(converted<int32_t>),
    KERNEL(converted<bf16>),
    KERNEL(converted<f16>),
    KERNEL(converted<e4m3>),
    KERNEL(converted<s8>),
    KERNEL(product<bf16, 256, 128, false, true>),
    KERNEL(product<bf16, 192, 48, true, false>),
    KERNEL(product<f16, 8, 64, true, true>),
    KERNEL(product<f16, 256, 128, false, false>),
    KERNEL(product<e4m3, 48, 256, false, true>),
    KERNEL(product<s8, 208, 128, false, true>),
    KERNEL(mapped<48>),
    KERNEL(reduced<float, float, 40>),
    KERNEL(reduced<float, bf16, 128>),
    KERNEL(reduced<int32_t, int32_t, 8>),
    KERNEL(attention<128>),
    KERNEL(grouped_plain<s8>),
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

/// Null if there is no such kernel.
const char* signature(const char* name) {
  return kernels.contains(name) ? kernels.at(name).signature : nullptr;
}

/// Returns the report of a failure, or null.
const char* launch(const char* name, unsigned blocks, unsigned threads, const char** arguments) {
  emulation::KernelCall call = kernels.at(name).call;
  call.params = arguments;
  cudaFuncSetAttribute(call.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       emulation::max_shared_bytes);
  const cudaError_t status =
      emulation::launch({blocks, threads, emulation::max_shared_bytes, nullptr, nullptr, 0}, call);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(cudaGetLastError());
}

void encode(void* map, s8* data, const int64_t* extents, const int64_t* strides) {
  const Global<const s8> bytes(data, extents[0], extents[1], extents[2], extents[3]);
  const Tma<const s8> described = describe(bytes.with_strides(strides[0], strides[1], strides[2]));
  std::memcpy(map, &described.map, sizeof(TensorMap));
}

/// What `describe` says of two writable rows, or null if it takes them.
const char* refusal(s8* data, int columns, int64_t stride) {
  static std::string message;
  try {
    describe(Matrix<s8>(data, 2, columns).with_strides(0, 0, stride));
    return nullptr;
  } catch (const turnout::ValueError& error) {
    return (message = error.what()).c_str();
  }
}
}
#pragma GCC visibility pop
