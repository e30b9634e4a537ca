#pragma once

#include "cuda/ptx/warp.cuh"
#include "cuda/rows/run.cuh"
#include "formats/tile.hpp"

// The arithmetic of RMSNorm. Squares are added in one order, whatever threads and blocks a row has: along a
// run, then over the runs of a segment, and then over the segments. So every kernel gives the same bits.

namespace garfish::detail::gpu {

/// A segment is the runs that a warp holds at a time.
inline constexpr int segment_inputs = warp_lanes * Run::length;

__device__ __forceinline__ float squares_of_segment(const Run& run) {
  float squares = 0;
#pragma unroll
  for (const float value : run.values) squares = fmaf(value, value, squares);
  return sum_in_warp(squares);
}

/// One over the row's root mean square, from the squares of its segments.
__device__ __forceinline__ float norm_scale(const RowPass& pass, const float* squares, int segments) {
  const float per_column = __fdividef(1, static_cast<float>(static_cast<int>(pass.x.columns)));
  float total = 0;
#pragma unroll 1
  for (int segment = lane_index(); segment < segments; segment += warp_lanes) total += squares[segment];
  return rsqrtf(fmaf(sum_in_warp(total), per_column, pass.norm.epsilon));
}

/// The result is not rounded yet.
__device__ __forceinline__ Run normalized(Run run, float scale, const Run& weights, const RmsNorm& norm) {
#pragma unroll
  for (int index = 0; index < Run::length; ++index)
    run.values[index] = run.values[index] * scale * (weights.values[index] + norm.weight_offset);
  return run;
}

}  // namespace garfish::detail::gpu
