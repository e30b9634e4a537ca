#include <algorithm>
#include <array>

#include "core/sizes.hpp"
#include "cuda/input/rounding.cuh"
#include "cuda/input/sources.cuh"
#include "cuda/input/staging.hpp"
#include "cuda/launch.hpp"

// The kernel for any staging. A block has a token, or a slice of one, and a thread has runs of it. Blocks
// that share a token each find its scale for themselves.

namespace garfish::detail::gpu {
namespace {

/// Over each `Lanes` neighbouring lanes.
template <int Lanes>
__device__ __forceinline__ float largest_in_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2)
    value = std::fmax(value, __shfl_xor_sync(all_lanes, value, distance));
  return value;
}

/// A static scale can be small enough for a quotient to overflow.
__device__ __forceinline__ void divide(Run& run, float scale) {
  const Divisor divisor(scale);
#pragma unroll
  for (float& value : run.values) {
    const float estimate = divisor.estimate(value);
    const float quotient = divisor.quotient(value);
    value = std::isinf(estimate) ? estimate : quotient;
  }
}

/// Floats from 2^22 times a power of two on are spaced as e2m1 is from that power on, so an addition rounds.
__device__ __forceinline__ float fp4_level(float value) {
  const float magnitude = std::fabs(value) > E2m1::largest ? E2m1::largest : std::fabs(value);
  const float spacer = std::fmax(float_from_bits(bits_of(magnitude) & 0x7F800000), 1.0F) * 0x1p22F;
  return std::copysign(magnitude + spacer - spacer, value);
}

/// Divides a run by its group's scale, if it is not rounded already, and returns `InputGrid::scale`.
template <class Source>
__device__ __forceinline__ float normalize(Run& run, const Staging& staging, int position,
                                           float largest_in_row, float input_scale) {
  const InputRounding rounding = staging.rounding;
  if constexpr (Source::is_rounded) {
    if (position >= staging.x.columns) return 0;
    if (rounding == InputRounding::nvfp4)
      return staging.given_scales(blockIdx.x, position / nvfp4_group_inputs);
    return staging.given_scales(blockIdx.x, has_fp8_groups(rounding) ? position / fp8_group_inputs : 0);
  } else {
    float largest = largest_in_row;
    if (has_fp8_groups(rounding)) largest = largest_in_lanes<fp8_group_inputs / Run::length>(run.largest());
    if (rounding == InputRounding::nvfp4)
      largest = largest_in_lanes<nvfp4_group_inputs / Run::length>(run.largest());
    const InputGrid grid = InputGrid::of(rounding, largest, input_scale);
    divide(run, grid.divisor);
    return grid.scale;
  }
}

__device__ __forceinline__ void round_and_scale(Run& run, InputRounding rounding, float factor) {
#pragma unroll
  for (int index = 0; index < Run::length; index += 2) {
    float* pair = run.values + index;
    const float2 levels = rounding == InputRounding::nvfp4 ? float2{fp4_level(pair[0]), fp4_level(pair[1])}
                                                           : fp8_levels(pair[0], pair[1]);
    pair[0] = levels.x * factor;
    pair[1] = levels.y * factor;
  }
}

__device__ __forceinline__ void store_run(const Run& run, const Staging& staging, int position, bool as_f16) {
  const std::int64_t index = (std::int64_t{blockIdx.x} * staging.positions + position) / Run::length;
  const float* values = run.values;
  if (staging.type == StagedType::wide) {
    const auto pair = [&](int first) {
      return as_f16 ? pair_from_floats<Half>(values[first], values[first + 1])
                    : pair_from_floats<BFloat16>(values[first], values[first + 1]);
    };
    if (position < staging.positions) store(staging.staged, index, uint4{pair(0), pair(2), pair(4), pair(6)});
    return;
  }
  const auto word = [values](int first) {
    return fp8_pair(values[first], values[first + 1]) | fp8_pair(values[first + 2], values[first + 3]) << 16;
  };
  uint2 words{word(0), word(4)};
  if (staging.type == StagedType::interleaved_fp8) {
    const bool is_odd = lane_index() % 2 == 1;
    const std::uint32_t theirs = __shfl_xor_sync(all_lanes, is_odd ? words.x : words.y, 1);
    const std::uint32_t low = is_odd ? theirs : words.x;
    const std::uint32_t high = is_odd ? words.y : theirs;
    words = {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
  }
  if (position < staging.positions) store(staging.staged, index, words);
}

__device__ __forceinline__ void store_scales(const Staging& staging, int position, float token_scale,
                                             float group_scale) {
  if (staging.token_scales != nullptr && position == 0) staging.token_scales[blockIdx.x] = token_scale;
  if (staging.group_scales != nullptr && position % fp8_group_inputs == 0 && position < staging.positions)
    staging.group_scales[position / fp8_group_inputs * staging.group_stride + blockIdx.x] = group_scale;
}

constexpr bool needs_whole_row(const Staging& staging) {
  return staging.rounding == InputRounding::fp8_per_token ||
         (has_fp8_groups(staging.rounding) && staging.type == StagedType::wide);
}

/// Not every GPU beside Hopper has room for two of the largest blocks on a multiprocessor.
template <class Source>
__global__ void __launch_bounds__(most_staging_threads, on_hopper ? 2 : 1)
    staging_kernel(const __grid_constant__ Staging staging, bool in_shared) {
  release_next_kernel();
  if (!staging.settled) wait_for_previous_kernel();
  const float input_scale = uses_input_scale(staging.rounding) ? staging.constants->input_scale : 1;
  const Source source(staging, in_shared);
  float largest = 0;
  float token_scale = 1;
  if (needs_whole_row(staging)) {
    largest = largest_in_block(source.largest());
    token_scale = Source::is_rounded ? std::fmax(largest, 0x1p-126F)
                                     : InputGrid::of(staging.rounding, largest, 1).scale;
  }

  // Whole warps take each turn, since lanes exchange values.
#pragma unroll 1
  for (int position = static_cast<int>(blockIdx.y) * position_step() + first_position();
       position - lane_index() * Run::length < staging.positions;
       position += static_cast<int>(gridDim.y) * position_step()) {
    Run run = source.run_at(position);
    if (staging.rounding != InputRounding::none) {
      const float scale = normalize<Source>(run, staging, position, largest, input_scale);
      if (staging.rounding == InputRounding::fp8_per_token) token_scale = scale;
      if (staging.type == StagedType::wide) {
        round_and_scale(run, staging.rounding,
                        staging.rounding == InputRounding::fp8_per_token ? 1 : scale / token_scale);
      }
      store_scales(staging, position, token_scale, scale);
    }
    store_run(run, staging, position, source.is_for_f16());
  }
}

struct Kernels {
  const void* rows;
  const void* gather;
  const void* rounded;

  template <class Element>
  static Kernels of() {
    return {reinterpret_cast<const void*>(&staging_kernel<RowSource<Element>>),
            reinterpret_cast<const void*>(&staging_kernel<GatherSource<Element>>),
            reinterpret_cast<const void*>(&staging_kernel<RoundedSource>)};
  }
};

Kernels kernels_of(DType dtype) {
  return dtype == DType::f16 ? Kernels::of<Half>() : Kernels::of<BFloat16>();
}

}  // namespace

void load_staging(DType activation_dtype) {
  const Kernels kernels = kernels_of(activation_dtype);
  for (const void* kernel : {kernels.rows, kernels.gather, kernels.rounded})
    load_kernel(kernel, most_shared_row_bytes);
}

void launch_staging(Staging staging, int multiprocessors, bool dependent, Stream stream) {
  const ConstMatrix& x = staging.x;
  const Kernels kernels = kernels_of(staging.activation_dtype);
  const void* kernel = has_whole_runs(x) && staging.order == nullptr ? kernels.rows : kernels.gather;
  if (is_rounded(x.dtype)) kernel = kernels.rounded;
  // Few tokens are spread over all multiprocessors, in blocks that fit beside those of products.
  const bool are_few = has_few_tokens(x, multiprocessors);
  const int runs = staging.positions / Run::length;
  // A thread's runs follow each other, so it has just one as long as all blocks can start at once.
  const int thread_runs = x.rows * runs <= std::int64_t{multiprocessors} * 2 * most_staging_threads ? 1 : 2;
  const int threads = are_few ? least_staging_threads
                              : std::clamp(round_up(runs / thread_runs, warp_lanes), least_staging_threads,
                                           most_staging_threads);
  // Gathering is slow enough to be worth more blocks than fit at once, unless each must read the whole row.
  const int most_blocks = multiprocessors * (kernel == kernels.gather && !needs_whole_row(staging) ? 4 : 1);
  const auto slices =
      static_cast<int>(are_few ? std::min<std::int64_t>(ceil_div(runs, threads), most_blocks / x.rows) : 1);
  bool in_shared =
      kernel == kernels.gather && has_whole_runs(x) && !are_few && x.columns * 2 <= most_shared_row_bytes;
  launch_kernel(kernel,
                {.grid = dim3(static_cast<unsigned>(x.rows), static_cast<unsigned>(slices)),
                 .threads = threads,
                 .shared_bytes = in_shared ? static_cast<int>(x.columns) * 2 : 0,
                 .dependent = dependent,
                 .stream = stream},
                staging, in_shared);
}

}  // namespace garfish::detail::gpu
