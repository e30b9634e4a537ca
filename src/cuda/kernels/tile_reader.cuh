#pragma once

#include <cstddef>

#include "cuda/kernels/params.hpp"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/warp.cuh"

namespace garfish::detail::gpu {

/// The byte offsets of a lane's own values within a chunk of codes, and within a record.
struct LaneOffsets {
  int codes = keep_in_register(lane_index() * chunk_words * 4);
  int scale_pair = keep_in_register(lane_index() / 4 * 4);
  int byte_pair = keep_in_register(lane_index() / 4 * 2);
};

struct TileAddress {
  const std::byte* data;
  const float* scales;  ///< Only for FP8 weights that have tile scales.
};

/// Converts a lane's part of a tile into 16-bit fragments. Each format specializes it. Two scales in one
/// register belong to the lane's even and its odd channel.
///
/// For each step in order from 0, call `fetch(weights, lane, tile, step)` and then `rounded_weights(step)`.
/// Once the caller's loop is unrolled, the step's place within its box is a compile-time constant, but the
/// box need not be.
template <class Format, class Element, RecordKind Records>
class TileReader;

/// A lane's codes for the steps of one chunk.
class Chunk {
 public:
  __device__ __forceinline__ void fetch(const std::byte* tile, const LaneOffsets& lane, int chunk) {
    const auto loaded = load<uint4>(tile + chunk * chunk_bytes + lane.codes);
    words_[0] = loaded.x;
    words_[1] = loaded.y;
    words_[2] = loaded.z;
    words_[3] = loaded.w;
  }

  template <class Format>
  [[nodiscard]] __device__ __forceinline__ const std::uint32_t* words_of(int step) const {
    return words_ + step % Format::chunk_steps * Format::step_words;
  }

 private:
  std::uint32_t words_[chunk_words] = {};
};

/// The fragment whose register `reg` is `pair_at(reg)`.
template <class PairAt>
__device__ __forceinline__ WeightFragment make_fragment(const PairAt& pair_at) {
  return {{pair_at(0), pair_at(1), pair_at(2), pair_at(3)}};
}

/// Each weight times its channel's factor, plus its channel's addend.
template <class Element>
__device__ __forceinline__ WeightFragment multiply_add(const WeightFragment& weights, std::uint32_t factors,
                                                       std::uint32_t addends) {
  return make_fragment([&](int reg) {
    return pair_fma<Element>(weights.pairs[reg], pair_broadcast(factors, reg % 2),
                             pair_broadcast(addends, reg % 2));
  });
}

template <class Element>
__device__ __forceinline__ WeightFragment multiply(const WeightFragment& weights, std::uint32_t factors) {
  return make_fragment(
      [&](int reg) { return pair_multiply<Element>(weights.pairs[reg], pair_broadcast(factors, reg % 2)); });
}

}  // namespace garfish::detail::gpu
