#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernels/conversion.cuh"
#include "cuda/kernels/params.hpp"
#include "cuda/ptx/control.cuh"

namespace garfish::detail::gpu {

/// A lane's view of one packed tile. Pairs from a record hold its even and its odd channel.
/// Steps are visited in order from 0, with `fetch` before each; they are compile-time constants once
/// unrolled.
template <class Format, class Element, int RecordSteps>
class TileReader {
 public:
  __device__ __forceinline__ void fetch(const PackedWeights& weights, const std::byte* tile, int step) {
    if (step % Format::chunk_steps == 0) {
      const auto* chunk = reinterpret_cast<const uint4*>(tile + step / Format::chunk_steps * chunk_bytes);
      const uint4 words = chunk[lane_index()];
      words_[0] = words.x;
      words_[1] = words.y;
      words_[2] = words.z;
      words_[3] = words.w;
    }
    if (step % RecordSteps == 0) {
      const std::byte* record = record_of(weights, tile, step);
      const std::byte* zeros = record + PackedLayout::record_scale_bytes;
      std::uint32_t points = Format::middle_code * 0x0101;
      if (weights.zero_kind == ZeroKind::point) points = channel_pair<std::uint16_t>(zeros);
      negated_zeros_ = Conversion<Format, Element>::negated_zeros(points);
      scales_ = channel_pair<std::uint32_t>(record);
      offsets_ = weights.zero_kind == ZeroKind::offset ? offsets(weights, tile, step) : 0;
    }
  }

  /// Exact, and still to be scaled.
  [[nodiscard]] __device__ __forceinline__ WeightFragment levels(int step) const {
    const std::uint32_t* words = words_ + step % Format::chunk_steps * Format::step_words;
    WeightFragment fragment{};
#pragma unroll
    for (int reg = 0; reg < step_registers; ++reg) {
      fragment.pairs[reg] = pair_add<Element>(Conversion<Format, Element>::biased(words, reg),
                                              pair_broadcast(negated_zeros_, reg % 2));
    }
    return fragment;
  }

  /// Scaled and offset, with one rounding.
  [[nodiscard]] __device__ __forceinline__ WeightFragment rounded_weights(int step) const {
    WeightFragment fragment = levels(step);
#pragma unroll
    for (int reg = 0; reg < step_registers; ++reg) {
      fragment.pairs[reg] = pair_fma<Element>(fragment.pairs[reg], pair_broadcast(scales_, reg % 2),
                                              pair_broadcast(offsets_, reg % 2));
    }
    return fragment;
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t scales() const { return scales_; }

  static __device__ __forceinline__ std::uint32_t offsets(const PackedWeights& weights, const std::byte* tile,
                                                          int step) {
    return channel_pair<std::uint32_t>(record_of(weights, tile, step) + PackedLayout::record_scale_bytes);
  }

 private:
  static __device__ __forceinline__ const std::byte* record_of(const PackedWeights& weights,
                                                               const std::byte* tile, int step) {
    const int record = step == 0 ? 0 : step >> weights.record_step_shift;
    return tile + Format::tile_code_bytes + record * weights.record_bytes;
  }

  template <class Pair>
  static __device__ __forceinline__ Pair channel_pair(const std::byte* values) {
    return reinterpret_cast<const Pair*>(values)[lane_index() / 4];
  }

  std::uint32_t words_[chunk_words] = {};
  std::uint32_t negated_zeros_ = 0;
  std::uint32_t scales_ = 0;
  std::uint32_t offsets_ = 0;
};

}  // namespace garfish::detail::gpu
