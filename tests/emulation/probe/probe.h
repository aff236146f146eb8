// What the probes share. They run each wrapper of tile/ptx, on a GPU or emulated, and compare its
// results with values that the host computes from the wrapper's contract.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "cuda/common/runtime.h"
#include "turnout/tile/types.h"

namespace turnout::probe {

template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(const std::vector<T>& values) : size_(values.size()) {
    cuda::check(cudaMalloc(&data_, size_ * sizeof(T)), "allocate");
    cuda::check(cudaMemcpy(data_, values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice),
                "upload");
  }
  explicit DeviceArray(size_t size) : DeviceArray(std::vector<T>(size, static_cast<T>(0x5A))) {}
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  T* data() const { return static_cast<T*>(data_); }

  std::vector<T> download() const {
    std::vector<T> values(size_);
    cuda::check(cudaMemcpy(values.data(), data_, size_ * sizeof(T), cudaMemcpyDeviceToHost),
                "download");
    return values;
  }

 private:
  void* data_ = nullptr;
  size_t size_;
};

/// Prints one line when it ends: a verdict, and a digest of the results that were to be exact.
class Check {
 public:
  explicit Check(std::string name) : name_(std::move(name)) {}
  Check(const Check&) = delete;
  Check& operator=(const Check&) = delete;
  ~Check();

  /// `input` only serves to describe a failure.
  void equal(uint64_t got, uint64_t expected, uint64_t input = 0);
  void near(double got, double expected, double relative_error, uint64_t input);

  static int failed_checks() { return failed_checks_; }

 private:
  bool count(bool passed);

  static inline int failed_checks_ = 0;
  std::string name_;
  uint64_t digest_ = 0xCBF29CE484222325;
  long values_ = 0;
  long failures_ = 0;
};

/// The standard fixes this generator's sequence, unlike those of its distributions.
template <class T>
std::vector<T> random_bits(size_t size, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<T> values(size);
  for (T& value : values) value = static_cast<T>(random());
  return values;
}

void probe_arithmetic();
void probe_warp();
void probe_barriers();
void probe_flags();
void probe_system();
void probe_clusters();
void probe_copies();
void probe_wgmma();
void probe_mma();

}  // namespace turnout::probe
