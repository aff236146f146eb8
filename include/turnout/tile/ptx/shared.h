// Shared memory.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

/// The start of the block's dynamic shared memory, aligned to 1,024 bytes. Its contents start
/// undefined.
TURNOUT_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared_memory[];
  return dynamic_shared_memory;
}

/// The block's one T in static shared memory, of which sm_90a allows 227 KB. It starts undefined.
template <class T>
TURNOUT_DEVICE T* static_shared_memory() {
  __shared__ __align__(1024) uint8_t bytes[sizeof(T)];
  return reinterpret_cast<T*>(bytes);
}

TURNOUT_DEVICE SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

/// The inverse of `shared_address`, for ordinary loads and stores.
template <class T>
TURNOUT_DEVICE T* shared_pointer(SharedAddress address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

/// A whole warp. Loads four 8 x 8 matrices of 16-bit values. Lane 8m + g gives the 16-byte aligned
/// address of row g of matrix m, and lane 4g + t gets that row's columns 2t and 2t + 1 in
/// `word[m]`.
TURNOUT_DEVICE Quad ldmatrix(SharedAddress from) {
  Quad matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.word[0]), "=r"(matrices.word[1]), "=r"(matrices.word[2]),
                 "=r"(matrices.word[3])
               : "r"(from)
               : "memory");
  return matrices;
}

/// As `ldmatrix`, but lane 4g + t gets rows 2t and 2t + 1 of column g.
TURNOUT_DEVICE Quad ldmatrix_transposed(SharedAddress from) {
  Quad matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.word[0]), "=r"(matrices.word[1]), "=r"(matrices.word[2]),
                 "=r"(matrices.word[3])
               : "r"(from)
               : "memory");
  return matrices;
}

/// A whole warp. Stores four 8 x 8 matrices of 16-bit values, each transposed. Lane 4g + t holds
/// (row g, columns 2t and 2t + 1) of matrix m in `matrices.word[m]`, and lane 8m + c gives the
/// 16-byte aligned address that receives column c of matrix m.
TURNOUT_DEVICE void stmatrix_transposed(SharedAddress to, const Quad& matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(matrices.word[0]), "r"(matrices.word[1]), "r"(matrices.word[2]),
               "r"(matrices.word[3])
               : "memory");
}

}  // namespace turnout::tile::ptx
