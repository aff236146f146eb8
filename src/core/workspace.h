// Cuts a workspace into buffers. The same code, run over a null base, measures it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"

namespace turnout {

/// The API aligns `Resources::workspace` to this, and adds the slack to the sizes that it reports.
inline constexpr size_t workspace_alignment = 256;

class WorkspaceCutter {
 public:
  explicit WorkspaceCutter(void* base) : base_(static_cast<std::byte*>(base)) {}

  template <class T>
  T* take(int64_t count) {
    std::byte* start = base_ == nullptr ? nullptr : base_ + used_bytes_;
    used_bytes_ += round_up(static_cast<size_t>(count) * sizeof(T), workspace_alignment);
    return reinterpret_cast<T*>(start);
  }

  size_t used_bytes() const { return used_bytes_; }

 private:
  std::byte* base_;
  size_t used_bytes_ = 0;
};

}  // namespace turnout
