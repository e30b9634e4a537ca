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
    const std::byte* from = patch.first_tile(params.weights);
    for_each_stage(params, patch, ring, [&](int rows) {
      for (int row = 0; row < rows; ++row, from += params.weights.input_tile_stride) {
        for (int byte = lane_index() * 16; byte < run_bytes; byte += chunk_bytes) {
          copy_16_async(shared_address(ring.weights(row) + byte), from + byte);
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
    const int first_byte = lane_index() % 16 / 8 * params.shared.box_bytes + lane_index() % 8 * 16;
    int input = lane_index() % 16 * 8;
    for_each_stage(params, patch, ring, [&](int rows) {
      for (int row = 0; row < rows; ++row, input += tile_inputs) {
        const int bytes = 2 * std::clamp(x.inputs - input, 0, 8);
        const std::uint16_t* from = x.data + patch.tokens.begin * x.stride + (bytes > 0 ? input : 0);
        for (int token = first_token; token < patch.tokens.count; token += 2) {
          const std::uint32_t to = shared_address(ring.activations(row) + first_byte + token * box_row_bytes);
          copy_16_async(swizzled(to), from + token * x.stride, bytes);
        }
      }
      arrive_after_copies(ring.activations_barrier());
    });
    wait_for_copies();
  }
};

}  // namespace garfish::detail::gpu
