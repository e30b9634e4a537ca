#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/kernels/finishing.cuh"
#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/push.cuh"
#include "cuda/kernels/shared_memory.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace garfish::detail::gpu {

/// Starts copying the `ChannelEpilogue`s of up to four tiles of a patch to shared memory. Reading them only
/// when the sums are ready would add the latency of DRAM to the end of the kernel.
__device__ __forceinline__ void prefetch_epilogues(const PackedWeights& weights, const SharedMemory& shared,
                                                   const Patch& patch, IndexRange tiles) {
  const int pair = tiles.begin * tile_channel_pairs + lane_index();
  copy_16_async_if(lane_index() < tiles.count * tile_channel_pairs,
                   shared_address(shared.epilogue_pairs() + pair),
                   weights.epilogues + patch.channel_tiles.begin * tile_channels + pair * 2);
}

/// The `TokenFactors` of a patch, spread over a warp's lanes. `SourceOf` gives the row of x for a token of
/// the patch.
template <int Tokens, class SourceOf>
class WarpTokenFactors {
 public:
  /// Call this once the kernel before has finished.
  __device__ __forceinline__ WarpTokenFactors(const TokenFactors& factors, const Patch& patch,
                                              const SourceOf& source_of)
      : factors_(factors), patch_(patch), source_of_(source_of) {
    if (loads_early && factors.exist()) load();
  }

  template <int Tiles, int Octets>
  __device__ __forceinline__ void apply(Accumulator (&accumulators)[Tiles][Octets]) {
    if (!factors_.exist()) return;
    if (!loads_early) load();
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
      const float held = held_[octet * octet_tokens / warp_lanes];
      const int holder = octet * octet_tokens % warp_lanes + lane_index() % 4 * 2;
      const float2 pair{__shfl_sync(all_lanes, held, holder), __shfl_sync(all_lanes, held, holder + 1)};
#pragma unroll
      for (auto& of_tile : accumulators) scale_tokens(of_tile[octet], pair);
    }
  }

 private:
  /// With few tokens, the latency of loading the factors after the main loop would show. With many, there are
  /// no registers to hold them during it.
  static constexpr bool loads_early = Tokens <= warp_lanes;

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int first = 0; first < Tokens; first += warp_lanes) {
      held_[first / warp_lanes] =
          factors_(source_of_(std::min(first + lane_index(), patch_.tokens.count - 1)));
    }
  }

  const TokenFactors& factors_;
  const Patch& patch_;
  const SourceOf& source_of_;
  float held_[ceil_div(Tokens, warp_lanes)] = {};
};

/// Rounds a lane's outputs, and packs the two channels of each token into one word.
template <class Element, int Octets>
__device__ __forceinline__ void round_pairs(std::uint32_t (&pairs)[2 * Octets], const LaneOutputs& lane,
                                            float alpha, const Accumulator (&accumulators)[Octets]) {
#pragma unroll
  for (int octet = 0; octet < Octets; ++octet) {
    const Accumulator outputs = lane.outputs(accumulators[octet], alpha);
    pairs[2 * octet] = pair_from_floats<Element>(outputs.x, outputs.z);
    pairs[2 * octet + 1] = pair_from_floats<Element>(outputs.y, outputs.w);
  }
}

/// The epilogue for `StorePath::sigmoid_gate`. `token` is the accumulators' first token, counted from the
/// start of the patch.
template <class Element, int Octets>
__device__ __forceinline__ void store_gated(const Destination& y, const LaneOutputs& lane, int token,
                                            const Accumulator (&accumulators)[Octets]) {
  std::uint32_t two_tokens = 0;
  lane.column(y, lane.pair, token)
      .for_each<2 * Octets>(
          static_cast<std::uint16_t*>(y.data), y.stride, [&](int index, bool exists, std::uint16_t* to) {
            if (index % 2 == 0) {
              const Accumulator outputs = lane.outputs(accumulators[index / 2], y.alpha);
              two_tokens = pair_from_floats<Element>(y.finish.sigmoid_gate(outputs.x, outputs.z),
                                                     y.finish.sigmoid_gate(outputs.y, outputs.w));
            }
            store_if(exists, to, static_cast<std::uint16_t>(two_tokens >> index % 2 * 16));
          });
}

/// Turns a lane's accumulators for one tile of a patch into outputs, and stores them.
template <class Element>
class TileWriter {
 public:
  __device__ __forceinline__ TileWriter(const Destination& y, const SharedMemory& shared, const Patch& patch,
                                        int tile)
      : y_(y),
        receivers_(y, shared, (patch.channel_tiles.begin + tile) * tile_channels),
        lane_(shared.epilogue_pairs(), patch, tile) {}

  /// Stores the accumulators of consecutive octets, from `first_octet` on.
  template <int Octets>
  __device__ __forceinline__ void store(int first_octet, const Accumulator (&accumulators)[Octets]) const {
    const int token = first_octet * octet_tokens;
    if (y_.exchange.ranks != 0 || y_.path == StorePath::pairs) {
      store_pairs(token, accumulators);
    } else if (y_.path == StorePath::sigmoid_gate) {
      store_gated<Element>(y_, lane_, token, accumulators);
    } else {
      finish_and_store<Element>(y_, lane_, token, accumulators);
    }
  }

 private:
  template <int Octets>
  __device__ __forceinline__ void store_pairs(int token, const Accumulator (&accumulators)[Octets]) const {
    std::uint32_t pairs[2 * Octets];
    round_pairs<Element>(pairs, lane_, y_.alpha, accumulators);
    const LaneColumn column = lane_.column(y_, 2 * lane_.pair, token);
    if (y_.exchange.ranks == 0) {
      add_residual_and_store<Element, std::uint16_t>(y_, column, pairs);
    } else if (receivers_.exist()) {
      Receivers receivers = receivers_;
#pragma unroll 1
      do {
        column.for_each<2 * Octets>(receivers.data(), y_.stride,
                                    [&](int index, bool exists, std::uint16_t* to) {
                                      post_if(exists, reinterpret_cast<std::uint32_t*>(to), pairs[index]);
                                    });
      } while (Octets <= most_broadcast_tokens / octet_tokens && receivers.advance());
    }
  }

  const Destination& y_;
  Receivers receivers_;
  LaneOutputs lane_;
};

}  // namespace garfish::detail::gpu
