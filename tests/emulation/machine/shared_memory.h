// A block's shared memory, and what wgmma may assume about each 16-byte piece of it.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "turnout/tile/types.h"

namespace turnout::emulation {

using tile::SharedAddress;

inline constexpr uint32_t max_shared_bytes = 227 * 1024;
inline constexpr uint32_t reserved_shared_bytes = 1024;
inline constexpr uint32_t piece_bytes = 16;

/// A NaN in every floating-point type.
inline constexpr uint8_t poison = 0xFF;

/// Where the 128-byte swizzle puts `address`.
constexpr SharedAddress swizzle_128(SharedAddress address) {
  return address ^ (address >> 3 & 0x70);
}

/// TMA copies and wgmma use the async proxy. All else is generic.
enum class Proxy { generic, async };

class SharedMemory {
 public:
  /// As on the GPU, a kernel's memory follows the part that the system reserves.
  static constexpr SharedAddress first_address = reserved_shared_bytes;

  /// A point in the order of a block's writes and fences.
  struct Moment {
    uint32_t now;
    uint32_t last_fence;
  };

  void reset(uint32_t size);

  /// Faults unless the range is inside the block's memory and aligned.
  uint8_t* at(SharedAddress address, uint32_t bytes, uint32_t alignment, const char* user);
  SharedAddress address_of(const void* pointer) const;

  /// A copy may write at any time until it completes, so its target is poisoned when it starts.
  void start_write(SharedAddress to, uint32_t bytes, uint32_t alignment, const char* user);
  void finish_write(SharedAddress to, const void* from, uint32_t bytes, Proxy proxy);

  void fence() { last_fence_ = ++now_; }
  Moment moment() const { return {now_, last_fence_}; }

  /// Reads a piece for a wgmma that began at `start`. A piece that a copy wrote since is poison.
  void read_operand(uint8_t* to, SharedAddress from, Moment start);

  /// Faults if an ordinary store went past the end.
  void check_margin();

 private:
  static constexpr uint32_t margin_bytes = 16 * 1024;

  struct Piece {
    /// Ordinary stores are not intercepted. They show as a difference from these bytes.
    std::array<uint8_t, piece_bytes> last_seen;
    uint32_t seen_at;
    uint32_t copied_at;
    uint32_t fence_needed_from;
  };

  void note_write(SharedAddress to, uint32_t bytes, Proxy proxy);

  alignas(1024) uint8_t data_[max_shared_bytes + margin_bytes];
  std::vector<Piece> pieces_;
  uint32_t size_ = 0;
  uint32_t now_ = 0;
  uint32_t last_fence_ = 0;
};

}  // namespace turnout::emulation
