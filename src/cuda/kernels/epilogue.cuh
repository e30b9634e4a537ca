#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/push.cuh"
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

/// The `TokenFactors` of a patch, spread over a warp's lanes.
template <int Tokens>
class WarpTokenFactors {
 public:
  /// Call this once the kernel before has finished.
  __device__ __forceinline__ WarpTokenFactors(const TokenFactors& factors, const Patch& patch)
      : factors_(factors), patch_(patch) {
    if (loads_early && factors.exist()) load();
  }

  template <int Tiles, int Octets>
  __device__ __forceinline__ void apply(SumFragment (&sums)[Tiles][Octets]) {
    if (!factors_.exist()) return;
    if (!loads_early) load();
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
      const float held = held_[octet * octet_tokens / warp_lanes];
      const int holder = octet * octet_tokens % warp_lanes + lane_index() % 4 * 2;
      const float2 pair{__shfl_sync(all_lanes, held, holder), __shfl_sync(all_lanes, held, holder + 1)};
#pragma unroll
      for (auto& tile_sums : sums) scale_tokens(tile_sums[octet], pair);
    }
  }

 private:
  /// Short kernels cannot afford to wait for them at the end, and wide ones lack the registers to hold them.
  static constexpr bool loads_early = Tokens <= warp_lanes;

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int first = 0; first < Tokens; first += warp_lanes) {
      held_[first / warp_lanes] =
          factors_(patch_.tokens.begin + std::min(first + lane_index(), patch_.tokens.count - 1));
    }
  }

  const TokenFactors& factors_;
  const Patch& patch_;
  float held_[ceil_div(Tokens, warp_lanes)] = {};
};

/// Finishes a lane's sums for one tile of a patch, and stores them.
template <class Element>
class TileWriter {
 public:
  __device__ __forceinline__ TileWriter(const Destination& y, const SharedMemory& shared, const Patch& patch,
                                        int tile)
      : y_(y), receivers_(y, shared, (patch.channel_tiles.begin + tile) * tile_channels) {
    const int pair = tile * tile_channel_pairs + lane_index() / 4;
    const float4 epilogues = shared.epilogue_pairs()[pair];
    even_ = {epilogues.x, epilogues.y};
    odd_ = {epilogues.z, epilogues.w};
    const int channel = patch.channel_tiles.begin * tile_channels + pair * 2;
    const int token = lane_index() % 4 * 2;
    first_ = (patch.tokens.begin + token) * y.stride + channel;
    even_tokens_ = channel < y.channels && receivers_.exist() ? patch.tokens.count - token : 0;
    odd_tokens_ = channel + 1 < y.channels ? even_tokens_ : 0;
  }

  /// Stores consecutive octets.
  template <int Octets>
  __device__ __forceinline__ void store(int first_octet, const SumFragment (&sums)[Octets]) const {
    if (y_.exchange.ranks != 0) {
      Receivers receivers = receivers_;
#pragma unroll 1
      do {
        for_each_token(receivers.data(), first_octet, sums,
                       [this](int token, std::uint16_t* address, std::uint32_t pair) {
                         post_if(token < even_tokens_, reinterpret_cast<std::uint32_t*>(address), pair);
                       });
      } while (Octets <= most_broadcast_tokens / octet_tokens && receivers.advance());
    } else if (y_.takes_pairs) {
      for_each_token(y_.data, first_octet, sums,
                     [this](int token, std::uint16_t* address, std::uint32_t pair) {
                       store_if(token < even_tokens_, reinterpret_cast<std::uint32_t*>(address), pair);
                     });
    } else {
      for_each_token(y_.data, first_octet, sums,
                     [this](int token, std::uint16_t* address, std::uint32_t pair) {
                       store_if(token < even_tokens_, address, static_cast<std::uint16_t>(pair));
                       store_if(token < odd_tokens_, address + 1, static_cast<std::uint16_t>(pair >> 16));
                     });
    }
  }

 private:
  template <int Octets, class Store>
  __device__ __forceinline__ void for_each_token(std::uint16_t* data, int first_octet,
                                                 const SumFragment (&sums)[Octets],
                                                 const Store& store) const {
    int token = first_octet * octet_tokens;
    std::uint16_t* address = data + first_ + token * y_.stride;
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
  Receivers receivers_;
  ChannelEpilogue even_{};
  ChannelEpilogue odd_{};
  std::int64_t first_ = 0;
  /// Of the tokens from this lane's first on, how many each of its channels has.
  int even_tokens_ = 0;
  int odd_tokens_ = 0;
};

}  // namespace garfish::detail::gpu
