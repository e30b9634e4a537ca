#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernels/conversion.cuh"
#include "cuda/kernels/params.hpp"
#include "cuda/ptx/control.cuh"
#include "cuda/ptx/mma.cuh"

namespace garfish::detail::gpu {

/// Where a lane's own values are within a chunk and a record.
struct LaneOffsets {
  int codes = keep_in_register(lane_index() * chunk_words * 4);
  int wide_pair = keep_in_register(lane_index() / 4 * 4);
  int byte_pair = keep_in_register(lane_index() / 4 * 2);
};

/// A lane's view of packed tiles. Pairs from a record hold its even and its odd channel. Each step is fetched
/// before it is read, in order from 0; steps are compile-time constants once their loop is unrolled.
template <class Format, class Element, RecordKind Records>
class TileReader {
 public:
  __device__ __forceinline__ void fetch(const PackedWeights& weights, const LaneOffsets& lane,
                                        const std::byte* tile, int step) {
    if (step % Format::chunk_steps == 0) {
      const auto words = load<uint4>(tile + step / Format::chunk_steps * chunk_bytes + lane.codes);
      words_[0] = words.x;
      words_[1] = words.y;
      words_[2] = words.z;
      words_[3] = words.w;
    }
    if (step % Records.steps == 0) {
      const std::byte* record = tile + (step == 0 ? Format::tile_code_bytes : weights.record_offsets[step]);
      const std::byte* zeros = record + PackedLayout::record_scale_bytes;
      scales_ = load<std::uint32_t>(record + lane.wide_pair);
      if constexpr (!Records.symmetric) {
        if (weights.zero_kind == ZeroKind::point) {
          negated_zeros_ = Convert::negated_zeros(load<std::uint16_t>(zeros + lane.byte_pair));
        }
        if (weights.zero_kind == ZeroKind::offset) offsets_ = load<std::uint32_t>(zeros + lane.wide_pair);
      }
    }
  }

  /// Scaled and offset, with one rounding.
  [[nodiscard]] __device__ __forceinline__ WeightFragment rounded_weights(int step) const {
    if constexpr (Records.symmetric && !is_half<Element>) {
      // Both constants are powers of two, so they take the scale without rounding, and one FMA does it all.
      // With any other zero point that would shift whole groups. In f16 the magnified scale would overflow.
      return multiply_add(tiny_codes(step), pair_multiply<Element>(scales_, Convert::magnifiers),
                          pair_multiply<Element>(scales_, negated_zeros_));
    } else {
      const WeightFragment levels = multiply_add(tiny_codes(step), Convert::magnifiers, negated_zeros_);
      return multiply_add(levels, scales_, offsets_);
    }
  }

 private:
  using Convert = Conversion<Format, Element>;

  [[nodiscard]] __device__ __forceinline__ WeightFragment tiny_codes(int step) const {
    WeightFragment fragment{};
#pragma unroll
    for (int reg = 0; reg < step_registers; ++reg) {
      fragment.pairs[reg] =
          Convert::tiny_codes(words_ + step % Format::chunk_steps * Format::step_words, reg);
    }
    return fragment;
  }

  /// Each weight times its channel's factor, plus its channel's addend.
  static __device__ __forceinline__ WeightFragment multiply_add(WeightFragment fragment,
                                                                std::uint32_t factors,
                                                                std::uint32_t addends) {
#pragma unroll
    for (int reg = 0; reg < step_registers; ++reg) {
      fragment.pairs[reg] = pair_fma<Element>(fragment.pairs[reg], pair_broadcast(factors, reg % 2),
                                              pair_broadcast(addends, reg % 2));
    }
    return fragment;
  }

  std::uint32_t words_[chunk_words] = {};
  std::uint32_t negated_zeros_ = Convert::negated_middles;
  std::uint32_t scales_ = 0;
  std::uint32_t offsets_ = 0;
};

}  // namespace garfish::detail::gpu
