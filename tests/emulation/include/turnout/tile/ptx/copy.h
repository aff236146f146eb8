// Stands in for the header of the same name under include/, which has the contracts.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

void tma_load_bulk(SharedAddress to, const void* from, uint32_t bytes, SharedAddress barrier,
                   Eviction eviction);
void tma_load_2d(SharedAddress to, const TensorMap* map, int column, int row,
                 SharedAddress barrier);
void tma_load_3d(SharedAddress to, const TensorMap* map, int column, int row, int depth,
                 SharedAddress barrier, Eviction eviction);
void tma_load_4d(SharedAddress to, const TensorMap* map, int column, int row, int depth, int batch,
                 SharedAddress barrier);
void expect_copied_bytes(SharedAddress barrier, uint32_t bytes);
void tma_store_4d(const TensorMap* map, int column, int row, int depth, int batch,
                  SharedAddress from);
void tma_store_wait();
void prefetch_tensor_map(const TensorMap* map);
void prefetch_bytes(const void* from, uint32_t bytes);
void cp_async_16(SharedAddress to, const void* from, uint32_t source_bytes);
void cp_async_4(SharedAddress to, const void* from);
void cp_async_arrive(SharedAddress barrier);
void cp_async_expect(SharedAddress barrier);
void cp_async_wait_all();

}  // namespace turnout::tile::ptx
