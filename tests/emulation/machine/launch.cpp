// Launches: their limits, their seeds and the reports of those that fail.
#include <cuda_runtime.h>
#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "machine/card.h"
#include "machine/controls.h"
#include "machine/device.h"
#include "machine/fault.h"
#include "machine/ranks.h"
#include "machine/scheduler.h"

namespace turnout::emulation {
namespace {

constexpr uint32_t default_shared_bytes = 48 * 1024;

std::mutex device_lock;
uint64_t base_seed = 0;
uint64_t launches = 0;
std::map<const void*, uint32_t> allowed_shared_bytes;
std::set<uint64_t> kernels_run;

uint64_t offset_in_library(const void* kernel) {
  Dl_info library = {};
  dladdr(kernel, &library);
  return reinterpret_cast<uintptr_t>(kernel) - reinterpret_cast<uintptr_t>(library.dli_fbase);
}

std::string type_name(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : type.name();
}

void check_limits(const cudaLaunchConfig_t& config, const void* kernel) {
  if (config.gridDim.x < 1 || config.gridDim.x > INT32_MAX) {
    fault("the grid has ", config.gridDim.x, " blocks, and may have 1 to ", INT32_MAX);
  }
  if (config.blockDim.x < 1 || config.blockDim.x > max_block_threads) {
    fault("a block has ", config.blockDim.x, " threads, and may have 1 to ", max_block_threads);
  }
  const uint32_t allowed =
      allowed_shared_bytes.try_emplace(kernel, default_shared_bytes).first->second;
  if (config.dynamicSmemBytes > allowed) {
    fault("a block has ", config.dynamicSmemBytes, " bytes of shared memory, and may have ",
          allowed);
  }
}

bool is_clustered(const cudaLaunchConfig_t& config) {
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    if (config.attrs[i].id != cudaLaunchAttributeClusterDimension) continue;
    if (config.attrs[i].val.clusterDim.x != 2 || config.gridDim.x % 2 != 0) {
      fault("clusters have two blocks, and divide the grid");
    }
    return true;
  }
  return false;
}

bool is_chained(const cudaLaunchConfig_t& config) {
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    if (config.attrs[i].val.programmaticStreamSerializationAllowed != 0) return true;
  }
  return false;
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, const KernelCall& call) {
  pass_turn(false);
  std::unique_lock lock(device_lock);
  const auto run_other_ranks = [&](Pause pause) {
    lock.unlock();
    pass_turn(pause == Pause::waiting);
    lock.lock();
  };
  ++launches;
  try {
    check_limits(config, call.kernel);
    if (is_chained(config)) require(card.capability >= 90, "PDL");
    if (is_clustered(config)) require(tile::ptx::has_tma(), "clusters");
    run_grid({.call = call,
              .blocks = config.gridDim.x,
              .threads = static_cast<int>(config.blockDim.x),
              .shared_bytes = static_cast<uint32_t>(config.dynamicSmemBytes),
              .seed = base_seed * 0x9E3779B97F4A7C15 + launches,
              .clustered = is_clustered(config),
              .run_other_ranks = run_other_ranks});
    if (is_chained(config) && !launch_state.waited_for_previous_kernel) {
      fault("the launch uses PDL, and no thread calls wait_for_previous_kernel");
    }
  } catch (const Fault& error) {
    std::ostringstream report;
    report << error.what() << "\n  in launch " << launches << " of seed " << base_seed
           << ": the kernel at 0x" << std::hex << offset_in_library(call.kernel) << ", which takes "
           << type_name(*call.params_type);
    return fail_launch(report.str());
  }
  kernels_run.insert(offset_in_library(call.kernel));
  return cudaSuccess;
}

}  // namespace turnout::emulation

using namespace turnout::emulation;

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (static_cast<uint32_t>(value) > card.cta_shared_bytes) return fail(cudaErrorInvalidValue);
  const std::lock_guard lock(device_lock);
  allowed_shared_bytes[kernel] = value;
  return cudaSuccess;
}

void turnout_emulation_set_seed(uint64_t seed) {
  const std::lock_guard lock(device_lock);
  base_seed = seed;
  launches = 0;
}

void turnout_emulation_release_memory() {
  const std::lock_guard lock(device_lock);
  release_blocks();
}

bool turnout_emulation_has_run(uint64_t offset) {
  const std::lock_guard lock(device_lock);
  return kernels_run.contains(offset);
}
