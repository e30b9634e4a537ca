#pragma once

#include <cstddef>
#include <type_traits>

#include "cuda/kernels/portable_loader.cuh"
#include "cuda/kernels/ring.cuh"
#include "cuda/kernels/routed/patch_queue.cuh"
#include "formats/row_major.hpp"

// The warp that loads the weights of each patch's expert, with their epilogues.

namespace garfish::detail::gpu {

__device__ __forceinline__ Patch patch_of(const RoutedParams& params, const RoutedPatch& routed) {
  return {routed.channel_tiles, {0, params.input_tiles}, routed.rows};
}

/// Loads by TMA from one thread, on Hopper. It keeps only a few stages in flight, as `TmaLoader` does.
template <class Format>
struct TmaWeights {
  static constexpr bool is_hopper = true;
  static constexpr int arrivals = 1;

  static __device__ __forceinline__ void load(const RoutedParams& params, const RoutedMaps& maps,
                                              PatchQueue queue, Ring ring) {
    if (lane_index() != 0) return;
    if constexpr (is_row_major<Format>) prefetch_tensor_map(&maps.weights);
    const PackedWeights& weights = params.product.weights;
    const int scale_bytes = std::is_same_v<Format, Fp8> ? weights.scale_bytes : 0;
    Throttle throttle(ring, params.product.schedule.stages_in_flight);
    const RoutedPatch end = queue.for_each([&](const RoutedPatch& routed) {
      const Patch patch = patch_of(params, routed);
      const std::int64_t offset = routed.expert * params.expert_stride;
      const std::uint64_t policy = l2_policy(routed.reads_once);
      const int tiles = patch.channel_tiles.count;
      const int tile_bytes =
          (is_row_major<Format> ? round_up(tiles, params.tile_cut.unit) : tiles) * weights.tile_bytes;
      const std::byte* from = patch.first_tile(weights) + offset;
      int input_tile = 0;
      for_each_stage(params.product, patch, ring, [&](int input_tiles) {
        throttle.admit_stage();
        std::uint64_t* barrier = ring.weights_barrier();
        const int epilogue_bytes = input_tile == 0 ? tiles * tile_epilogue_bytes : 0;
        expect_bytes(barrier, input_tiles * (tile_bytes + tiles * scale_bytes) + epilogue_bytes);
#pragma unroll 1
        for (int depth = 0; depth < input_tiles; ++depth, ++input_tile, from += weights.input_tile_stride) {
          if constexpr (is_row_major<Format>) {
            // The tensor map has no dimension left for the expert, so its dimension of boxes spans all
            // experts.
            const int box = static_cast<int>(offset / box_row_bytes) + input_tile * Format::bits / 8;
            copy_units(params, maps, ring.weights(depth), box, patch.channel_tiles, barrier, policy);
          } else {
            copy_bulk(ring.weights(depth), from, tile_bytes, barrier, policy);
          }
          if (scale_bytes > 0) {
            copy_bulk(ring.tile_scales(depth), of_expert(patch.tile_scales(weights, input_tile), offset),
                      tiles * scale_bytes, barrier, policy);
          }
        }
        if (epilogue_bytes > 0) {
          copy_bulk(queue.epilogue_pairs(),
                    of_expert(weights.epilogues + patch.channel_tiles.begin * tile_channels, offset),
                    epilogue_bytes, barrier, policy);
        }
      });
    });
    if (end.channel_tiles.count <= 0) return;
    throttle.wait_for_all();  // Any sooner, this would hold up the product's own last loads.
    prefetch_bulk(params.handover.weights + end.expert * params.expert_stride + end.channel_tiles.begin,
                  end.channel_tiles.count);
  }

 private:
  static __device__ __forceinline__ void copy_units(const RoutedParams& params, const RoutedMaps& maps,
                                                    std::byte* to, int box, IndexRange tiles,
                                                    std::uint64_t* barrier, std::uint64_t policy) {
#pragma unroll 1
    for (int tile = 0; tile < tiles.count; tile += params.tile_cut.unit)
      copy_box(to + tile * params.product.weights.tile_bytes, &maps.weights, box, tiles.begin + tile, barrier,
               policy);
  }
};

/// Loads by `cp.async`, on any GPU.
template <class Format>
struct PortableWeights {
  static constexpr bool is_hopper = false;
  static constexpr int arrivals = warp_lanes;

  static __device__ __forceinline__ void load(const RoutedParams& params, const RoutedMaps& /*maps*/,
                                              PatchQueue queue, Ring ring) {
    queue.for_each([&](const RoutedPatch& routed) {
      const Patch patch = patch_of(params, routed);
      const std::int64_t offset = routed.expert * params.expert_stride;
      PackedWeights weights = params.product.weights;
      weights.tiles += offset;
      weights.tile_scales = of_expert(weights.tile_scales, offset);
      copy_run(queue.epilogue_pairs(),
               of_expert(weights.epilogues + patch.channel_tiles.begin * tile_channels, offset),
               patch.channel_tiles.count * tile_epilogue_bytes);
      copy_weights<Format>(params.product, weights, patch, ring);
    });
    wait_for_copies();  // A thread may not exit with copies in flight.
  }
};

}  // namespace garfish::detail::gpu
