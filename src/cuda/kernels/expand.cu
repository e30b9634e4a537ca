// The kernel that dequantizes the format GARFISH_FORMAT for cuBLASLt.

#include <cstdint>
#include <type_traits>

#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/portable_loader.cuh"
#include "cuda/kernels/readers.cuh"

namespace garfish::detail::gpu {
namespace {

/// Dequantizes channel tiles into dense rows for cuBLASLt. Each warp converts one tile.
template <class Format, class Element>
__global__ void __launch_bounds__(expand_warps* warp_lanes)
    expand_kernel(const __grid_constant__ ExpandParams params) {
  const int input_tile = static_cast<int>(blockIdx.x) * expand_warps + warp_index();
  if (input_tile >= params.input_tiles) return;
  const PackedWeights& weights = params.weights;
  const int channel_tile = params.first_channel_tile + static_cast<int>(blockIdx.y);
  const Patch patch{.channel_tiles = {channel_tile, 1}, .input_tiles = {input_tile, 1}, .tokens = {}};
  TileAddress tile{patch.first_tile(weights), patch.tile_scales(weights, input_tile)};
  if constexpr (is_row_major<Format>) {
    __shared__ __align__(box_row_bytes) std::byte boxes[expand_warps][tile_channels * box_row_bytes];
    copy_row_major_tile<Format>(boxes[warp_index()], tile.data, weights);
    wait_for_copies();
    __syncwarp();  // Lanes read what others have copied.
    tile.data = boxes[warp_index()];
  }
  const std::int64_t stride = std::int64_t{params.input_tiles} * tile_inputs;
  std::uint16_t* dense = params.dense + blockIdx.y * tile_channels * stride + input_tile * tile_inputs;

  // A lane's fragments are scattered words, so they pass through shared memory to become whole rows.
  constexpr int row_vectors = tile_inputs / 8;
  __shared__ uint4 transposed[expand_warps][tile_channels][row_vectors + 1];
  auto& rows = transposed[warp_index()];
  const ChannelEpilogue* pair = weights.epilogues + channel_tile * tile_channels + lane_index() / 4 * 2;
  const std::uint32_t factors = params.applies_factors
                                    ? pair_from_floats<Element>(pair[0].factor, pair[1].factor)
                                    : pair_of_powers<Element>(0, 0);
  const LaneOffsets lane;
  TileReader<Format, Element, fine_records> reader;
#pragma unroll
  for (int step = 0; step < tile_steps; ++step) {
    reader.fetch(weights, lane, tile, step);
    const WeightFragment fragment = multiply<Element>(reader.rounded_weights(step), factors);
#pragma unroll
    for (int reg = 0; reg < step_registers; ++reg) {
      const TilePosition position = position_of({.lane = lane_index(), .step = step, .reg = reg, .half = 0});
      store(rows[position.channel], position.input / 2, fragment.pairs[reg]);
    }
  }
  __syncwarp();  // A row holds the fragments of several lanes.
#pragma unroll
  for (int first = 0; first < tile_channels; first += warp_lanes / row_vectors) {
    const int channel = first + lane_index() / row_vectors;
    store(dense + channel * stride, lane_index() % row_vectors, rows[channel][lane_index() % row_vectors]);
  }
}

template <class Format, class Element>
const void* expander() {
  if constexpr (!std::is_same_v<Format, Dense>)
    return reinterpret_cast<const void*>(&expand_kernel<Format, Element>);
  return nullptr;
}

}  // namespace

template <>
const void* expand_kernel_of<GARFISH_FORMAT>(DType activation_dtype) {
  return activation_dtype == DType::f16 ? expander<GARFISH_FORMAT, Half>()
                                        : expander<GARFISH_FORMAT, BFloat16>();
}

}  // namespace garfish::detail::gpu
