// The lean instance of `row_kernel` for a norm of aligned 16-bit rows, with or without a residual.
//
// Each thread holds one or two runs in registers, so the row is read once and may be overwritten. When there
// are few tokens, a cluster of small blocks shares each one. Such blocks fit on a multiprocessor beside a
// product's, so they start early, and do not keep the next product from loading its weights.

#include <algorithm>
#include <cuda/ptx>

#include "cuda/launch.hpp"
#include "cuda/rows/norm.cuh"
#include "cuda/rows/row_kernel.cuh"
#include "cuda/rows/sources.cuh"

namespace garfish::detail::gpu {
namespace {

namespace ptx = ::cuda::ptx;

constexpr int most_thread_runs = 2;
/// The most warps that work on one token, over all of its blocks.
constexpr int most_token_warps = most_row_threads / warp_lanes;

__device__ __forceinline__ int token_warps() {
  return static_cast<int>(gridDim.y * blockDim.x) / warp_lanes;
}

/// An all-gather in shared memory: every block of a token gets `Count` values from each of the token's warps.
template <int Count>
struct WarpValues {
  std::uint64_t barrier;
  float values[Count * most_token_warps];  ///< As [value][warp].

  /// One thread does this, before the cluster meets.
  __device__ __forceinline__ void expect() {
    ptx::mbarrier_init(&barrier, 1);
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier,
                                   Count * token_warps() * sizeof(float));
  }

  __device__ __forceinline__ void share(const float (&own)[Count]) {
    const auto warp = static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x) / warp_lanes;
    const auto blocks = static_cast<int>(gridDim.y);
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      float* place = values + index * token_warps() + warp;
      if (blocks == 1 && lane_index() == 0) *place = own[index];
      if (blocks > 1 && lane_index() < blocks) send_to_block(lane_index(), place, own[index], &barrier);
    }
    if (blocks == 1) {
      __syncthreads();
    } else {
      while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, &barrier, 0)) {
      }
    }
  }
};

/// Keeps a run packed as 16-bit values. The compiler would otherwise hold it as floats until its next use,
/// and there are no registers for that.
__device__ __forceinline__ void keep_packed(uint4& pairs) {
  for (unsigned* pair : {&pairs.x, &pairs.y, &pairs.z, &pairs.w})
    *pair = static_cast<unsigned>(keep_in_register(static_cast<int>(*pair)));
}

template <class Element, int ThreadRuns, bool Rounds>
class NormSource : public SourceDefaults {
 public:
  static constexpr bool may_round = Rounds;
  /// Rounding one run while holding another takes more than 32 registers.
  static constexpr int blocks_per_multiprocessor = Rounds && ThreadRuns > 1 ? 1 : 2;

  __device__ __forceinline__ NormSource(const RowPass& pass, bool /*in_shared*/) {
    if (gridDim.y > 1) meet_cluster();
    const auto* weights = static_cast<const std::uint16_t*>(pass.norm.weight.data);
    for_each_run(pass, [&](int /*turn*/, int column) { prefetch(weights + column); });
    wait_for_previous_kernel();

    for_each_run(pass, [&](int turn, int column) {
      held_[turn] = load<uint4>(row_of<const std::uint16_t>(pass.x) + column);
    });
    if (pass.finish.residual.data != nullptr) add_residual(pass);
    uint4 factors[ThreadRuns] = {};  // They arrive while the squares are added up.
    for_each_run(pass, [&](int turn, int column) { factors[turn] = load<uint4>(weights + column); });
    const float scale = measure_row(pass);
#pragma unroll
    for (int turn = 0; turn < ThreadRuns; ++turn) {
      held_[turn] =
          normalized(Run::unpack<Element>(held_[turn]), scale, Run::unpack<Element>(factors[turn]), pass.norm)
              .template pack<Element>();
    }
  }

  [[nodiscard]] static constexpr bool is_for_f16() { return is_half<Element>; }

  /// The kernel asks for a thread's runs in their order.
  [[nodiscard]] __device__ __forceinline__ Run run_at(int /*position*/) {
    const Run run = Run::unpack<Element>(held_[0]);
    held_[0] = held_[ThreadRuns - 1];
    return run;
  }

  [[nodiscard]] __device__ __forceinline__ float largest() const {
    std::uint32_t pair = 0;
    for (const uint4& run : held_) pair = larger_magnitudes(pair, run);
    const float2 both = floats_from_pair<Element>(pair);
    WarpValues<1>& magnitudes = shared_values().magnitudes;
    magnitudes.share({largest_in_warp(std::fmax(both.x, both.y))});
    return largest_in_warp(lane_index() < token_warps() ? magnitudes.values[lane_index()] : 0);
  }

 private:
  struct SharedValues {
    WarpValues<ThreadRuns> squares;
    WarpValues<1> magnitudes;
  };

  static __device__ __forceinline__ SharedValues& shared_values() {
    __shared__ SharedValues values;
    return values;
  }

  /// No block may send to another whose barriers are not set up.
  static __device__ __forceinline__ void meet_cluster() {
    if (threadIdx.x == 0) {
      shared_values().squares.expect();
      if (Rounds) shared_values().magnitudes.expect();
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __syncthreads();
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();
  }

  /// Leaves out runs past the end of the row, which stay zero.
  template <class Function>
  static __device__ __forceinline__ void for_each_run(const RowPass& pass, const Function& function) {
#pragma unroll
    for (int turn = 0; turn < ThreadRuns; ++turn) {
      const int column = static_cast<int>(turn * gridDim.y + blockIdx.y) * position_step() + first_position();
      if (column < static_cast<int>(pass.x.columns)) function(turn, column);
    }
  }

  __device__ __forceinline__ void add_residual(const RowPass& pass) {
    uint4 terms[ThreadRuns] = {};
    for_each_run(pass, [&](int turn, int column) {
      terms[turn] = load<uint4>(row_of<const std::uint16_t>(pass.finish.residual) + column);
    });
    for_each_run(pass, [&](int turn, int column) {
      uint4& sums = held_[turn];
      sums = {pair_add<Element>(sums.x, terms[turn].x), pair_add<Element>(sums.y, terms[turn].y),
              pair_add<Element>(sums.z, terms[turn].z), pair_add<Element>(sums.w, terms[turn].w)};
      store(row_of<std::uint16_t>(pass.sum) + column, 0, sums);
    });
  }

  [[nodiscard]] __device__ __forceinline__ float measure_row(const RowPass& pass) {
    float own[ThreadRuns];
#pragma unroll
    for (int turn = 0; turn < ThreadRuns; ++turn) {
      own[turn] = squares_of_segment(Run::unpack<Element>(held_[turn]));
      if (ThreadRuns > 1) keep_packed(held_[turn]);
    }
    WarpValues<ThreadRuns>& squares = shared_values().squares;
    squares.share(own);
    return norm_scale(pass, squares.values, ThreadRuns * token_warps());
  }

  uint4 held_[ThreadRuns] = {};
};

template <int ThreadRuns, bool Rounds>
const void* kernel_of(DType dtype) {
  return dtype == DType::f16
             ? reinterpret_cast<const void*>(&row_kernel<NormSource<Half, ThreadRuns, Rounds>>)
             : reinterpret_cast<const void*>(&row_kernel<NormSource<BFloat16, ThreadRuns, Rounds>>);
}

const void* kernel_of(DType dtype, int thread_runs, bool rounds) {
  if (thread_runs == 1) return rounds ? kernel_of<1, true>(dtype) : kernel_of<1, false>(dtype);
  return rounds ? kernel_of<most_thread_runs, true>(dtype) : kernel_of<most_thread_runs, false>(dtype);
}

/// How a token is divided.
struct Division {
  int thread_runs;
  int warps;
  int blocks;

  Division(const RowPass& pass, int runs)
      : thread_runs(runs),
        warps(static_cast<int>(ceil_div(pass.to.columns, runs * segment_inputs))),
        blocks(ceil_div(warps * warp_lanes, least_row_threads)) {}
};

/// The finest division that leaves each block a multiprocessor to itself. If there is none, each token gets
/// one block.
Division divide(const RowPass& pass, int multiprocessors) {
  for (int runs = 1; runs <= most_thread_runs; ++runs) {
    const Division division(pass, runs);
    if (division.warps <= most_token_warps && pass.x.rows * division.blocks <= multiprocessors)
      return division;
  }
  Division whole(pass, Division(pass, 1).warps <= most_token_warps ? 1 : most_thread_runs);
  whole.blocks = 1;
  return whole;
}

/// Dynamic shared memory that only limits occupancy. Blocks start wherever a block of the previous product
/// has ended, so without it they would crowd onto the first few free multiprocessors.
int spreading_bytes(const RowPass& pass, const RowLaunch& launch) {
  constexpr int other_bytes = 3 << 10;  // A block's own variables, and what CUDA keeps for it.
  const auto share = static_cast<int>(ceil_div(pass.x.rows, launch.multiprocessors));
  return std::max(launch.shared_bytes / std::max(share, 2) - other_bytes, 0);
}

}  // namespace

void load_norm(const GpuProperties& gpu, DType dtype) {
  for (const int thread_runs : {1, most_thread_runs}) {
    for (const bool rounds : {false, true})
      load_kernel(kernel_of(dtype, thread_runs, rounds), gpu.shared_bytes_per_multiprocessor / 2);
  }
}

bool suits_norm(const RowPass& pass) {
  const bool has_residual = pass.finish.residual.data != nullptr;
  return pass.has_norm() && pass.order == nullptr && pass.pre_scale == nullptr &&
         pass.to.columns <= most_row_threads * most_thread_runs * run_length &&
         pass.norm.weight.dtype == pass.x.dtype && has_whole_runs(pass.x) &&
         has_whole_runs(pass.norm.weight) && has_whole_runs(pass.to) &&
         (!has_residual || (has_whole_runs(pass.finish.residual) && has_whole_runs(pass.sum)));
}

void launch_norm(RowPass pass, const RowLaunch& launch) {
  const auto [thread_runs, warps, blocks] = divide(pass, launch.multiprocessors);
  const int threads = ceil_div(warps, blocks) * warp_lanes;
  bool in_shared = false;
  launch_kernel(kernel_of(pass.x.dtype, thread_runs, pass.rounding != InputRounding::none),
                {.grid = dim3(static_cast<unsigned>(pass.x.rows), static_cast<unsigned>(blocks)),
                 .threads = threads,
                 .shared_bytes = threads > least_row_threads ? spreading_bytes(pass, launch) : 0,
                 .cluster = dim3(1, static_cast<unsigned>(blocks)),
                 .dependent = launch.dependent,
                 .stream = launch.stream},
                pass, in_shared);
}

}  // namespace garfish::detail::gpu
