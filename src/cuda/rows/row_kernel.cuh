#pragma once

#include <cmath>
#include <cstdint>

#include "core/sizes.hpp"
#include "cuda/rows/matrix_runs.cuh"
#include "cuda/rows/rounding.cuh"
#include "cuda/rows/run.cuh"

// The kernel of a row pass. Its source gives runs of a row, after every step up to the rounding. The kernel
// rounds them, and stores them with their scales. Blocks that share a token each find its scale for
// themselves.

namespace garfish::detail::gpu {

/// Divides a run by a scale. A static scale can be so small that a quotient overflows, and correcting an
/// infinite estimate would give NaN.
__device__ __forceinline__ void divide(Run& run, float scale) {
  const Divisor divisor(scale);
#pragma unroll
  for (float& value : run.values) {
    const float estimate = divisor.estimate(value);
    const float quotient = divisor.quotient(value);
    value = std::isinf(estimate) ? estimate : quotient;
  }
}

/// Rounds to e2m1. From 2^22 * p on, where p is a power of two, floats have the spacing that e2m1 has from p
/// on. So adding that number and subtracting it again does the rounding.
__device__ __forceinline__ float fp4_level(float value) {
  const float magnitude = std::fabs(value) > E2m1::largest ? E2m1::largest : std::fabs(value);
  const float spacer = std::fmax(float_from_bits(bits_of(magnitude) & 0x7F800000), 1.0F) * 0x1p22F;
  return std::copysign(magnitude + spacer - spacer, value);
}

/// Divides a run by its group's scale, if it is not rounded already, and returns `InputGrid::scale`.
template <class Source>
__device__ __forceinline__ float divide_by_scale(Run& run, const RowPass& pass, int position,
                                                 float largest_in_row, float input_scale) {
  const InputRounding rounding = pass.rounding;
  if constexpr (Source::is_rounded) {
    if (position >= pass.x.columns) return 0;
    if (rounding == InputRounding::nvfp4) return pass.given_scales(blockIdx.x, position / nvfp4_group_inputs);
    return pass.given_scales(blockIdx.x, has_fp8_groups(rounding) ? position / fp8_group_inputs : 0);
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

template <class Source>
__device__ __forceinline__ void store_run(const Run& run, const RowPass& pass, const Source& source,
                                          int position) {
  const bool exists = position < positions_of(pass);
  const std::int64_t index = (blockIdx.x * pass.to.row_stride + position) / Run::length;
  if (!Source::may_round || pass.encoding == Encoding::floats) {
    if constexpr (Source::writes_anywhere) {
      write_run(pass.to, position, run);
    } else {
      const uint4 pairs = source.is_for_f16() ? run.pack<Half>() : run.pack<BFloat16>();
      if (exists) store(pass.to.data, index, pairs);
    }
    return;
  }
  const float* values = run.values;
  const auto word = [values](int first) {
    return fp8_pair(values[first], values[first + 1]) | fp8_pair(values[first + 2], values[first + 3]) << 16;
  };
  uint2 words{word(0), word(4)};
  if (pass.encoding == Encoding::interleaved_fp8) {
    const bool is_odd = lane_index() % 2 == 1;
    const std::uint32_t theirs = __shfl_xor_sync(all_lanes, is_odd ? words.x : words.y, 1);
    const std::uint32_t low = is_odd ? theirs : words.x;
    const std::uint32_t high = is_odd ? words.y : theirs;
    words = {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
  }
  if (exists) store(pass.to.data, index, words);
}

__device__ __forceinline__ void store_scales(const RowPass& pass, int position, float token_scale,
                                             float group_scale) {
  if (pass.token_scales != nullptr && position == 0) pass.token_scales[blockIdx.x] = token_scale;
  if (pass.group_scales != nullptr && position % fp8_group_inputs == 0 && position < positions_of(pass))
    pass.group_scales[std::int64_t{position / fp8_group_inputs} * round_up(gridDim.x, group_token_multiple) +
                      blockIdx.x] = group_scale;
}

constexpr bool needs_whole_row(const RowPass& pass) {
  return pass.rounding == InputRounding::fp8_per_token ||
         (has_fp8_groups(pass.rounding) && pass.encoding == Encoding::floats);
}

/// Computes and stores this block's row, or its slice of the row.
template <class Source>
__device__ __forceinline__ void round_and_store(const RowPass& pass, Source& source, float input_scale) {
  float largest = 0;
  float token_scale = 1;
  if (Source::may_round && needs_whole_row(pass)) {
    largest = source.largest();
    token_scale =
        Source::is_rounded ? std::fmax(largest, 0x1p-126F) : InputGrid::of(pass.rounding, largest, 1).scale;
  }

  // A warp's lanes all run the same iterations, since they exchange values.
#pragma unroll 1
  for (int position = static_cast<int>(blockIdx.y) * position_step() + first_position();
       position - lane_index() * Run::length < positions_of(pass);
       position += static_cast<int>(gridDim.y) * position_step()) {
    Run run = source.run_at(position);
    if (Source::may_round && pass.rounding != InputRounding::none) {
      const float scale = divide_by_scale<Source>(run, pass, position, largest, input_scale);
      if (pass.rounding == InputRounding::fp8_per_token) token_scale = scale;
      if (pass.encoding == Encoding::floats) {
        round_and_scale(run, pass.rounding,
                        pass.rounding == InputRounding::fp8_per_token ? 1 : scale / token_scale);
      }
      store_scales(pass, position, token_scale, scale);
    }
    store_run(run, pass, source, position);
  }
}

/// `in_shared` tells a source that it has dynamic shared memory for its row.
template <class Source>
__global__ void __launch_bounds__(Source::most_threads, Source::blocks_per_multiprocessor)
    row_kernel(const __grid_constant__ RowPass pass, bool in_shared) {
  release_next_kernel();
  if (!pass.settled) wait_for_previous_kernel();
  const float input_scale =
      Source::may_round && uses_input_scale(pass.rounding) ? pass.constants->input_scale : 1;
  Source source(pass, in_shared);
  round_and_store(pass, source, input_scale);
}

}  // namespace garfish::detail::gpu
