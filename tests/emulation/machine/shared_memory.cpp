#include "machine/shared_memory.h"

#include <algorithm>
#include <cstring>

#include "machine/fault.h"
#include "machine/sanitizer.h"

namespace turnout::emulation {

void SharedMemory::reset(uint32_t size) {
  ASAN_UNPOISON_MEMORY_REGION(data_ + size_, margin_bytes);
  size_ = size;
  now_ = 0;
  last_fence_ = 0;
  std::memset(data_, poison, size + margin_bytes);
  ASAN_POISON_MEMORY_REGION(data_ + size_, margin_bytes);
  Piece untouched = {};
  untouched.last_seen.fill(poison);
  pieces_.assign((size + piece_bytes - 1) / piece_bytes, untouched);
}

uint8_t* SharedMemory::at(SharedAddress address, uint32_t bytes, uint32_t alignment,
                          const char* user) {
  const int64_t offset = int64_t{address} - first_address;
  if (offset < 0 || offset + bytes > size_) {
    fault(user, " reaches bytes ", offset, " to ", offset + bytes,
          " of shared memory, and the block has ", size_);
  }
  if ((address & (alignment - 1)) != 0) {
    fault(user, " needs shared memory aligned to ", alignment, " bytes, and got byte ", offset);
  }
  return data_ + offset;
}

SharedAddress SharedMemory::address_of(const void* pointer) const {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(data_);
  if (offset > size_) fault("shared_address got a pointer outside the block's shared memory");
  return first_address + static_cast<uint32_t>(offset);
}

void SharedMemory::start_write(SharedAddress to, uint32_t bytes, uint32_t alignment,
                               const char* user) {
  std::memset(at(to, bytes, alignment, user), poison, bytes);
  note_write(to, bytes, Proxy::async);
}

void SharedMemory::finish_write(SharedAddress to, const void* from, uint32_t bytes, Proxy proxy) {
  std::memcpy(data_ + (to - first_address), from, bytes);
  note_write(to, bytes, proxy);
}

void SharedMemory::note_write(SharedAddress to, uint32_t bytes, Proxy proxy) {
  ++now_;
  const uint32_t offset = to - first_address;
  const uint32_t end = std::min(offset + bytes, size_ / piece_bytes * piece_bytes);
  for (uint32_t index = offset / piece_bytes; index * piece_bytes < end; ++index) {
    Piece& piece = pieces_[index];
    std::memcpy(piece.last_seen.data(), data_ + index * piece_bytes, piece_bytes);
    piece.seen_at = now_;
    piece.copied_at = now_;
    piece.fence_needed_from = proxy == Proxy::generic ? now_ + 1 : 0;
  }
}

void SharedMemory::read_operand(uint8_t* to, SharedAddress from, Moment start) {
  const uint8_t* bytes = at(from, piece_bytes, piece_bytes, "wgmma");
  Piece& piece = pieces_[(from - first_address) / piece_bytes];
  if (piece.copied_at > start.now) {
    std::memset(to, poison, piece_bytes);
    return;
  }
  if (std::memcmp(piece.last_seen.data(), bytes, piece_bytes) != 0) {
    std::memcpy(piece.last_seen.data(), bytes, piece_bytes);
    piece.fence_needed_from = piece.seen_at + 1;
  }
  piece.seen_at = now_;
  if (start.last_fence < piece.fence_needed_from) {
    fault("wgmma reads byte ", from - first_address,
          " of shared memory with no fence_proxy_async since a cp_async or a store wrote it");
  }
  std::memcpy(to, bytes, piece_bytes);
}

void SharedMemory::check_margin() {
  uint8_t* margin = data_ + size_;
  ASAN_UNPOISON_MEMORY_REGION(margin, margin_bytes);
  if (margin[0] == poison && std::memcmp(margin, margin + 1, margin_bytes - 1) == 0) return;
  const uint8_t* stray =
      std::find_if(margin, margin + margin_bytes, [](uint8_t byte) { return byte != poison; });
  fault("a store reached byte ", stray - data_, " of shared memory, and the block has ", size_);
}

}  // namespace turnout::emulation
