#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/ring.cuh"

namespace garfish::detail::gpu {

/// A copy holds its address registers for many clocks, so several share them.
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

/// A warp fills the ring with the weights of a patch that has all inputs.
template <class Format>
__device__ __forceinline__ void copy_weights(const ProductParams& params, const PackedWeights& weights,
                                             const Patch& patch, Ring& ring) {
  const int tiles = patch.channel_tiles.count;
  const std::byte* from = patch.first_tile(weights);
  int input_tile = 0;
  for_each_stage(params, patch, ring, [&](int input_tiles) {
#pragma unroll 1
    for (int depth = 0; depth < input_tiles; ++depth, ++input_tile, from += weights.input_tile_stride) {
      if constexpr (is_row_major<Format>) {
#pragma unroll 1
        for (int tile = 0; tile < tiles; ++tile)
          copy_row_major_tile<Format>(ring.tile(weights, depth, tile).data,
                                      from + tile * weights.channel_tile_stride, weights);
        copy_run(ring.tile_scales(depth), patch.tile_scales(weights, input_tile),
                 tiles * weights.scale_bytes);
      } else {
        copy_run(ring.weights(depth), from, tiles * weights.tile_bytes);
      }
    }
    arrive_after_copies(ring.weights_barrier());
  });
}

/// Fills the ring of a kernel with one patch by `cp.async`, as `TmaLoader` does on Hopper, by a whole warp
/// for each operand.
template <class Format, int BlockTokens, InputForm /*Input*/>
struct PortableLoader {
  struct Maps {};
  static constexpr int arrivals = warp_lanes;

  // It runs in no cluster, and in no dependent launch that a prefetch could overlap.
  static __device__ __forceinline__ void prefetch_weights(const ProductParams& /*params*/,
                                                          const Maps& /*maps*/) {}
  static __device__ __forceinline__ void join_cluster(const ProductParams& /*params*/,
                                                      const SharedMemory& /*shared*/) {}

  static __device__ __forceinline__ void load_weights(const ProductParams& params, const Maps& /*maps*/,
                                                      Ring ring) {
    copy_weights<Format>(params, params.weights, Patch::at<BlockTokens>(params, cluster_index()), ring);
    wait_for_copies();  // A thread may not exit with copies in flight.
  }

  /// Each half of the warp copies one token's part of a tile at a time. Inputs past the end become zeros.
  static __device__ __forceinline__ void load_activations(const ProductParams& params, const Maps& /*maps*/,
                                                          Ring ring) {
    const Activations& x = params.x;
    const Patch patch = Patch::at<BlockTokens>(params, cluster_index());
    const int first_token = lane_index() / 16;
    const int first_byte =
        lane_index() % 16 / 8 * params.shared.box_bytes + first_token * box_row_bytes + lane_index() % 8 * 16;
    const std::byte* first_row = x.data + (patch.tokens.begin + first_token) * x.stride_bytes;
    int place = lane_index() % 16 * 16;
    for_each_stage(params, patch, ring, [&](int input_tiles) {
      std::uint32_t to = shared_address(ring.activations(0) + first_byte);
#pragma unroll 1
      for (; input_tiles > 0;
           --input_tiles, place += tile_inputs * 2, to += params.shared.activations.depth_bytes) {
        const int bytes = std::clamp(x.row_bytes - place, 0, 16);
        const std::byte* from = first_row + (bytes > 0 ? place : 0);
#pragma unroll
        for (int token = 0; token < BlockTokens; token += 2) {
          copy_16_async_if(first_token + token < patch.tokens.count, swizzled(to + token * box_row_bytes),
                           from + token * x.stride_bytes, bytes);
        }
      }
      arrive_after_copies(ring.activations_barrier());
    });
    wait_for_copies();
  }
};

}  // namespace garfish::detail::gpu
