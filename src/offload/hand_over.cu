// The two kernels of mailbox.h.
#include <algorithm>

#include "cuda/activations/piece.cuh"
#include "cuda/common/matrix.h"
#include "cuda/common/runtime.h"
#include "offload/gpu.h"
#include "turnout/tile/ptx/system.h"

namespace turnout::offload {
namespace {

using cuda::Matrix;
using cuda::piece_columns;
namespace ptx = tile::ptx;

constexpr int threads = 256;
/// Enough to fill the link. Each CTA of `receive_rows` polls over it, and holds an SM meanwhile.
constexpr int most_ctas = 16;

/// Calls `visit(index)` once in the grid for each index below `count`.
template <class Visit>
TURNOUT_DEVICE void for_each(int count, const Visit& visit) {
  const auto step = static_cast<int>(gridDim.x * threads);
  for (auto i = static_cast<int>(blockIdx.x * threads + threadIdx.x); i < count; i += step)
    visit(i);
}

struct Routes {
  Routes() = default;
  Routes(const TensorView& given, const TensorView& map)
      : ids(cuda::matrix_of(given)), expert_map(cuda::matrix_of(map)), experts(map.shape[0]) {}

  TURNOUT_DEVICE int32_t id_for_cpu(int token, int slot) const {
    const int64_t id = ids.integer(token, slot);
    if (id < 0 || id >= experts) return -1;
    const auto expert = static_cast<int32_t>(id);
    return expert_map.integer(id, 0) < 0 ? expert : on_gpu(expert);
  }

  Matrix ids;
  Matrix expert_map;
  int64_t experts = 0;
};

struct SendParams {
  Link link;
  Matrix x;
  Routes routes;
  Matrix weights;
  bool by_pieces;
};

__global__ void __launch_bounds__(threads) send_rows(const __grid_constant__ SendParams params) {
  Mailbox* mailbox = params.link.mailbox;
  const Job& job = params.link.job;
  const Contents contents(job);
  cuda::follow_previous_kernel();
  for_each(job.tokens * job.top_k, [&](int route) {
    const int token = route / job.top_k, slot = route % job.top_k;
    Contents::at<int32_t>(mailbox, contents.ids)[route] = params.routes.id_for_cpu(token, slot);
    Contents::at<float>(mailbox, contents.weights)[route] = params.weights.real(token, slot);
  });
  if (params.by_pieces) {
    const int pieces = job.hidden / piece_columns;
    for_each(job.tokens * pieces, [&](int i) {
      Contents::at<tile::Quad>(mailbox, contents.x)[i] =
          *static_cast<const tile::Quad*>(params.x.address(i / pieces, i % pieces * piece_columns));
    });
  } else {
    for_each(job.tokens * job.hidden, [&](int i) {
      Contents::at<uint16_t>(mailbox, contents.x)[i] =
          params.x.at<uint16_t>(i / job.hidden, i % job.hidden);
    });
  }
  ptx::block_sync();  // All arrive, so that thread 0 releases the whole CTA's writes.
  if (threadIdx.x != 0) return;
  Counters& counters = *params.link.counters;
  if (gridDim.x > 1) {  // The last CTA to finish speaks for all. The count wraps to zero.
    ptx::fence_system();
    if (atomicInc(&counters.finished_ctas, gridDim.x - 1) != gridDim.x - 1) return;
    ptx::fence_system();
  }
  mailbox->job = job;
  ptx::store_release_system(&mailbox->request, ++counters.requests);
}

struct ReceiveParams {
  Link link;
  Matrix out;
  Matrix addend;
  Routes next;
  int32_t next_layer;
  int32_t next_routes;
  uint64_t timeout_ns;
  bool by_pieces;
};

/// One warp, whose lanes take every token's best route, then their second best, and so on.
TURNOUT_DEVICE void leave_guess(const ReceiveParams& params) {
  Mailbox* mailbox = params.link.mailbox;
  const int lane = static_cast<int>(threadIdx.x), tokens = params.link.job.tokens;
  const int32_t id =
      lane < params.next_routes ? params.next.id_for_cpu(lane % tokens, lane / tokens) : -1;
  const uint32_t on_cpu = ptx::ballot(id >= 0);
  const int place = __popc(on_cpu & ((1U << lane) - 1));
  if (id >= 0 && place < Guess::capacity) mailbox->guess.experts[place] = id;
  ptx::warp_sync();  // So that lane 0 releases the others' writes.
  if (lane != 0) return;
  mailbox->guess.layer = params.next_layer;
  mailbox->guess.count = min(__popc(on_cpu), int{Guess::capacity});
  ptx::store_release_system(&mailbox->guessed_after, params.link.counters->requests);
}

/// One thread. Returns whether y has come.
TURNOUT_DEVICE bool wait_for_response(const ReceiveParams& params) {
  // A read crosses the link, so the usual short wait spends none on `failure`.
  constexpr uint64_t short_wait_ns = 1'000'000;
  Mailbox* mailbox = params.link.mailbox;
  const uint64_t request = params.link.counters->requests;
  const uint64_t start = ptx::nanoseconds();
  while (true) {
    const auto waited = static_cast<int64_t>(ptx::nanoseconds() - start);
    const uint64_t response = ptx::load_acquire_system(&mailbox->response);
    if ((response & ~failed_bit) == request) return response == request;
    if (waited > int64_t{short_wait_ns} && ptx::load_acquire_system(&mailbox->failure) != 0)
      return false;
    if (waited > static_cast<int64_t>(params.timeout_ns)) {
      ptx::store_release_system(&mailbox->failure, static_cast<uint64_t>(Failure::timed_out));
      return false;
    }
    ptx::poll_system_again();
  }
}

template <class T>
TURNOUT_DEVICE void add_pieces(const ReceiveParams& params, const tile::Quad* y) {
  const int pieces = params.link.job.hidden / piece_columns;
  for_each(params.link.job.tokens * pieces, [&](int i) {
    const int token = i / pieces, column = i % pieces * piece_columns;
    cuda::Piece sum = cuda::float_piece(y[2 * i], y[2 * i + 1]);
    if (params.addend.present()) {
      const cuda::Piece other = cuda::widen_piece<T>(
          *static_cast<const tile::Quad*>(params.addend.address(token, column)));
#pragma unroll
      for (int j = 0; j < piece_columns; ++j) sum.value[j] += other.value[j];
    }
    reinterpret_cast<tile::Quad&>(params.out.at<uint16_t>(token, column)) =
        cuda::narrow_piece<T>(sum);
  });
}

__global__ void __launch_bounds__(threads)
    receive_rows(const __grid_constant__ ReceiveParams params) {
  const Job& job = params.link.job;
  auto& has_come = *reinterpret_cast<int*>(ptx::shared_memory());
  // Dependents are not let in early: they would hold SMs all through the wait.
  ptx::wait_for_previous_kernel();
  if (params.next_routes > 0 && blockIdx.x == 0 && threadIdx.x < 32) leave_guess(params);
  if (threadIdx.x == 0) has_come = wait_for_response(params);
  ptx::block_sync();  // The others wait for thread 0, and thereby acquire y.
  const float* y = Contents::at<float>(params.link.mailbox, Contents(job).y);
  if (has_come && params.by_pieces) {
    const auto* quads = reinterpret_cast<const tile::Quad*>(y);
    if (job.dtype == DType::bfloat16) return add_pieces<tile::bf16>(params, quads);
    return add_pieces<tile::f16>(params, quads);
  }
  for_each(job.tokens * job.hidden, [&](int i) {
    const int token = i / job.hidden, column = i % job.hidden;
    float sum = has_come ? y[i] : bits_to_float(float_nan_bits);
    if (params.addend.present()) sum += params.addend.real(token, column);
    store_float(params.out.data, job.dtype, params.out.index(token, column), sum);
  });
}

bool has_pieces(const Job& job, const Matrix& matrix) {
  return job.hidden % piece_columns == 0 && (!matrix.present() || cuda::has_aligned_rows(matrix));
}

cuda::LaunchShape shape_for(const Job& job) {
  const int ctas = std::min(job.tokens, most_ctas);
  return {.ctas = ctas, .threads = threads, .shared_bytes = sizeof(int), .pdl = true};
}

}  // namespace

void send(const Link& link, const TensorView& x, const TensorView& ids, const TensorView& weights,
          const TensorView& expert_map, void* stream) {
  using cuda::matrix_of;
  const cuda::DeviceScope scope(x.device);
  const SendParams params = {link,
                             matrix_of(x),
                             {ids, expert_map},
                             matrix_of(weights),
                             has_pieces(link.job, matrix_of(x))};
  cuda::launch(send_rows, shape_for(link.job), params, static_cast<cudaStream_t>(stream));
}

void receive(const Link& link, const TensorView& out, const TensorView& addend,
             const NextRoutes& next, uint64_t timeout_ns, void* stream) {
  const cuda::DeviceScope scope(out.device);
  ReceiveParams params = {
      .link = link,
      .out = cuda::matrix_of(out),
      .addend = cuda::matrix_of(addend),
      .next = {next.ids, next.expert_map},
      .next_layer = next.layer,
      .next_routes = static_cast<int32_t>(next.ids.shape[0] * next.ids.shape[1]),
      .timeout_ns = timeout_ns,
      .by_pieces = false};
  params.by_pieces = has_pieces(link.job, params.out) && has_pieces(link.job, params.addend);
  cuda::launch(receive_rows, shape_for(link.job), params, static_cast<cudaStream_t>(stream));
}

}  // namespace turnout::offload
