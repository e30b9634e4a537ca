#pragma once

#include <algorithm>
#include <cstddef>
#include <cuda/ptx>

#include "cuda/kernels/params.hpp"
#include "cuda/ptx/control.cuh"

namespace garfish::detail::gpu {

__device__ __forceinline__ int cluster_rank() {
  if constexpr (since_hopper) return static_cast<int>(::cuda::ptx::get_sreg_cluster_ctarank());
  return 0;
}

__device__ __forceinline__ int cluster_index() {
  if constexpr (since_hopper) return static_cast<int>(::cuda::ptx::get_sreg_clusterid_x());
  return static_cast<int>(blockIdx.x);
}

template <int BlockTokens>
__device__ __forceinline__ bool is_paired(const ProductParams& params) {
  return since_hopper && BlockTokens >= least_paired_tokens && params.schedule.paired;
}

__device__ __forceinline__ IndexRange token_block_at(const ProductParams& params, int index) {
  const int first = index * params.schedule.block_tokens;
  return {first, std::min(params.schedule.block_tokens, params.x.tokens - first)};
}

/// A block's output tile, which is some channel tiles by some tokens, and the input tiles that it sums over.
struct Patch {
  IndexRange channel_tiles;
  IndexRange input_tiles;
  IndexRange tokens;

  template <int BlockTokens>
  static __device__ __forceinline__ Patch at(const ProductParams& params, int index) {
    constexpr int band_blocks = band_tokens / BlockTokens;
    const Schedule& schedule = params.schedule;
    int channel_block = index;
    int token_block = 0;
    if (schedule.token_blocks > 1) {
      const int band_start = index / (band_blocks * schedule.channel_blocks) * band_blocks;
      const int band_height = std::min(int{band_blocks}, schedule.token_blocks - band_start);
      const int within_band = index - band_start * schedule.channel_blocks;
      channel_block = within_band / band_height;
      token_block = band_start + within_band % band_height;
    }
    const bool paired = is_paired<BlockTokens>(params);
    const int part = paired ? 2 * channel_block + cluster_rank() : channel_block;
    return {.channel_tiles = BlockTokens >= least_tapered_tokens ? schedule.channel_tiles[part]
                                                                 : schedule.channel_tiles.rest()[part],
            .input_tiles = schedule.input_tiles[paired ? 0 : cluster_rank()],
            .tokens = token_block_at(params, token_block)};
  }

  [[nodiscard]] __device__ __forceinline__ const std::byte* first_tile(const PackedWeights& weights) const {
    return weights.tiles + input_tiles.begin * weights.input_tile_stride +
           channel_tiles.begin * weights.channel_tile_stride;
  }

  [[nodiscard]] __device__ __forceinline__ const float* tile_scales(const PackedWeights& weights,
                                                                    int input_tile) const {
    return weights.tile_scales +
           (std::int64_t{input_tile} * weights.channel_tiles + channel_tiles.begin) * tile_channels;
  }
};

/// A consumer warp's share of a patch.
struct WarpShare {
  int depth;         ///< Which input tile of each stage.
  IndexRange tiles;  ///< Counted from the patch's first channel tile. There may be none.
};

/// Calls `function` for each patch of this block, in the same order in every warp.
template <int BlockTokens, class Function>
__device__ __forceinline__ void for_each_patch(const ProductParams& params, const Function& function) {
  const Schedule& schedule = params.schedule;
  int index = cluster_index();
  do {
    function(Patch::at<BlockTokens>(params, index));
    index += schedule.clusters;
  } while (index < schedule.channel_blocks * schedule.token_blocks);
}

}  // namespace garfish::detail::gpu
