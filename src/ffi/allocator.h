// Temporary memory for one call, from torch's allocator, without a return to Python.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <vector>

#include "turnout/tensor.h"

namespace turnout::ffi {

/// Has torch's message.
struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A Python function has raised, and tvm-ffi holds its exception.
struct PythonError : std::exception {};

/// Frees everything when it is destroyed. On a GPU the kernels have then only been launched, which
/// is safe because torch gives freed memory only to later work on the same stream.
class Allocator {
 public:
  /// `hook`, unless null, is a Python function that takes torch's place: see `use_allocator`.
  Allocator(Device device, TVMFFIObjectHandle hook) : device_(device), hook_(hook) {}

  Device device() const { return device_; }

  /// Null for no bytes. `role` is for the hook.
  void* allocate(size_t bytes, const char* role);

 private:
  const DLTensor& from_torch(int64_t bytes);
  const DLTensor& from_hook(int64_t bytes, const char* role);

  Device device_;
  TVMFFIObjectHandle hook_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> held_;
};

}  // namespace turnout::ffi
