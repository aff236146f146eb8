// The functions behind python/turnout/_offload. In tests the worker is in one build of the binding,
// and the kernels in an emulated one, so the two sides share only plain memory.
#include <cstddef>

#include "api/checks.h"
#include "api/dispatch.h"
#include "core/limits.h"
#include "ffi/bind.h"
#include "offload/gpu.h"
#include "offload/worker.h"

namespace turnout::ffi {
namespace {

using offload::Contents;
using offload::Job;

/// The struct that a tensor of bytes on `device` starts with.
template <class T>
T* memory_for(const char* name, const TensorView& tensor, Device device,
              int64_t bytes = sizeof(T)) {
  CallCheck(name, device).input(name, tensor, {{DType::uint8}, {any_size}, "[bytes]"});
  if (tensor.shape[0] < bytes || !has_no_gaps(tensor) ||
      reinterpret_cast<uintptr_t>(tensor.data) % alignof(T) != 0) {
    fail(name, " has ", tensor.shape[0], " bytes at ", tensor.data, "; it needs ", bytes,
         " without gaps, aligned to ", alignof(T));
  }
  return static_cast<T*>(tensor.data);
}

[[maybe_unused]] std::chrono::nanoseconds read_timeout(Reader& read) {
  const std::chrono::duration<double> seconds(read.number("timeout"));
  return std::chrono::duration_cast<std::chrono::nanoseconds>(seconds);
}

}  // namespace

TURNOUT_BIND(int64_t, mailbox_bytes) {
  const Job largest = {.tokens = read.small_integer("tokens"),
                       .top_k = limits::top_k,
                       .hidden = read.small_integer("hidden")};
  return Contents(largest).end;
}

TURNOUT_BIND(int64_t, mailbox_failure_offset) { return offsetof(offload::Mailbox, failure); }

#ifndef TURNOUT_EMULATED

namespace {

offload::Worker* read_worker(Reader& read) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python holds the address.
  return reinterpret_cast<offload::Worker*>(read.integer("worker"));
}

}  // namespace

TURNOUT_BIND(int64_t, start_worker) {
  const TensorView memory = read.tensor("mailbox");
  auto* mailbox = memory_for<offload::Mailbox>("mailbox", memory, {});
  return reinterpret_cast<int64_t>(new offload::Worker(mailbox, memory.shape[0]));
}

TURNOUT_BIND(void, stop_worker) { delete read_worker(read); }

TURNOUT_BIND(int32_t, add_to_worker) {
  offload::Worker* worker = read_worker(read);
  const TensorView uses = read.tensor("uses");
  read.settings();
  const Experts experts = read.experts();
  CallCheck check("the worker", {});
  check_experts(check, experts);
  check.output("uses", uses, {{DType::int64}, {2 * experts.up.spec.experts}, "[2 * experts]"});
  if (!has_no_gaps(uses)) fail("uses has gaps; pass a contiguous tensor");
  return worker->add(experts, static_cast<int64_t*>(uses.data));
}

TURNOUT_BIND(void, finish_worker) {
  offload::Worker* worker = read_worker(read);
  worker->finish(read_timeout(read));
}

TURNOUT_BIND(void, dismiss_idle_threads) { offload::dismiss_idle_threads(); }

/// Writes what `unpack_host_layout` must know of a weight that the CPU has packed.
TURNOUT_BIND(void, describe_host_layout) {
  auto* description = memory_for<cpu::Layout>("description", read.tensor("description"), {});
  const PackedWeight weight = read.layout();
  check_packed("weight", weight);
  *description = cpu::layout_of(weight);
}

#endif
#ifdef TURNOUT_WITH_KERNELS

namespace {

constexpr TypeSet half_types = {DType::bfloat16, DType::float16};

/// Reads the mailbox, the counters, the layer and the threads. `rows` is x or out.
offload::Link read_link(Reader& read, const char* name, const TensorView& rows, int64_t top_k) {
  if (!runs_gpu_kernels(rows.device)) fail(name, " is on the CPU; move it to the model's GPU");
  const TensorView mailbox = read.tensor("mailbox");
  const TensorView counters = read.tensor("counters");
  CallCheck("the model", counters.device).check_device(name, rows.device);
  check_range("top_k", top_k, 1, limits::top_k);
  check_range("the number of tokens", rows.shape[0], 1, limits::routes / rows.shape[1]);
  const Job job = {.layer = read.small_integer("layer"),
                   .tokens = static_cast<int32_t>(rows.shape[0]),
                   .top_k = static_cast<int32_t>(top_k),
                   .hidden = static_cast<int32_t>(rows.shape[1]),
                   .dtype = rows.dtype,
                   .threads = read.small_integer("threads")};
  return {memory_for<offload::Mailbox>("mailbox", mailbox, {}, Contents(job).end),
          memory_for<offload::Counters>("counters", counters, rows.device), job};
}

void* read_stream(Reader& read, Device device) { return read.resources(device).stream; }

}  // namespace

TURNOUT_BIND(void, send_to_worker) {
  const TensorView x = read.tensor("x");
  const TensorView ids = read.tensor("ids");
  const TensorView weights = read.tensor("weights");
  const TensorView expert_map = read.tensor("expert_map");
  const int64_t hidden = read.integer("hidden");
  check_range("hidden", hidden, 1, limits::features);
  CallCheck check("x", x.device);
  check.input("x", x, {half_types, {any_size, hidden}, "[tokens, hidden]"});
  check.input("ids", ids, {index_types, {x.shape[0], any_size}, "[tokens, top_k]"});
  check.input("weights", weights, {float_types, {x.shape[0], ids.shape[1]}, "[tokens, top_k]"});
  check.input("expert_map", expert_map, {index_types, {any_size}, "[experts]"});
  const offload::Link link = read_link(read, "x", x, ids.shape[1]);
  offload::send(link, x, ids, weights, expert_map, read_stream(read, x.device));
}

TURNOUT_BIND(void, receive_from_worker) {
  const TensorView out = read.tensor("out");
  const TensorView addend = read.tensor("addend");
  const offload::NextRoutes next = {read.tensor("next ids"), read.tensor("next expert_map"),
                                    read.small_integer("next layer")};
  const int64_t top_k = read.integer("top_k");
  const auto timeout = static_cast<uint64_t>(read_timeout(read).count());
  CallCheck check("out", out.device);
  check.output("out", out, {half_types, {any_size, any_size}, "[tokens, hidden]"});
  check_range("hidden", out.shape[1], 1, limits::features);
  check.optional_input("addend", addend,
                       {{out.dtype}, {out.shape[0], out.shape[1]}, "[tokens, hidden]"});
  if (next.ids.present()) {
    check.input("next ids", next.ids, {index_types, {out.shape[0], any_size}, "[tokens, top_k]"});
    check.input("next expert_map", next.expert_map, {index_types, {any_size}, "[experts]"});
  }
  check.check_overlaps(&addend);
  const offload::Link link = read_link(read, "out", out, top_k);
  offload::receive(link, out, addend, next, timeout, read_stream(read, out.device));
}

/// As `unpack`, for a GPU's copy of bytes that the CPU has packed.
TURNOUT_BIND(void, unpack_host_layout) {
  const TensorView data = read.tensor("data");
  const auto* layout = memory_for<const cpu::Layout>("description", read.tensor("description"), {});
  const PackedWeight packed = read.layout();
  turnout::check_spec("weight", packed.spec);
  const WeightView weight = read.weight_view(packed.spec);
  const WeightView gate = packed.gated ? read.weight_view(packed.gate_spec()) : WeightView{};
  CallCheck check("data", data.device);
  check.input("data", data,
              {{DType::uint8}, {packed.spec.experts, layout->expert_bytes()}, "[experts, bytes]"});
  check.check_device("codes", weight.codes.device);
  offload::unpack_host_layout(weight, packed.gated ? &gate : nullptr, data.data, *layout,
                              read_stream(read, data.device));
}

#endif

}  // namespace turnout::ffi
