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
      scales_ = load<std::uint32_t>(record + lane.scale_pair);
      if (Records == point_records || (Records.points && weights.zero_kind == ZeroKind::point)) {
        points_ = load<std::uint16_t>(zeros + lane.byte_pair);
        negated_zeros_ = Convert::negated_zeros(points_);
      }
      if (Records.offsets && weights.zero_kind == ZeroKind::offset)
        offsets_ = load<std::uint32_t>(zeros + lane.scale_pair);
    }
  }

  /// The step's weights with their scale and offset applied, rounded once.
  [[nodiscard]] __device__ __forceinline__ WeightFragment rounded_weights(int step) const {
    if constexpr (Records == symmetric_records && !is_half<Element>) {
      return in_one_step(tiny_codes(step), Convert::magnifiers, Convert::negated_middles);
    } else if constexpr (Records == point_records && Bits == 4 && !is_half<Element>) {
      const std::uint32_t word = *chunk_.words_of<Format>(step);
      const std::uint32_t bytes[] = {Convert::recentered(word, points_, 0),
                                     Convert::recentered(word, points_, 1)};
      return in_one_step(make_fragment([&](int reg) { return Convert::tiny_bytes(bytes[reg % 2], reg / 2); }),
                         Convert::byte_magnifiers, Convert::negated_centers);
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

  /// Converts and scales in a single FMA. Both constants are powers of two, so multiplying them by the scale
  /// is exact. Any other zero point would be rounded there, which would shift a whole group. Only bf16 can do
  /// this: in f16 the magnified scale would overflow.
  [[nodiscard]] __device__ __forceinline__ WeightFragment in_one_step(const WeightFragment& tiny,
                                                                      std::uint32_t magnifiers,
                                                                      std::uint32_t negated_zeros) const {
    return multiply_add<Element>(tiny, pair_multiply<Element>(scales_, magnifiers),
                                 pair_multiply<Element>(scales_, negated_zeros));
  }

  Chunk chunk_;
  std::uint32_t points_ = 0;
  std::uint32_t negated_zeros_ = Convert::negated_middles;
  std::uint32_t scales_ = 0;
  std::uint32_t offsets_ = 0;
};

}  // namespace garfish::detail::gpu
