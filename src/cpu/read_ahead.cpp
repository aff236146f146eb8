#include "cpu/read_ahead.h"

#include <omp.h>

#include <algorithm>
#include <cstddef>

#include "cpu/layout.h"
#include "cpu/scheduler.h"

namespace turnout::cpu {
namespace {

/// More would push the first out of a core's cache.
constexpr int64_t most_thread_bytes = 2 << 20;

/// Returns false if it was stopped.
bool fetch(const std::byte* panel, int64_t bytes, const std::function<bool()>& must_stop) {
  constexpr int64_t piece_bytes = 4 << 10;
  for (int64_t piece = 0; piece < bytes; piece += piece_bytes) {
    if (must_stop()) return false;
    for (int64_t line = piece; line < std::min(piece + piece_bytes, bytes); line += cache_line) {
      __builtin_prefetch(panel + line, 0, 2);
    }
  }
  return true;
}

}  // namespace

std::span<const int32_t> read_ahead(const Experts& experts, std::span<const int32_t> ids,
                                    int threads, const std::function<bool()>& must_stop) {
  const Layout up = layout_of(experts.up);
  const Layout down = layout_of(experts.down);
  const int64_t panels = up.panels + down.panels;
  int64_t begun = 0;
#pragma omp parallel num_threads(threads) reduction(max : begun)
  for (int64_t tile = first_dealt_tile(0), bytes = 0;
       tile < std::ssize(ids) * panels && bytes < most_thread_bytes;
       tile = first_dealt_tile(tile + 1)) {
    const bool is_up = tile % panels < up.panels;
    const Layout& layout = is_up ? up : down;
    const int64_t panel = tile % panels - (is_up ? 0 : up.panels);
    const auto* data = static_cast<const std::byte*>((is_up ? experts.up : experts.down).data);
    data += ids[tile / panels] * layout.expert_bytes() + panel * layout.panel_bytes;
    if (!fetch(data, layout.panel_bytes, must_stop)) break;
    begun = tile / panels + 1;
    bytes += layout.panel_bytes;
  }
  return ids.first(begun);
}

}  // namespace turnout::cpu
