// Rounds activations to FP8 with a scale for each token, and does nothing else. A block holds a token in its
// registers, so it reads x once.

#include <algorithm>

#include "core/sizes.hpp"
#include "cuda/launch.hpp"
#include "cuda/rows/rounding.cuh"
#include "cuda/rows/run.cuh"

namespace garfish::detail::gpu {
namespace {

/// The 16 activations that `Encoding::interleaved_fp8` permutes among themselves.
struct RunPair {
  static constexpr int length = 2 * run_length;
  uint4 first;
  uint4 second;
};

/// As many pairs of runs as fit in a thread's 32 registers.
constexpr int thread_run_pairs = 2;

template <class Element>
__device__ __forceinline__ float2 quotients(std::uint32_t pair, const Divisor& divisor) {
  const float2 values = floats_from_pair<Element>(pair);
  return {divisor.quotient(values.x), divisor.quotient(values.y)};
}

template <class Element>
__device__ __forceinline__ uint4 levels_as_floats(const uint4& run, const Divisor& divisor) {
  const auto pair_of = [&](std::uint32_t pair) {
    const float2 values = quotients<Element>(pair, divisor);
    const float2 levels = fp8_levels(values.x, values.y);
    return pair_from_floats<Element>(levels.x, levels.y);
  };
  return {pair_of(run.x), pair_of(run.y), pair_of(run.z), pair_of(run.w)};
}

template <class Element>
__device__ __forceinline__ uint4 fp8_codes(const RunPair& runs, const Divisor& divisor, bool interleaves) {
  const auto word = [&](std::uint32_t low, std::uint32_t high) {
    const float2 first = quotients<Element>(low, divisor);
    const float2 second = quotients<Element>(high, divisor);
    return interleaves ? __byte_perm(fp8_pair(first.x, second.x), fp8_pair(first.y, second.y), 0x5410)
                       : __byte_perm(fp8_pair(first.x, first.y), fp8_pair(second.x, second.y), 0x5410);
  };
  const auto& [first, second] = runs;
  if (interleaves)
    return {word(first.x, second.x), word(first.y, second.y), word(first.z, second.z),
            word(first.w, second.w)};
  return {word(first.x, first.y), word(first.z, first.w), word(second.x, second.y), word(second.z, second.w)};
}

template <class Element>
__global__ void __launch_bounds__(most_row_threads, 2)
    token_rounding_kernel(const __grid_constant__ RowPass pass) {
  release_next_kernel();
  const auto* row = row_of<const std::uint16_t>(pass.x);
  const unsigned row_run_pairs = static_cast<unsigned>(positions_of(pass)) / RunPair::length;
  const auto index_of = [](int turn) { return threadIdx.x + turn * blockDim.x; };
  wait_for_previous_kernel();

  RunPair run_pairs[thread_run_pairs];
  std::uint32_t magnitudes = 0;
#pragma unroll
  for (int turn = 0; turn < thread_run_pairs; ++turn) {
    // Threads past the end read the last pair of runs again, so that no load has a condition.
    run_pairs[turn] = load<RunPair>(row, std::min(index_of(turn), row_run_pairs - 1));
    magnitudes =
        larger_magnitudes(larger_magnitudes(magnitudes, run_pairs[turn].first), run_pairs[turn].second);
  }
  const float2 both = floats_from_pair<Element>(magnitudes);
  const float scale =
      InputGrid::of(InputRounding::fp8_per_token, largest_in_block(std::fmax(both.x, both.y)), 1).scale;
  if (threadIdx.x == 0) pass.token_scales[blockIdx.x] = scale;

  const Divisor divisor(scale);
#pragma unroll
  for (int turn = 0; turn < thread_run_pairs; ++turn) {
    if (index_of(turn) >= row_run_pairs) return;
    const std::int64_t index = std::int64_t{blockIdx.x} * row_run_pairs + index_of(turn);
    const RunPair& runs = run_pairs[turn];
    if (pass.encoding == Encoding::floats) {
      store(pass.to.data, 2 * index, levels_as_floats<Element>(runs.first, divisor));
      store(pass.to.data, 2 * index + 1, levels_as_floats<Element>(runs.second, divisor));
    } else {
      store(pass.to.data, index,
            fp8_codes<Element>(runs, divisor, pass.encoding == Encoding::interleaved_fp8));
    }
  }
}

const void* kernel_of(DType dtype) {
  return dtype == DType::f16 ? reinterpret_cast<const void*>(&token_rounding_kernel<Half>)
                             : reinterpret_cast<const void*>(&token_rounding_kernel<BFloat16>);
}

int count_threads(const RowPass& pass) {
  return round_up(ceil_div(static_cast<int>(pass.to.columns), thread_run_pairs * RunPair::length),
                  warp_lanes);
}

}  // namespace

void load_token_rounding(DType dtype) {
  load_kernel(kernel_of(dtype), nominal_shared_bytes);
}

bool suits_token_rounding(const RowPass& pass, int multiprocessors) {
  const int most_threads = has_few_tokens(pass.x, multiprocessors) ? least_row_threads : most_row_threads;
  return only_changes_form(pass) && !is_rounded(pass.x.dtype) &&
         pass.rounding == InputRounding::fp8_per_token && pass.order == nullptr &&
         pass.pre_scale == nullptr && has_whole_runs(pass.x) && pass.x.columns == pass.to.columns &&
         count_threads(pass) <= most_threads;
}

void launch_token_rounding(RowPass pass, const RowLaunch& launch) {
  launch_kernel(kernel_of(pass.x.dtype),
                {.grid = dim3(static_cast<unsigned>(pass.x.rows)),
                 .threads = count_threads(pass),
                 .dependent = launch.dependent,
                 .stream = launch.stream},
                pass);
}

}  // namespace garfish::detail::gpu
