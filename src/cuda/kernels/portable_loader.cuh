#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/ring.cuh"

namespace garfish::detail::gpu {

/// Fills the decode kernel's ring with `cp.async`, as `TmaLoader` does on Hopper, by a whole warp for each
/// operand.
template <int BlockTokens>
struct PortableLoader {
  static constexpr int arrivals = warp_lanes;

  static __device__ __forceinline__ void load_weights(const ProductParams& params, Ring ring) {
    const Patch patch = Patch::at<BlockTokens>(params, cluster_index());
    const int run_bytes = patch.channel_tiles.count * params.weights.tile_bytes;
    const int first_byte = lane_index() * 16;
    const std::byte* run = patch.first_tile(params.weights) + first_byte;
    for_each_stage(params, patch, ring, [&](int rows) {
      std::uint32_t row_start = shared_address(ring.weights(0));
#pragma unroll 1
      for (; rows > 0;
           --rows, run += params.weights.input_tile_stride, row_start += params.shared.weight_row_bytes) {
        const std::byte* from = run;
#pragma unroll 1
        for (std::uint32_t to = row_start + first_byte; to < row_start + run_bytes;
             to += chunk_bytes, from += chunk_bytes) {
          copy_16_async(to, from);
        }
      }
      arrive_after_copies(ring.weights_barrier());
    });
    wait_for_copies();  // A thread may not exit with copies in flight.
  }

  /// Each half of the warp copies one token's part of a tile at a time. Inputs past the end become zeros.
  static __device__ __forceinline__ void load_activations(const ProductParams& params,
                                                          const CUtensorMap* /*map*/, Ring ring) {
    const Activations& x = params.x;
    const Patch patch = Patch::at<BlockTokens>(params, cluster_index());
    const int first_token = lane_index() / 16;
    const int first_byte =
        lane_index() % 16 / 8 * params.shared.box_bytes + first_token * box_row_bytes + lane_index() % 8 * 16;
    const std::uint16_t* first_row = x.data + (patch.tokens.begin + first_token) * x.stride;
    int input = lane_index() % 16 * 8;
    for_each_stage(params, patch, ring, [&](int rows) {
      std::uint32_t to = shared_address(ring.activations(0) + first_byte);
#pragma unroll 1
      for (; rows > 0; --rows, input += tile_inputs, to += tile_boxes * params.shared.box_bytes) {
        const int bytes = 2 * std::clamp(x.inputs - input, 0, 8);
        const std::uint16_t* from = first_row + (bytes > 0 ? input : 0);
#pragma unroll 1
        for (int token = 0; token < patch.tokens.count - first_token; token += 2, from += 2 * x.stride) {
          copy_16_async(swizzled(to + token * box_row_bytes), from, bytes);
        }
      }
      arrive_after_copies(ring.activations_barrier());
    });
    wait_for_copies();
  }
};

}  // namespace garfish::detail::gpu
