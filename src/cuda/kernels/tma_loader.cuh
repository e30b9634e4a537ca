#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "cuda/kernels/pair.cuh"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/ring.cuh"
#include "formats/row_major.hpp"

namespace garfish::detail::gpu {

/// Fills the ring on Hopper, through the copy engine. One thread loads weights, which need not wait for the
/// kernel before this one, and another loads activations. What a box has past the end arrives as zeros.
template <class Format, int BlockTokens, InputKind Input>
struct TmaLoader {
  using Maps = std::conditional_t<is_row_major<Format>, TensorMaps, ActivationMap>;
  static constexpr int arrivals = 1;

  /// Needs no barrier, so DRAM can start while the block sets them up. Nor can what L2 holds go stale.
  static __device__ __forceinline__ void prefetch_weights(const ProductParams& params, const Maps& maps) {
    constexpr int wanted_bytes = 16 << 10;  // More makes a chained call slower after an ordinary kernel.
    if (lane_index() != 0) return;
    const Patch patch = Patch::at<BlockTokens>(params, cluster_index());
    const int row_bytes = patch.channel_tiles.count * params.weights.tile_bytes;
#pragma unroll 1
    for (int row = 0; row < patch.input_tiles.count && row * row_bytes < wanted_bytes; ++row) {
      if constexpr (is_row_major<Format>) {
        prefetch_box(weights_map(params, maps, patch), (patch.input_tiles.begin + row) * Format::bits / 8,
                     patch.channel_tiles.begin);
      } else {
        prefetch_bulk(patch.first_tile(params.weights) + row * params.weights.input_tile_stride, row_bytes);
      }
    }
  }

  /// Requests beyond what keeps DRAM busy only queue up, and all else waits behind them: the activations,
  /// other blocks' weights, and the end of the kernel before. So a deep ring is filled a few stages at a
  /// time.
  static __device__ __forceinline__ void load_weights(const ProductParams& params, const Maps& maps,
                                                      Ring ring) {
    if (lane_index() != 0) return;
    const std::uint64_t policy = l2_policy(params.schedule.token_blocks == 1);
    const int scale_bytes = std::is_same_v<Format, Fp8> ? params.weights.scale_bytes : 0;
    Ring oldest_in_flight = ring;
    int in_flight = 0;
    for_each_patch<BlockTokens>(params, [&](const Patch& patch) {
      const int tiles = patch.channel_tiles.count;
      const std::byte* from = patch.first_tile(params.weights);
      int input_tile = patch.input_tiles.begin;
      for_each_stage(params, patch, ring, [&](int rows) {
        if (in_flight < params.schedule.stages_in_flight) {
          ++in_flight;
        } else {
          oldest_in_flight.wait_for_weights();
          oldest_in_flight.advance();
        }
        std::uint64_t* barrier = ring.weights_barrier();
        const int pre_scale_bytes = Input == InputKind::pre_scaled ? rows * tile_pre_scale_bytes : 0;
        expect_bytes(barrier, rows * tiles * (params.weights.tile_bytes + scale_bytes) + pre_scale_bytes);
        if constexpr (Input == InputKind::pre_scaled) {
          copy_bulk(ring.input_factors(0), params.weights.pre_scale + input_tile * tile_inputs,
                    pre_scale_bytes, barrier, l2_policy(false));
        }
#pragma unroll 1
        for (int row = 0; row < rows; ++row, ++input_tile, from += params.weights.input_tile_stride) {
          if constexpr (is_row_major<Format>) {
            copy_box(ring.weights(row), weights_map(params, maps, patch), input_tile * Format::bits / 8,
                     patch.channel_tiles.begin, barrier, policy);
          } else {
            copy_bulk(ring.weights(row), from, tiles * params.weights.tile_bytes, barrier, policy);
          }
          if (scale_bytes > 0) {
            copy_bulk(ring.tile_scales(row), patch.tile_scales(params.weights, input_tile),
                      tiles * scale_bytes, barrier, policy);
          }
        }
      });
    });
  }

  /// This also lets the next kernel start, once the rest of the work fits in the ring. That kernel's first
  /// loads then keep DRAM busy while this one adds up and stores; any sooner, they would only take bandwidth
  /// from this one. It has to follow the wait, which a reduction over ranks relies on.
  static __device__ __forceinline__ void load_activations(const ProductParams& params, const Maps& maps,
                                                          Ring ring) {
    if (lane_index() != 0) return;
    prefetch_tensor_map(&maps.activations);
    Pair pair(ring.shared());
    for_each_patch<BlockTokens>(params, [&](const Patch& patch) {
      wait_for_previous_kernel();  // Only now, since all that follows it adds to a chained call's time.
      if (params.schedule.fits_in_ring) release_next_kernel();
      if (BlockTokens <= most_whole_stage_tokens && params.x.copies_whole_stages) {
        copy_whole_stages(params, &maps.activations, patch, ring);
      } else {
        copy_single_boxes(params, &maps.activations, patch, ring, pair);
      }
    });
    release_next_kernel();
  }

 private:
  static constexpr int boxes = tile_boxes(Input);

  /// The last stage is whole too. No warp reads what it has past the patch's inputs.
  static __device__ __forceinline__ void copy_whole_stages(const ProductParams& params,
                                                           const CUtensorMap* map, const Patch& patch,
                                                           Ring& ring) {
    std::int32_t corner[] = {0, patch.tokens.begin, patch.input_tiles.begin * boxes};
    for_each_stage(params, patch, ring, [&](int rows) {
      std::uint64_t* barrier = ring.activations_barrier();
      expect_bytes(barrier, params.shared.activations.stage_bytes);
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, ring.activations(0), map, corner,
                                barrier);
      corner[2] += rows * boxes;
    });
  }

  static __device__ __forceinline__ void copy_single_boxes(const ProductParams& params,
                                                           const CUtensorMap* map, const Patch& patch,
                                                           Ring& ring, Pair& pair) {
    const bool paired = is_paired<BlockTokens>(params);
    const bool has_scales = Input == InputKind::fp8 && params.x.group_scales != nullptr;
    const int scale_bytes = has_scales ? round_up(patch.tokens.count * 4, 16) : 0;
    std::int32_t corner[] = {patch.input_tiles.begin * boxes * box_row_bytes, patch.tokens.begin};
    for_each_stage(params, patch, ring, [&](int rows) {
      std::uint64_t* barrier = ring.activations_barrier();
      expect_bytes(barrier, rows * (boxes * params.schedule.block_tokens * box_row_bytes + scale_bytes));
      if (paired) pair.wait_for_other();
#pragma unroll 1
      for (int row = 0; row < rows; ++row) {
        if (has_scales) {
          const float* scales = params.x.group_scales + corner[0] / tile_inputs * params.x.group_stride;
          copy_bulk(ring.input_factors(row), scales + corner[1], scale_bytes, barrier, l2_policy(false));
        }
#pragma unroll
        for (int box = 0; box < boxes; ++box, corner[0] += box_row_bytes) {
          std::byte* to = ring.activations(row) + box * params.shared.box_bytes;
          if (paired) {
            Pair::copy_in_turn(to, map, corner, barrier);
          } else {
            ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, map, corner, barrier);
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
