// A counting sort of the routes. At a few nanoseconds a route, one thread is enough.
#include <algorithm>
#include <cstdint>
#include <numeric>

#include "cpu/backend.h"
#include "cpu/rows.h"

namespace turnout::cpu {

void CpuBackend::plan(const Plan& out, const TensorView& ids, int64_t num_experts,
                      const Resources&) const {
  const auto array = [](const TensorView& tensor) { return static_cast<int32_t*>(tensor.data); };
  int32_t* counts = array(out.counts);
  int32_t* offsets = array(out.offsets);
  int32_t* inverse = array(out.inverse);
  const auto tokens = static_cast<int32_t>(ids.shape[0]);
  const auto top_k = static_cast<int32_t>(ids.shape[1]);
  const auto id_of = [&](int32_t token, int32_t slot) {
    const int64_t id = load_integer(ids, token * ids.strides[0] + slot * ids.strides[1]);
    return id >= 0 && id < num_experts ? static_cast<int32_t>(id) : -1;
  };

  // `inverse` first gets each route's rank within its expert.
  std::fill_n(counts, num_experts, 0);
  for (int32_t token = 0, route = 0; token < tokens; ++token) {
    for (int32_t slot = 0; slot < top_k; ++slot, ++route) {
      const int32_t id = id_of(token, slot);
      inverse[route] = id < 0 ? -1 : counts[id]++;
    }
  }
  offsets[0] = 0;
  std::partial_sum(counts, counts + num_experts, offsets + 1);

  for (int32_t token = 0, route = 0; token < tokens; ++token) {
    for (int32_t slot = 0; slot < top_k; ++slot, ++route) {
      const int32_t id = id_of(token, slot);
      if (id < 0) continue;
      const int32_t row = inverse[route] += offsets[id];
      array(out.packed_token)[row] = token;
      array(out.packed_expert)[row] = id;
      array(out.packed_slot)[row] = route;
    }
  }
  for (const TensorView* packed : {&out.packed_token, &out.packed_expert, &out.packed_slot}) {
    std::fill(array(*packed) + offsets[num_experts], array(*packed) + tokens * top_k, -1);
  }
}

}  // namespace turnout::cpu
