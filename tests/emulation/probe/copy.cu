// Probes ptx/copy.h. Each kernel fills shared memory, copies into it and returns all of it, so that
// a byte too many shows as well.
#include "turnout/tile/ptx/copy.h"

#include "probe.h"
#include "turnout/tile/describe.h"
#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/ptx/shared.h"

namespace turnout::probe {
namespace {

namespace ptx = tile::ptx;

constexpr int threads = 64;
constexpr int image_bytes = 8192;
constexpr uint8_t filler = 0xC3;

enum class Kind { bulk, tensor, tensor_3d, small_with_arrival, small_expected, small_with_wait };

struct Params {
  tile::TensorMap map;
  Kind kind;
  const uint8_t* source;
  uint8_t* image;
  int to;
  int bytes;
  int column;
  int row;
};

TURNOUT_DEVICE void start_copy(const Params& params, tile::SharedAddress to,
                               tile::SharedAddress barrier) {
  if (params.kind == Kind::tensor) {
    ptx::prefetch_tensor_map(&params.map);
    ptx::mbarrier_arrive_expect(barrier, params.bytes);
    ptx::tma_load_2d(to, &params.map, params.column, params.row, barrier);
  } else if (params.kind == Kind::tensor_3d) {
    ptx::mbarrier_arrive_expect(barrier, params.bytes);
    ptx::tma_load_3d(to, &params.map, params.column, params.row, 1, barrier, tile::Eviction::first);
  } else {
    ptx::mbarrier_arrive_expect(barrier, params.bytes);
    ptx::tma_load_bulk(to, params.source, 16, barrier, tile::Eviction::normal);
    ptx::tma_load_bulk(to + 16, params.source + 16, params.bytes - 16, barrier,
                       tile::Eviction::first);
  }
}

__global__ void copy_and_return(const __grid_constant__ Params params) {
  const int thread = static_cast<int>(threadIdx.x);
  uint8_t* shared = ptx::shared_memory();
  const tile::SharedAddress to = ptx::shared_address(shared) + params.to;
  const tile::SharedAddress barrier = ptx::shared_address(shared + image_bytes);
  const bool small = params.kind > Kind::tensor_3d;
  for (int i = thread; i < image_bytes; i += threads) shared[i] = filler;
  if (thread == 0) ptx::mbarrier_init(barrier, small ? threads : 1);
  ptx::fence_proxy_async();
  ptx::fence_proxy_async_global();
  ptx::block_sync();

  if (small) {
    ptx::cp_async_16(to + thread * 32, params.source + thread * 16, thread % 17);
    ptx::cp_async_4(to + thread * 32 + 20, params.source + thread * 4);
  } else if (thread == 0) {
    start_copy(params, to, barrier);
  }
  if (params.kind == Kind::small_with_wait) {
    ptx::cp_async_wait_all();
    ptx::block_sync();
  } else {
    if (params.kind == Kind::small_with_arrival) ptx::cp_async_arrive(barrier);
    if (params.kind == Kind::small_expected) {
      ptx::cp_async_expect(barrier);
      ptx::mbarrier_arrive(barrier);
    }
    ptx::mbarrier_wait(barrier, 0);
  }
  for (int i = thread; i < image_bytes; i += threads) params.image[i] = shared[i];
}

using Bytes = std::vector<uint8_t>;

void expect_image(Check& check, Params params, const Bytes& expected) {
  const DeviceArray<uint8_t> image(image_bytes);
  params.image = image.data();
  cuda::launch(copy_and_return, {.threads = threads, .shared_bytes = image_bytes + 8}, params,
               nullptr);
  const Bytes got = image.download();
  for (int i = 0; i < image_bytes; ++i) check.equal(got[i], expected[i], i);
}

void probe_bulk(const Bytes& source, const uint8_t* on_device) {
  Check check("tma_load_bulk, mbarrier_arrive_expect");
  for (const int bytes : {32, 208, 8000}) {
    Bytes expected(image_bytes, filler);
    for (int i = 0; i < bytes; ++i) expected[48 + i] = source[16 + i];
    expect_image(check, {{}, Kind::bulk, on_device + 16, nullptr, 48, bytes, 0, 0}, expected);
  }
}

void probe_small(const char* name, Kind kind, const Bytes& source, const uint8_t* on_device) {
  Bytes expected(image_bytes, filler);
  for (int thread = 0; thread < threads; ++thread) {
    uint8_t* slot = &expected[16 + thread * 32];
    for (int i = 0; i < 16; ++i) slot[i] = i < thread % 17 ? source[thread * 16 + i] : 0;
    for (int i = 0; i < 4; ++i) slot[20 + i] = source[thread * 4 + i];
  }
  Check check(name);
  expect_image(check, {{}, kind, on_device, nullptr, 16, 0, 0, 0}, expected);
}

void probe_tensor(const Bytes& source, const uint8_t* on_device) {
  constexpr int rows = 37;
  constexpr int row_bytes = 298;
  constexpr int stride = 336;
  struct Box {
    int rows;
    int column;
    int row;
    int to;
  };
  const Box boxes[] = {{8, 0, 0, 0},      {32, 128, 3, 1024}, {16, 256, 30, 2048}, {8, 384, 0, 0},
                       {8, 16, 40, 1024}, {64, 48, 0, 0},     {8, -32, -3, 3072}};
  Check check("tma_load_2d, prefetch_tensor_map");
  for (const Box& box : boxes) {
    Bytes expected(image_bytes, filler);
    for (int i = 0; i < box.rows * 128; ++i) {
      const int row = box.row + i / 128;
      const int column = box.column + (i / 16 % 8 ^ i / 128 % 8) * 16 + i % 16;
      const bool inside = row >= 0 && row < rows && column >= 0 && column < row_bytes;
      expected[box.to + i] = inside ? source[row * stride + column] : 0;
    }
    const tile::TensorMap map = cuda::map_rows(on_device, rows, row_bytes, stride, box.rows);
    expect_image(check,
                 {map, Kind::tensor, nullptr, nullptr, box.to, box.rows * 128, box.column, box.row},
                 expected);
  }
}

/// Boxes of both widths, which reach past the rows and columns of the second of two matrices.
void probe_three_dimensions(const Bytes& source, const uint8_t* on_device) {
  const cuda::ByteTensor tensor = {on_device, 154, 37, 176, 2, 7040};
  constexpr int box_rows = 32;
  constexpr int first_row = 9;
  Check check("tma_load_3d");
  for (const int width : {64, 128}) {
    const int first_column = 176 - width;
    Bytes expected(image_bytes, filler);
    for (int i = 0; i < box_rows * width; ++i) {
      const int row = first_row + i / width;
      const int column = first_column + (i % width ^ i / 128 * 16 % width);
      const bool inside = row < tensor.rows && column < tensor.row_bytes;
      expected[1024 + i] =
          inside ? source[tensor.depth_stride + row * tensor.row_stride + column] : 0;
    }
    expect_image(check,
                 {cuda::map_matrices(tensor, box_rows, width), Kind::tensor_3d, nullptr, nullptr,
                  1024, box_rows * width, first_column, first_row},
                 expected);
  }
}

struct BoxParams {
  tile::TensorMap from;
  tile::TensorMap to;
  tile::Index source;
  tile::Index target;
};

struct BoxStorage {
  uint8_t box[image_bytes];
  uint64_t barrier;
};

__global__ void move_box(const __grid_constant__ BoxParams params) {
  const tile::SharedAddress box = ptx::shared_address(ptx::static_shared_memory<BoxStorage>());
  const tile::SharedAddress barrier = box + image_bytes;
  const tile::Index from = params.source;
  const tile::Index to = params.target;
  ptx::mbarrier_init(barrier, 1);
  ptx::fence_proxy_async();
  ptx::expect_copied_bytes(barrier, image_bytes);
  ptx::tma_load_4d(box, &params.from, from.column, from.row, from.depth, from.batch, barrier);
  ptx::mbarrier_arrive(barrier);
  ptx::mbarrier_wait(barrier, 0);
  ptx::tma_store_4d(&params.to, to.column, to.row, to.depth, to.batch, box);
  ptx::tma_store_wait();
}

/// Boxes of 64 rows by 128 bytes, between tensors of [2, 2, 20, 144] whose rows lie 160 bytes
/// apart.
void probe_four_dimensions(const Bytes& source, uint8_t* on_device) {
  const auto layout = [](uint8_t* data) {
    return tile::Global<tile::s8, 2, 2, 20, 144>(reinterpret_cast<tile::s8*>(data))
        .with_strides(6400, 3200, 160);
  };
  const auto offset = [](tile::Index at, int row, int byte) {
    row += at.row;
    byte += at.column;
    const bool inside = at.depth < 2 && row >= 0 && row < 20 && byte < 144;
    return inside ? at.batch * 6400 + at.depth * 3200 + row * 160 + byte : -1;
  };
  const tile::Index moves[][2] = {{{1, 0, 0, 0}, {0, 1, 0, 0}},
                                  {{0, 1, -3, 32}, {1, 1, 2, 16}},
                                  {{1, 1, 5, 0}, {0, 0, 7, 96}},
                                  {{0, 2, 0, 0}, {1, 0, 0, 0}}};
  Check check("tma_load_4d, expect_copied_bytes, tma_store_4d, static_shared_memory");
  for (const auto& [from, to] : moves) {
    Bytes expected(source.size(), filler);
    const DeviceArray<uint8_t> target(expected);
    for (int i = 0; i < image_bytes; ++i) {
      const int read = offset(from, i / 128, i % 128);
      const int written = offset(to, i / 128, i % 128);
      if (written >= 0) expected[written] = read >= 0 ? source[read] : 0;
    }
    const BoxParams params = {tile::describe(layout(on_device)).map,
                              tile::describe(layout(target.data())).map, from, to};
    // Only the emulation takes static shared memory out of the dynamic kind.
    const cudaLaunchConfig_t config = {1, 1, sizeof(BoxStorage), nullptr, nullptr, 0};
    cuda::check(cudaLaunchKernelEx(&config, move_box, params), "launch a kernel");
    const Bytes got = target.download();
    for (size_t i = 0; i < got.size(); ++i) check.equal(got[i], expected[i], i);
  }
}

}  // namespace

void probe_copies() {
  const Bytes source = random_bits<uint8_t>(16384, 7);
  const DeviceArray<uint8_t> on_device(source);
  probe_bulk(source, on_device.data());
  probe_tensor(source, on_device.data());
  probe_small("cp_async_16, cp_async_4, cp_async_arrive", Kind::small_with_arrival, source,
              on_device.data());
  probe_three_dimensions(source, on_device.data());
  probe_four_dimensions(source, on_device.data());
  probe_small("cp_async_expect", Kind::small_expected, source, on_device.data());
  probe_small("cp_async_16, cp_async_4, cp_async_wait_all", Kind::small_with_wait, source,
              on_device.data());
}

}  // namespace turnout::probe
