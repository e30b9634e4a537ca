#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/ring.cuh"
#include "formats/row_major.hpp"

namespace garfish::detail::gpu {

/// Fills the ring on Hopper, through the copy engine. One thread loads weights, which need not wait for the
/// kernel before this one, and another loads activations. Inputs and tokens past the end arrive as zeros.
template <class Format, int BlockTokens>
struct TmaLoader {
  static constexpr int arrivals = 1;

  /// Requests beyond what keeps DRAM busy only queue up, and all else waits behind them: the activations,
  /// other blocks' weights, and the end of the kernel before. So a deep ring is filled a few stages at a
  /// time.
  static __device__ __forceinline__ void load_weights(const ProductParams& params, const TensorMaps& maps,
                                                      Ring ring) {
    if (lane_index() != 0) return;
    const std::uint64_t policy = l2_policy(params.schedule.token_blocks == 1);
    Ring oldest_in_flight = ring;
    int in_flight = 0;
    for_each_patch<BlockTokens>(params, [&](const Patch& patch) {
      const int run_bytes = patch.channel_tiles.count * params.weights.tile_bytes;
      const std::byte* from = patch.first_tile(params.weights);
      int input_tile = patch.input_tiles.begin;
      for_each_stage(params, patch, ring, [&](int rows) {
        if (in_flight < params.schedule.stages_in_flight) {
          ++in_flight;
        } else {
          oldest_in_flight.wait_for_weights();
          oldest_in_flight.advance();
        }
        expect_bytes(ring.weights_barrier(), rows * run_bytes);
#pragma unroll 1
        for (int row = 0; row < rows; ++row, ++input_tile, from += params.weights.input_tile_stride) {
          if constexpr (std::is_same_v<Format, Dense>) {
#pragma unroll 1
            for (int tile = 0; tile < patch.channel_tiles.count; ++tile) {
              const int channel_pair = (patch.channel_tiles.begin + tile) * tile_channels / 2;
              copy_box(ring.weights(row) + tile * params.weights.tile_bytes, &maps.dense_weights,
                       {0, channel_pair, 0, input_tile * tile_boxes}, ring.weights_barrier(), policy);
            }
          } else {
            copy_bulk(ring.weights(row), from, run_bytes, ring.weights_barrier(), policy);
          }
        }
      });
    });
  }

  /// This also lets the next kernel start, once the rest of the work fits in the ring. That kernel's first
  /// loads then keep DRAM busy while this one adds up and stores; any sooner, they would only take bandwidth
  /// from this one.
  static __device__ __forceinline__ void load_activations(const ProductParams& params, const TensorMaps& maps,
                                                          Ring ring) {
    if (lane_index() != 0) return;
    prefetch_tensor_map(&maps.activations);
    wait_for_previous_kernel();
    if (params.schedule.fits_in_ring) release_next_kernel();
    for_each_patch<BlockTokens>(params, [&](const Patch& patch) {
      std::int32_t corner[] = {patch.input_tiles.begin * tile_inputs, patch.tokens.begin};
      for_each_stage(params, patch, ring, [&](int rows) {
        expect_bytes(ring.activations_barrier(), rows * tile_boxes * params.shared.box_bytes);
#pragma unroll 1
        for (int row = 0; row < rows; ++row) {
#pragma unroll
          for (int box = 0; box < tile_boxes; ++box, corner[0] += box_inputs) {
            ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                                      ring.activations(row) + box * params.shared.box_bytes,
                                      &maps.activations, corner, ring.activations_barrier());
          }
        }
      });
    });
    release_next_kernel();
  }
};

}  // namespace garfish::detail::gpu
