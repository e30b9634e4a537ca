#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "cuda/kernels/block_pair.cuh"
#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/ring.cuh"
#include "formats/row_major.hpp"

namespace garfish::detail::gpu {

/// Fills the ring through TMA. One thread loads weights, which need not wait for the kernel before this one,
/// and another loads activations. The part of a box that lies outside the matrix arrives as zeros.
template <class Format, int BlockTokens, InputForm Input>
struct TmaLoader {
  using Maps = std::conditional_t<is_row_major<Format>, TensorMaps, ActivationMap>;
  static constexpr bool is_tma = true;
  static constexpr int weight_arrivals = 1;

  static constexpr LoopTraits adapt(LoopTraits traits) { return traits; }

  /// Prefetches the block's first weights into L2. That needs no barrier, so DRAM can start while the block
  /// sets those up. It is safe before the wait for the previous kernel, since L2 is coherent.
  static __device__ __forceinline__ void prefetch_weights(const ProductParams& params, const Maps& maps) {
    constexpr int wanted_bytes = 16 << 10;  // More makes a chained call slower after an ordinary kernel.
    if (lane_index() != 0) return;
    const Patch patch = Patch::at<BlockTokens>(params, cluster_index());
    const int depth_bytes = patch.channel_tiles.count * params.weights.tile_bytes;
#pragma unroll 1
    for (int depth = 0; depth < patch.input_tiles.count && depth * depth_bytes < wanted_bytes; ++depth) {
      if constexpr (is_row_major<Format>) {
        prefetch_box(weights_map(params, maps, patch), (patch.input_tiles.begin + depth) * Format::bits / 8,
                     patch.channel_tiles.begin);
      } else {
        prefetch_bulk(patch.first_tile(params.weights) + depth * params.weights.input_tile_stride,
                      depth_bytes);
      }
    }
  }

  /// Every thread calls this once the block's barriers are set up.
  static __device__ __forceinline__ void join_cluster(const ProductParams& params,
                                                      const SharedMemory& shared) {
    if (is_paired<BlockTokens>(params)) BlockPair::join(shared);
  }

  /// `warp` counts from the first loader.
  static __device__ __forceinline__ void load(const ProductParams& params, const Maps& maps, Ring ring,
                                              int warp) {
    if (warp == 0) {
      if (lane_index() == 0) copy_weights(params, maps, ring);
    } else if (warp == 1) {
      if (lane_index() == 0) copy_activations(params, maps, ring);
      if (is_paired<BlockTokens>(params)) BlockPair::leave();
    }
  }

 private:
  static constexpr int boxes = tile_boxes(Input);

  static __device__ __forceinline__ void copy_weights(const ProductParams& params, const Maps& maps,
                                                      Ring ring) {
    const std::uint64_t policy = l2_policy(params.schedule.token_blocks == 1);
    const int scale_bytes = std::is_same_v<Format, Fp8> ? params.weights.scale_bytes : 0;
    Throttle throttle(ring, params.schedule.stages_in_flight);
    for_each_patch<BlockTokens>(params, [&](const Patch& patch) {
      const int tiles = patch.channel_tiles.count;
      const std::byte* from = patch.first_tile(params.weights);
      int input_tile = patch.input_tiles.begin;
      for_each_stage(params, patch, ring, [&](int input_tiles) {
        throttle.admit_stage();
        std::uint64_t* barrier = ring.weights_barrier();
        const int pre_scale_bytes = Input.applies_pre_scale ? input_tiles * tile_pre_scale_bytes : 0;
        expect_bytes(barrier,
                     input_tiles * tiles * (params.weights.tile_bytes + scale_bytes) + pre_scale_bytes);
        if constexpr (Input.applies_pre_scale) {
          copy_bulk(ring.input_factors(0), params.weights.pre_scale + input_tile * tile_inputs,
                    pre_scale_bytes, barrier, l2_policy(false));
        }
#pragma unroll 1
        for (int depth = 0; depth < input_tiles;
             ++depth, ++input_tile, from += params.weights.input_tile_stride) {
          if constexpr (is_row_major<Format>) {
            copy_box(ring.weights(depth), weights_map(params, maps, patch), input_tile * Format::bits / 8,
                     patch.channel_tiles.begin, barrier, policy);
          } else {
            copy_bulk(ring.weights(depth), from, tiles * params.weights.tile_bytes, barrier, policy);
          }
          if (scale_bytes > 0) {
            copy_bulk(ring.tile_scales(depth), patch.tile_scales(params.weights, input_tile),
                      tiles * scale_bytes, barrier, policy);
          }
        }
      });
    });
  }

  /// This also lets the next kernel start, once the rest of the work fits in the ring. That kernel's first
  /// loads then keep DRAM busy while this one adds up and stores; any sooner, they would only take bandwidth
  /// from this one. The release must come after the wait for the previous kernel, because a reduction over
  /// ranks relies on that order.
  static __device__ __forceinline__ void copy_activations(const ProductParams& params, const Maps& maps,
                                                          Ring ring) {
    prefetch_tensor_map(&maps.activations);
    BlockPair pair(ring.shared());
    for_each_patch<BlockTokens>(params, [&](const Patch& patch) {
      // As late as possible: in a chained call, only the work after this wait adds to the time.
      wait_for_previous_kernel();
      if (params.schedule.releases_early) release_next_kernel();
      if (BlockTokens <= most_whole_stage_tokens && params.x.copies_whole_stages) {
        copy_whole_stages(params, &maps.activations, patch, ring);
      } else {
        copy_single_boxes(params, &maps.activations, patch, ring, pair);
      }
    });
    release_next_kernel();
  }

  /// The last stage is copied whole too. No warp reads the part of it that lies past the patch's inputs.
  static __device__ __forceinline__ void copy_whole_stages(const ProductParams& params,
                                                           const CUtensorMap* map, const Patch& patch,
                                                           Ring& ring) {
    std::int32_t corner[] = {0, patch.tokens.begin, patch.input_tiles.begin * boxes};
    for_each_stage(params, patch, ring, [&](int input_tiles) {
      std::uint64_t* barrier = ring.activations_barrier();
      expect_bytes(barrier, params.shared.activations.stage_bytes);
      ptx::cp_async_bulk_tensor(ptx::space_shared, ptx::space_global, ring.activations(0), map, corner,
                                barrier);
      corner[2] += input_tiles * boxes;
    });
  }

  static __device__ __forceinline__ void copy_single_boxes(const ProductParams& params,
                                                           const CUtensorMap* map, const Patch& patch,
                                                           Ring& ring, BlockPair& pair) {
    const bool paired = is_paired<BlockTokens>(params);
    const bool has_scales = Input.is_fp8() && params.x.group_scales != nullptr;
    const int scale_bytes = has_scales ? round_up(patch.tokens.count * 4, 16) : 0;
    std::int32_t corner[] = {patch.input_tiles.begin * boxes * box_row_bytes, patch.tokens.begin};
    for_each_stage(params, patch, ring, [&](int input_tiles) {
      std::uint64_t* barrier = ring.activations_barrier();
      expect_bytes(barrier,
                   input_tiles * (boxes * params.schedule.block_tokens * box_row_bytes + scale_bytes));
      if (paired) pair.wait_for_other();
#pragma unroll 1
      for (int depth = 0; depth < input_tiles; ++depth) {
        if (has_scales) {
          const float* scales = params.x.group_scales + corner[0] / tile_inputs * params.x.group_stride;
          copy_bulk(ring.input_factors(depth), scales + corner[1], scale_bytes, barrier, l2_policy(false));
        }
#pragma unroll
        for (int box = 0; box < boxes; ++box, corner[0] += box_row_bytes) {
          std::byte* to = ring.activations(depth) + box * params.shared.box_bytes;
          if (paired) {
            BlockPair::copy_in_turn(to, map, corner, barrier);
          } else {
            ptx::cp_async_bulk_tensor(ptx::space_shared, ptx::space_global, to, map, corner, barrier);
          }
        }
      }
    });
  }

  static __device__ __forceinline__ const CUtensorMap* weights_map(const ProductParams& params,
                                                                   const TensorMaps& maps,
                                                                   const Patch& patch) {
    return &maps.weights[params.schedule.channel_tiles.rest().largest() - patch.channel_tiles.count];
  }
};

}  // namespace garfish::detail::gpu
