#pragma once

#include <cstdint>

#include "cuda/kernels/params.hpp"
#include "cuda/kernels/tile_reader.cuh"

namespace garfish::detail::gpu {

/// Writes channel tiles as dense rows for cuBLASLt, a tile a warp. The values still lack their channel's
/// factor.
template <class Format, class Element>
__global__ void __launch_bounds__(expand_warps* warp_lanes)
    expand_kernel(const __grid_constant__ ExpandParams params) {
  const int input_tile = static_cast<int>(blockIdx.x) * expand_warps + warp_index();
  if (input_tile >= params.input_tiles) return;
  const PackedWeights& weights = params.weights;
  const std::byte* tile = weights.tiles + input_tile * weights.input_tile_stride +
                          (params.first_channel_tile + std::int64_t{blockIdx.y}) * weights.tile_bytes;
  const std::int64_t stride = std::int64_t{params.input_tiles} * tile_inputs;
  std::uint16_t* dense = params.dense + blockIdx.y * tile_channels * stride + input_tile * tile_inputs;

  const LaneOffsets lane;
  TileReader<Format, Element, fine_records> reader;
#pragma unroll
  for (int step = 0; step < tile_steps; ++step) {
    reader.fetch(weights, lane, tile, step);
    const WeightFragment fragment = reader.rounded_weights(step);
#pragma unroll
    for (int reg = 0; reg < step_registers; ++reg) {
      const TilePosition position = position_of({.lane = lane_index(), .step = step, .reg = reg, .half = 0});
      *reinterpret_cast<std::uint32_t*>(dense + position.channel * stride + position.input) =
          fragment.pairs[reg];
    }
  }
}

}  // namespace garfish::detail::gpu
