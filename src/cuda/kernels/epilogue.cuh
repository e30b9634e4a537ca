#pragma once

#include <cstdint>

#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/ring.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace garfish::detail::gpu {

/// Starts copying the `ChannelEpilogue`s of up to four tiles of a patch to shared memory. Read from global
/// memory when the sums are ready, they would add a trip to DRAM to the end of the kernel.
__device__ __forceinline__ void prefetch_epilogues(const ProductParams& params, const Patch& patch,
                                                   Range tiles) {
  const int piece = tiles.begin * (tile_channels / 2) + lane_index();
  if (lane_index() < tiles.count * (tile_channels / 2)) {
    copy_16_async(dynamic_shared() + params.shared.epilogue_offset + piece * 16,
                  params.weights.epilogues + patch.channel_tiles.begin * tile_channels + piece * 2);
  }
}

/// Finishes a lane's sums for one tile of a patch, and stores them.
template <class Element>
class TileWriter {
 public:
  __device__ __forceinline__ TileWriter(const ProductParams& params, const Patch& patch, int tile)
      : y_(params.y) {
    const int pair = tile * (tile_channels / 2) + lane_index() / 4;
    const float4 epilogues =
        reinterpret_cast<const float4*>(dynamic_shared() + params.shared.epilogue_offset)[pair];
    even_ = {epilogues.x, epilogues.y};
    odd_ = {epilogues.z, epilogues.w};
    const int channel = patch.channel_tiles.begin * tile_channels + pair * 2;
    const int token = lane_index() % 4 * 2;
    first_ = y_.data + (patch.tokens.begin + token) * y_.stride + channel;
    tokens_left_ = channel < y_.channels ? patch.tokens.count - token : 0;
    has_odd_channel_ = channel + 1 < y_.channels;
  }

  __device__ __forceinline__ void store(int octet, const SumFragment& sums) const {
    store_token(octet * octet_tokens, sums.x, sums.z);
    store_token(octet * octet_tokens + 1, sums.y, sums.w);
  }

 private:
  __device__ __forceinline__ void store_token(int token, float even_sum, float odd_sum) const {
    const std::uint32_t pair = pair_from_floats<Element>(even_(even_sum, y_.alpha), odd_(odd_sum, y_.alpha));
    std::uint16_t* address = first_ + token * y_.stride;
    if (token >= tokens_left_) return;
    if (y_.takes_pairs) {
      *reinterpret_cast<std::uint32_t*>(address) = pair;
    } else {
      address[0] = static_cast<std::uint16_t>(pair);
      if (has_odd_channel_) address[1] = static_cast<std::uint16_t>(pair >> 16);
    }
  }

  const Destination& y_;
  ChannelEpilogue even_{};
  ChannelEpilogue odd_{};
  std::uint16_t* first_ = nullptr;
  int tokens_left_ = 0;
  bool has_odd_channel_ = false;
};

}  // namespace garfish::detail::gpu
