#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/ring.cuh"

namespace garfish::detail::gpu {

/// A warp starts copying contiguous bytes. A `cp.async` holds its address registers for many clocks, so a
/// burst of copies shares one pair of them, at constant offsets.
__device__ __forceinline__ void copy_run(void* destination, const void* source, int bytes) {
  std::uint32_t to = shared_address(destination) + lane_index() * 16;
  const std::byte* from = static_cast<const std::byte*>(source) + lane_index() * 16;
  bytes -= lane_index() * 16;
  constexpr int burst_bytes = 8 * chunk_bytes;
#pragma unroll 1
  for (; bytes > 0; bytes -= burst_bytes, to += burst_bytes, from += burst_bytes) {
#pragma unroll
    for (int offset = 0; offset < burst_bytes; offset += chunk_bytes) {
      copy_16_async_if(offset < bytes, to + offset, from + offset);
    }
  }
}

/// A warp starts copying a row-major tile to shared memory, as its reader takes it.
template <class Format>
__device__ __forceinline__ void copy_row_major_tile(const std::byte* to, const std::byte* from,
                                                    const PackedWeights& weights) {
#pragma unroll
  for (int box = 0; box < Format::bits / 8;
       ++box, to += tile_channels * box_row_bytes, from += box_row_bytes) {
    const int place = lane_index() % 8 * 16;
#pragma unroll
    for (int first = 0; first < tile_channels; first += 4) {
      const int channel = first + lane_index() / 8;
      const int row = channel / 2 + channel % 2 * 8;
      copy_16_async_if(
          true, swizzled(shared_address(to) + row * box_row_bytes + place),
          from + channel / 2 * weights.pair_stride + channel % 2 * weights.parity_stride + place);
    }
  }
}

/// A warp starts copying some channel tiles of a patch, at one input tile, to that `depth` of a stage.
template <class Format>
__device__ __forceinline__ void copy_tiles(const PackedWeights& weights, const Patch& patch, int input_tile,
                                           IndexRange tiles, const Ring& ring, int depth) {
  const std::byte* from = patch.first_tile(weights) + input_tile * weights.input_tile_stride +
                          tiles.begin * weights.channel_tile_stride;
  if constexpr (is_row_major<Format>) {
#pragma unroll 1
    for (int tile = 0; tile < tiles.count; ++tile)
      copy_row_major_tile<Format>(ring.tile(weights, depth, tiles.begin + tile).data,
                                  from + tile * weights.channel_tile_stride, weights);
    copy_run(ring.tile_scales(depth) + tiles.begin * tile_scale_bytes,
             patch.tile_scales(weights, input_tile) + tiles.begin * tile_channels,
             tiles.count * weights.scale_bytes);
  } else {
    copy_run(ring.weights(depth) + tiles.begin * weights.tile_bytes, from, tiles.count * weights.tile_bytes);
  }
}

/// A warp fills the ring with the weights of a patch that has all inputs.
template <class Format>
__device__ __forceinline__ void copy_weights(const ProductParams& params, const PackedWeights& weights,
                                             const Patch& patch, Ring& ring) {
  int input_tile = 0;
  for_each_stage(params, patch, ring, [&](int input_tiles) {
#pragma unroll 1
    for (int depth = 0; depth < input_tiles; ++depth, ++input_tile)
      copy_tiles<Format>(weights, patch, input_tile, {0, patch.channel_tiles.count}, ring, depth);
    arrive_after_copies(ring.weights_barrier());
  });
}

/// Fills the ring by `cp.async`, as `TmaLoader` does from Hopper on.
///
/// One warp's copies move only about 13 bytes a clock, so several warps load both operands. They divide a
/// stage's input tiles among them. If the stage has fewer input tiles than there are warps, they also divide
/// each one's channels and tokens.
template <class Format, int BlockTokens, InputForm /*Input*/>
struct PortableLoader {
  struct Maps {};
  static constexpr bool is_tma = false;
  static constexpr int warps = 4;
  /// The weights' barrier waits for the activations too, which halves the lanes' arrivals.
  static constexpr int weight_arrivals = warps * warp_lanes;

  /// These warps leave too few registers for a second block.
  static constexpr LoopTraits adapt(LoopTraits traits) {
    traits.loader_warps = warps;
    traits.blocks_per_multiprocessor = 1;
    return traits;
  }

  // The portable path has neither clusters nor dependent launch, so these two do nothing.
  static __device__ __forceinline__ void prefetch_weights(const ProductParams& /*params*/,
                                                          const Maps& /*maps*/) {}
  static __device__ __forceinline__ void join_cluster(const ProductParams& /*params*/,
                                                      const SharedMemory& /*shared*/) {}

  static __device__ __forceinline__ void load(const ProductParams& params, const Maps& /*maps*/, Ring ring,
                                              int warp) {
    for_each_patch<BlockTokens>(params, [&](const Patch& patch) { load_patch(params, patch, ring, warp); });
    wait_for_copies();  // A thread may not exit with copies in flight.
  }

 private:
  static __device__ __forceinline__ void load_patch(const ProductParams& params, const Patch& patch,
                                                    Ring& ring, int warp) {
    const int teams = std::min(params.schedule.stage_depth, int{warps});
    const int team_warps = warps / teams;
    const IndexRange tiles = EvenSplit(patch.channel_tiles.count, team_warps)[warp % team_warps];
    const IndexRange token_pairs = EvenSplit(ceil_div(patch.tokens.count, 2), team_warps)[warp % team_warps];
    int input_tile = 0;
    for_each_stage(params, patch, ring, [&](int input_tiles) {
#pragma unroll 1
      for (int depth = warp / team_warps; depth < input_tiles; depth += teams) {
        copy_tiles<Format>(params.weights, patch, input_tile + depth, tiles, ring, depth);
        copy_tokens(params, patch, input_tile + depth, token_pairs, ring.activations(depth));
      }
      input_tile += input_tiles;
      arrive_after_copies(ring.weights_barrier());
      if (warp == 0 && lane_index() == 0) ptx::mbarrier_arrive(ring.activations_barrier());
    });
  }

  /// Each half of the warp copies one token's part of a tile at a time. Inputs past the end become zeros.
  static __device__ __forceinline__ void copy_tokens(const ProductParams& params, const Patch& patch,
                                                     int input_tile, IndexRange pairs,
                                                     const std::byte* boxes) {
    constexpr int burst_tokens = std::min(BlockTokens, 16);
    const Activations& x = params.x;
    const int first_token = 2 * pairs.begin + lane_index() / 16;
    const int place = input_tile * tile_inputs * 2 + lane_index() % 16 * 16;
    const int bytes = std::clamp(x.row_bytes - place, 0, 16);
    const std::byte* from =
        x.data + (patch.tokens.begin + first_token) * x.stride_bytes + (bytes > 0 ? place : 0);
    std::uint32_t to = shared_address(boxes) + lane_index() % 16 / 8 * params.shared.box_bytes +
                       first_token * box_row_bytes + lane_index() % 8 * 16;
#pragma unroll 1
    for (int left = std::min(2 * (pairs.begin + pairs.count), patch.tokens.count) - first_token; left > 0;
         left -= burst_tokens, to += burst_tokens * box_row_bytes, from += burst_tokens * x.stride_bytes) {
#pragma unroll
      for (int token = 0; token < burst_tokens; token += 2)
        copy_16_async_if(token < left, swizzled(to + token * box_row_bytes), from + token * x.stride_bytes,
                         bytes);
    }
  }
};

}  // namespace garfish::detail::gpu
