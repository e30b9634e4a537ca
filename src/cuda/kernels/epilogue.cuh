#pragma once

#include <cstdint>

#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/shared_memory.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace garfish::detail::gpu {

inline constexpr int tile_channel_pairs = tile_channels / 2;

/// Starts copying the `ChannelEpilogue`s of up to four tiles of a patch to shared memory. Read from global
/// memory when the sums are ready, they would add a trip to DRAM to the end of the kernel.
__device__ __forceinline__ void prefetch_epilogues(const PackedWeights& weights, const SharedMemory& shared,
                                                   const Patch& patch, Range tiles) {
  const int pair = tiles.begin * tile_channel_pairs + lane_index();
  copy_16_async_if(lane_index() < tiles.count * tile_channel_pairs,
                   shared_address(shared.epilogue_pairs() + pair),
                   weights.epilogues + patch.channel_tiles.begin * tile_channels + pair * 2);
}

/// Finishes a lane's sums for one tile of a patch, and stores them.
template <class Element>
class TileWriter {
 public:
  __device__ __forceinline__ TileWriter(const Destination& y, const SharedMemory& shared, const Patch& patch,
                                        int tile)
      : y_(y) {
    const int pair = tile * tile_channel_pairs + lane_index() / 4;
    const float4 epilogues = shared.epilogue_pairs()[pair];
    even_ = {epilogues.x, epilogues.y};
    odd_ = {epilogues.z, epilogues.w};
    const int channel = patch.channel_tiles.begin * tile_channels + pair * 2;
    const int token = lane_index() % 4 * 2;
    first_ = y.data + (patch.tokens.begin + token) * y.stride + channel;
    even_tokens_ = channel < y.channels ? patch.tokens.count - token : 0;
    odd_tokens_ = channel + 1 < y.channels ? even_tokens_ : 0;
  }

  /// Stores consecutive octets.
  template <int Octets>
  __device__ __forceinline__ void store(int first_octet, const SumFragment (&sums)[Octets]) const {
    if (y_.takes_pairs) {
      for_each_token(first_octet, sums, [this](int token, std::uint16_t* address, std::uint32_t pair) {
        store_if(token < even_tokens_, reinterpret_cast<std::uint32_t*>(address), pair);
      });
    } else {
      for_each_token(first_octet, sums, [this](int token, std::uint16_t* address, std::uint32_t pair) {
        store_if(token < even_tokens_, address, static_cast<std::uint16_t>(pair));
        store_if(token < odd_tokens_, address + 1, static_cast<std::uint16_t>(pair >> 16));
      });
    }
  }

 private:
  template <int Octets, class Store>
  __device__ __forceinline__ void for_each_token(int first_octet, const SumFragment (&sums)[Octets],
                                                 const Store& store) const {
    int token = first_octet * octet_tokens;
    std::uint16_t* address = first_ + token * y_.stride;
#pragma unroll
    for (const SumFragment& sum : sums) {
      store(token, address, pair_from_floats<Element>(even_(sum.x, y_.alpha), odd_(sum.z, y_.alpha)));
      store(token + 1, address + y_.stride,
            pair_from_floats<Element>(even_(sum.y, y_.alpha), odd_(sum.w, y_.alpha)));
      token += octet_tokens;
      address += octet_tokens * y_.stride;
    }
  }

  const Destination& y_;
  ChannelEpilogue even_{};
  ChannelEpilogue odd_{};
  std::uint16_t* first_ = nullptr;
  /// Of the tokens from this lane's first on, how many each of its channels has.
  int even_tokens_ = 0;
  int odd_tokens_ = 0;
};

}  // namespace garfish::detail::gpu
