// The GPU's side of experts in system memory. Arguments have been checked.
#pragma once

#include <cstdint>

#include "cpu/layout.h"
#include "offload/mailbox.h"
#include "turnout/tensor.h"
#include "turnout/weight.h"

namespace turnout::offload {

/// In the GPU's memory, and at first zeros.
struct Counters {
  uint64_t requests;
  uint32_t finished_ctas;
};

struct Link {
  Mailbox* mailbox = nullptr;
  Counters* counters = nullptr;
  Job job = {};
};

/// `expert_map` [experts] is not negative for the experts that the GPU runs itself.
void send(const Link& link, const TensorView& x, const TensorView& ids, const TensorView& weights,
          const TensorView& expert_map, void* stream);

/// What a Guess is made of. Without `ids` there is none.
struct NextRoutes {
  TensorView ids = {};  ///< [tokens, top_k], best first.
  TensorView expert_map = {};
  int32_t layer = 0;
};

/// Waits for the last request's y, and writes y + `addend`, which may be absent or be `out`. After
/// a failure, such as a wait of more than `timeout_ns`, it writes NaN.
void receive(const Link& link, const TensorView& out, const TensorView& addend,
             const NextRoutes& next, uint64_t timeout_ns, void* stream);

/// As the CPU's `unpack`, on a GPU that has a copy of the packed bytes. The tensors have no gaps.
void unpack_host_layout(const WeightView& weight, const WeightView* gate, const void* packed,
                        const cpu::Layout& layout, void* stream);

}  // namespace turnout::offload
