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

  static __device__ __forceinline__ void load_weights(const ProductParams& params, const TensorMaps& /*maps*/,
                                                      Ring ring) {
    const Patch patch = Patch::at<BlockTokens>(params, cluster_index());
    const int run_bytes = patch.channel_tiles.count * params.weights.tile_bytes;
    const int lane_bytes = run_bytes - lane_index() * 16;
    const std::byte* from = patch.first_tile(params.weights) + lane_index() * 16;
    for_each_stage(params, patch, ring, [&](int rows) {
      std::uint32_t to = shared_address(ring.weights(0)) + lane_index() * 16;
#pragma unroll 1
      for (; rows > 0;
           --rows, from += params.weights.input_tile_stride, to += params.shared.weight_row_bytes) {
        copy_run(to, from, lane_bytes);
      }
      arrive_after_copies(ring.weights_barrier());
    });
    wait_for_copies();  // A thread may not exit with copies in flight.
  }

  /// Each half of the warp copies one token's part of a tile at a time. Inputs past the end become zeros.
  static __device__ __forceinline__ void load_activations(const ProductParams& params,
                                                          const TensorMaps& /*maps*/, Ring ring) {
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
#pragma unroll
        for (int token = 0; token < BlockTokens; token += 2) {
          copy_16_async_if(first_token + token < patch.tokens.count, swizzled(to + token * box_row_bytes),
                           from + token * x.stride, bytes);
        }
      }
      arrive_after_copies(ring.activations_barrier());
    });
    wait_for_copies();
  }

 private:
  /// Copies 16 of every 512 bytes. A copy holds its address registers for many clocks, so several share them.
  static __device__ __forceinline__ void copy_run(std::uint32_t to, const std::byte* from, int bytes) {
    constexpr int burst_bytes = 8 * chunk_bytes;
#pragma unroll 1
    for (; bytes > 0; bytes -= burst_bytes, to += burst_bytes, from += burst_bytes) {
#pragma unroll
      for (int offset = 0; offset < burst_bytes; offset += chunk_bytes) {
        copy_16_async_if(offset < bytes, to + offset, from + offset);
      }
    }
  }
};

}  // namespace garfish::detail::gpu
