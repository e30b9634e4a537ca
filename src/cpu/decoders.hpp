#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/kernel.hpp"
#include "cpu/vectors.hpp"

// A decoder converts a tile's codes to f32. Its constructor reads the tile's records. `factors_of` gives the
// scales and zeros for one chunk of a channel pair. `weights_in` uses those to decode one field (a code's
// bits) from the low or the high half of each word in a vector.

namespace garfish::detail::cpu {

/// A value for each record or step of a tile, and each channel.
using RecordTable = std::array<std::array<float, tile_channels>, tile_steps>;

/// Exact but for the one rounding that adds an offset. With `FineGroups`, the words of one vector belong to
/// several groups.
template <class Isa, class IntegerCodes, bool FineGroups, bool HasOffsets>
class IntegerDecoder {
 public:
  using Format = IntegerCodes;
  using Floats = typename Isa::Floats;

  static constexpr int fields = Format::word_registers;

  struct Factors {
    std::array<Floats, fields> scales;
    std::array<Floats, 2> addends;
  };

  [[gnu::always_inline]] explicit IntegerDecoder(const TileProduct& product)
      : records_(product.layout->tile_records) {
    const PackedLayout& layout = *product.layout;
    const DType dtype = layout.spec.activation_dtype;
    for (int record = 0; record < records_; ++record) {
      const int start = Format::tile_code_bytes + record * layout.record_bytes;
      __builtin_prefetch(product.upcoming_tile + start);
      const std::byte* zeros = product.tile + start + PackedLayout::record_scale_bytes;
      for (int channel = 0; channel < tile_channels; channel += Isa::lanes) {
        const std::ptrdiff_t place = channel * std::ptrdiff_t{sizeof(Half)};
        const Floats scales = Isa::widen(product.tile + start + place, dtype) * layout.code_unit;
        for (int field = 0; field < fields; field += 2) {
          const float even = 1 / place_value(field);
          const float odd = 1 / place_value(field + 1);
          store_vector(&scales_[field / 2][record][channel], scales * Isa::repeat(even, odd, even, odd));
        }
        if constexpr (HasOffsets) {
          store_vector(&addends_[record][channel], Isa::widen(zeros + place, dtype));
        } else {
          const bool has_points = layout.spec.scheme.zero_kind == ZeroKind::point;
          const Floats points = has_points ? Isa::widen_bytes(zeros + channel) : Isa::splat(middle_code);
          store_vector(&addends_[record][channel], -points * scales);
        }
      }
    }
  }

  [[nodiscard, gnu::always_inline]] Factors factors_of(int pair, int chunk) const {
    Factors factors;
#pragma GCC unroll 4
    for (int field = 0; field < fields; ++field) {
      factors.scales[field] = look_up(scales_[field / 2], 2 * pair + field % 2, chunk);
    }
    factors.addends = {look_up(addends_, 2 * pair, chunk), look_up(addends_, 2 * pair + 1, chunk)};
    return factors;
  }

  [[gnu::always_inline]] static Floats weights_in(typename Isa::Words words, int half, int field,
                                                  const Factors& factors) {
    const auto mask = static_cast<std::int32_t>(Format::max_code << field * Format::bits);
    const Floats codes = __builtin_convertvector(words >> 16 * half & mask, Floats);
    // The zero point times the scale is exact, so it can be subtracted after scaling. Folded into an offset
    // it would be rounded, so with offsets it is subtracted first.
    const Floats levels = HasOffsets ? codes - middle_code * place_value(field) : codes;
    return Isa::multiply_add(levels, factors.scales[field], factors.addends[field % 2]);
  }

 private:
  static constexpr auto middle_code = static_cast<float>(Format::middle_code);

  /// Codes are masked without being shifted down, which saves an instruction. The scale is divided by this to
  /// compensate.
  static constexpr float place_value(int field) { return static_cast<float>(1 << field * Format::bits); }

  [[nodiscard, gnu::always_inline]] Floats look_up(const RecordTable& table, int channel, int chunk) const {
    std::array<float, chunk_words> values{};
#pragma GCC unroll 4
    for (int word = 0; word < chunk_words; ++word) {
      const unsigned step = chunk * Format::chunk_steps + (FineGroups ? word / Format::step_words : 0);
      values[word] = table[step * records_ / tile_steps][channel];
    }
    return FineGroups ? Isa::repeat(values[0], values[1], values[2], values[3]) : Isa::splat(values[0]);
  }

  int records_;
  alignas(Floats) std::array<RecordTable, fields / 2> scales_;  ///< For each of a channel's fields.
  alignas(Floats) RecordTable addends_;                         ///< Offsets, or else minus zero times scale.
};

/// For 4-bit codes whose chunks lie in one group, where a vector has a lane for each code. It decodes those
/// sixteen once for a channel, and a weight then costs a shift and a permutation.
template <class Isa, bool HasOffsets>
class LookupDecoder {
 public:
  using Format = Int4;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Factors = std::array<Floats, 2>;  ///< The weight of each code, for each channel of a pair.

  [[gnu::always_inline]] explicit LookupDecoder(const TileProduct& product) : decoder_(product) {}

  [[nodiscard, gnu::always_inline]] Factors factors_of(int pair, int chunk) const {
    const Words codes = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x11;
    const auto factors = decoder_.factors_of(pair, chunk);
    return {Decoder::weights_in(codes, 0, 0, factors), Decoder::weights_in(codes, 0, 1, factors)};
  }

  [[gnu::always_inline]] static Floats weights_in(Words words, int half, int field, const Factors& weights) {
    return Isa::look_up(weights[field % 2], words >> (16 * half + field * Format::bits));
  }

 private:
  using Decoder = IntegerDecoder<Isa, Int4, /*FineGroups=*/false, HasOffsets>;

  Decoder decoder_;
};

/// For NVFP4 and MXFP4, which differ only in their records. Exact.
template <class Isa>
class Fp4Decoder {
 public:
  using Format = Fp4Codes;
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Factors = std::array<Floats, 2>;  ///< The scales of each channel of a pair.

  [[gnu::always_inline]] explicit Fp4Decoder(const TileProduct& product) {
    const PackedLayout& layout = *product.layout;
    for (int step = 0; step < tile_steps; step += 2) {
      const int start = Format::tile_code_bytes + step / 2 * PackedLayout::record_scale_bytes;
      __builtin_prefetch(product.upcoming_tile + start);
      for (int channel = 0; channel < tile_channels; channel += Isa::lanes) {
        const Factors scales = scales_at(product.tile + start + channel * std::ptrdiff_t{2}, layout);
        store_vector(&scales_[step][channel], scales[0]);
        store_vector(&scales_[step + 1][channel], scales[1]);
      }
    }
  }

  [[nodiscard, gnu::always_inline]] Factors factors_of(int pair, int chunk) const {
    return {look_up(2 * pair, chunk * Format::chunk_steps),
            look_up(2 * pair + 1, chunk * Format::chunk_steps)};
  }

  [[gnu::always_inline]] static Floats weights_in(Words words, int half, int field, const Factors& scales) {
    const Words signs = words << (31 - 16 * half - Format::sign_position(field)) & INT32_MIN;
    const Floats magnitudes = Isa::e2m1_magnitudes(words >> (16 * half + Format::magnitude_position(field)));
    return vector_cast<Floats>(vector_cast<Words>(magnitudes) | signs) * scales[field % 2];
  }

 private:
  /// The scales of a record's two steps, times the unit of the codes.
  [[gnu::always_inline]] static Factors scales_at(const std::byte* from, const PackedLayout& layout) {
    if (layout.spec.scheme.weight_type == WeightType::mxfp4) {
      const Floats scales = Isa::widen(from, layout.spec.activation_dtype) * layout.code_unit;
      return {scales, scales};
    }
    const auto pairs = vector_cast<Words>(Isa::widen(from, DType::bf16));
    return {nvfp4_scales(pairs >> 16 & 0xFF), nvfp4_scales(pairs >> 24 & 0xFF)};
  }

  /// `Nvfp4::load_scale` times `Nvfp4::weight_unit`. A byte is 0 or the top of a normal half.
  [[gnu::always_inline]] static Floats nvfp4_scales(Words bytes) {
    constexpr int rebias = (127 - 15 - 7) << 23;
    return vector_cast<Floats>(((bytes << 20) + rebias) & (bytes != 0)) * Nvfp4::weight_unit;
  }

  [[nodiscard, gnu::always_inline]] Floats look_up(int channel, int step) const {
    return Isa::repeat(scales_[step][channel], scales_[step + 1][channel], scales_[step + 2][channel],
                       scales_[step + 3][channel]);
  }

  alignas(Floats) RecordTable scales_;  ///< By step.
};

}  // namespace garfish::detail::cpu
