#pragma once

#include <concepts>
#include <cstdint>

#include "cuda/kernels/tile_reader.cuh"
#include "formats/fp4.hpp"

namespace garfish::detail::gpu {

/// Converts e2m1 by moving its bits so that its exponent becomes the low bits of a 16-bit float's exponent.
/// That keeps the value up to a power of two, for which the scale compensates. Code times scale is exact.
template <std::derived_from<Fp4Codes> Format, class Element, RecordKind Records>
class TileReader<Format, Element, Records> {
 public:
  __device__ __forceinline__ void fetch(const PackedWeights& /*weights*/, const LaneOffsets& lane,
                                        TileAddress tile, int step) {
    if (step % Format::chunk_steps == 0) chunk_.fetch(tile.data, lane, step / Format::chunk_steps);
    if (step % record_steps == 0) {
      const int record = Format::tile_code_bytes + step / record_steps * PackedLayout::record_scale_bytes;
      record_ = load<std::uint32_t>(tile.data + record + lane.scale_pair);
    }
  }

  [[nodiscard]] __device__ __forceinline__ WeightFragment rounded_weights(int step) const {
    const std::uint32_t word = *chunk_.words_of<Format>(step);
    return multiply<Element>(make_fragment([word](int reg) { return tiny_codes(word, reg); }), scales(step));
  }

 private:
  static constexpr int record_steps = Format::record_inputs / step_inputs;

  static __device__ __forceinline__ std::uint32_t tiny_codes(std::uint32_t word, int reg) {
    constexpr int magnitude_place = is_half<Element> ? 9 : 6;
    constexpr std::uint32_t signs = 0x80008000;
    constexpr std::uint32_t magnitudes = 0x00070007U << magnitude_place;
    const int sign_shift = 15 - Format::sign_position(reg);
    const int shift = magnitude_place - Format::magnitude_position(reg);
    if (shift == sign_shift) return word << shift & (signs | magnitudes);
    if (shift >= sign_shift + 3) {
      // One multiplication does both shifts. Its other products fall outside the mask, and carry nothing in.
      const std::uint32_t own = word & (signs >> sign_shift | magnitudes >> shift);
      return own * ((1U << shift) + (1U << sign_shift)) & (signs | magnitudes);
    }
    return (word << sign_shift & signs) | (word >> -shift & magnitudes);
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t scales(int step) const {
    if constexpr (std::same_as<Format, Mxfp4>) {
      return record_;
    } else if constexpr (is_half<Element>) {
      return (step % 2 == 0 ? record_ << 7 : record_ >> 1) & 0x7F807F80;
    } else {
      // These exponent bits add 224. Subtracting them again only matters to a scale of zero, since others are
      // at least 2^13 times as large.
      const std::uint32_t raised =
          and_or(step % 2 == 0 ? record_ << 4 : record_ >> 4, 0x0FF00FF0, 0x70007000);
      return pair_fma<Element>(raised, pair_of_powers<Element>(0, 0), 0xF000F000);
    }
  }

  Chunk chunk_;
  std::uint32_t record_ = 0;
};

}  // namespace garfish::detail::gpu
