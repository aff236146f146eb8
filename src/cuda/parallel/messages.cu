#include "cuda/parallel/messages.h"

#include "cuda/activations/combine.h"
#include "cuda/activations/convert_rows.h"
#include "cuda/common/device.cuh"
#include "cuda/common/runtime.h"

namespace turnout::cuda {
namespace {

constexpr int threads = 256;
constexpr int row_threads = 8;

TURNOUT_DEVICE int64_t worker() { return int64_t{blockIdx.x} * threads + threadIdx.x; }

__global__ void __launch_bounds__(threads) find_places(const __grid_constant__ AddressCall call) {
  const int64_t top_k = call.ids.shape[1];
  if (worker() < call.ids.shape[0] * top_k) call.address(worker() / top_k, worker() % top_k);
}

__global__ void __launch_bounds__(threads) pack_routes(const __grid_constant__ PackCall call) {
  const int64_t row = worker() / row_threads;
  if (row < call.tokens.shape[0])
    call.pack_routes(row, static_cast<int>(threadIdx.x % row_threads), row_threads);
}

}  // namespace

void address_routes(const AddressCall& call, cudaStream_t stream) {
  const int64_t routes = call.ids.shape[0] * call.ids.shape[1];
  launch(find_places, {.ctas = ceil_div<int64_t>(routes, threads), .threads = threads}, call,
         stream);
}

void pack_messages(const PackCall& call, cudaStream_t stream) {
  const int64_t rows = call.tokens.shape[0];
  launch(pack_routes, {.ctas = ceil_div<int64_t>(rows * row_threads, threads), .threads = threads},
         call, stream);
  const Conversion scaled =
      call.out.scales.shape[1] > 1 ? Conversion::block_scale : Conversion::row_scale;
  convert_rows({.conversion = call.out.x.dtype == call.in.x.dtype ? Conversion::copy : scaled,
                .source = matrix_of(call.in.x),
                .target = matrix_of(call.out.x),
                .scales = matrix_of(call.out.scales),
                .rows = static_cast<int32_t>(rows),
                .columns = static_cast<int32_t>(call.in.x.shape[1]),
                .gather = static_cast<const int32_t*>(call.tokens.data)},
               false, stream);
}

void combine_results(const CombineCall& call, cudaStream_t stream) {
  combine({.out = matrix_of(call.out),
           .rows = matrix_of(call.results),
           .addend = matrix_of(call.addend),
           .inverse = static_cast<const int32_t*>(call.rows.data),
           .tokens = static_cast<int32_t>(call.rows.shape[0]),
           .top_k = static_cast<int32_t>(call.rows.shape[1]),
           .channels = static_cast<int32_t>(call.out.shape[1]),
           .starts_early = false},
          stream);
}

}  // namespace turnout::cuda
