#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernels/conversion.cuh"
#include "cuda/kernels/tile_reader.cuh"

namespace garfish::detail::gpu {

template <int Bits, class Element, RecordKind Records>
class TileReader<IntegerFormat<Bits>, Element, Records> {
 public:
  __device__ __forceinline__ void fetch(const PackedWeights& weights, const LaneOffsets& lane,
                                        TileAddress tile, int step) {
    if (step % Format::chunk_steps == 0) chunk_.fetch(tile.data, lane, step / Format::chunk_steps);
    if (step % Records.steps == 0) {
      const std::byte* record =
          tile.data + (step == 0 ? Format::tile_code_bytes : weights.record_offsets[step]);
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
      return multiply_add<Element>(tiny_codes(step), pair_multiply<Element>(scales_, Convert::magnifiers),
                                   pair_multiply<Element>(scales_, negated_zeros_));
    } else {
      const WeightFragment levels =
          multiply_add<Element>(tiny_codes(step), Convert::magnifiers, negated_zeros_);
      return multiply_add<Element>(levels, scales_, offsets_);
    }
  }

 private:
  using Format = IntegerFormat<Bits>;
  using Convert = Conversion<Format, Element>;

  [[nodiscard]] __device__ __forceinline__ WeightFragment tiny_codes(int step) const {
    return make_fragment([&](int reg) { return Convert::tiny_codes(chunk_.words_of<Format>(step), reg); });
  }

  Chunk chunk_;
  std::uint32_t negated_zeros_ = Convert::negated_middles;
  std::uint32_t scales_ = 0;
  std::uint32_t offsets_ = 0;
};

}  // namespace garfish::detail::gpu
