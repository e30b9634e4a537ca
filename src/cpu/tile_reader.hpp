#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/kernel.hpp"
#include "formats/integer.hpp"

// Vector code, compiled once for each instruction set. `Isa` gives the vector types `Floats` and `Words`, of
// `lanes` elements, and the few operations that the compiler's own operators lack.

namespace garfish::detail::cpu {

template <class Vector>
[[gnu::always_inline]] inline Vector load_vector(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
[[gnu::always_inline]] inline void store_vector(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

/// Turns a tile's codes into weights in f32, exactly but for the one rounding that adds an offset.
/// With `FineGroups`, the words of one vector belong to several groups.
template <class Isa, class Format, bool FineGroups, bool HasOffsets>
class TileReader {
 public:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

  /// Kernels take a tile's inputs in the order in which masks peel them off a pair's words: by chunk, half of
  /// the word, field of the half, and word. Activations are staged in that order, so no weight is ever
  /// shuffled.
  static constexpr int input_at(int position) {
    constexpr int channel_fields = fields / 2;
    const int word = position % pair_words;
    const int field = position / pair_words % channel_fields;
    const int half = position / pair_words / channel_fields % 2;
    const int chunk = position / pair_words / channel_fields / 2;
    const int lane_word = chunk * chunk_words + word % chunk_words;
    return position_of({.lane = word / chunk_words,
                        .step = lane_word / Format::step_words,
                        .reg = lane_word % Format::step_words * fields + 2 * field,
                        .half = half})
        .input;
  }

  [[gnu::always_inline]] explicit TileReader(const TileProduct& product)
      : tile_(product.tile), upcoming_(product.upcoming_tile), records_(product.layout->tile_records) {
    const PackedLayout& layout = *product.layout;
    const DType dtype = layout.spec.activation_dtype;
    for (int record = 0; record < records_; ++record) {
      const int start = Format::tile_code_bytes + record * layout.record_bytes;
      __builtin_prefetch(upcoming_ + start);
      const std::byte* zeros = tile_ + start + PackedLayout::record_scale_bytes;
      for (int channel = 0; channel < tile_channels; channel += Isa::lanes) {
        const std::ptrdiff_t place = channel * std::ptrdiff_t{sizeof(Half)};
        const Floats scales = Isa::widen(tile_ + start + place, dtype) * Format::code_unit(dtype);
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

  /// Calls `use(parity, turn, position, weights)` for each vector of channels 2 * pair + parity, where
  /// `position` is that of `input_at`, and `turn` alternates between 0 and 1 for each channel.
  template <class Use>
  [[gnu::always_inline]] void read_pair(int pair, Use& use) const {
#pragma GCC unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const int start = chunk * chunk_bytes + pair * pair_words * 4;
      __builtin_prefetch(upcoming_ + start);
      const Factors factors = factors_of(pair, chunk);
#pragma GCC unroll 4
      for (int word = 0; word < pair_words; word += Isa::lanes) {
        const auto words = load_vector<Words>(tile_ + start + word * std::ptrdiff_t{4});
#pragma GCC unroll 8
        for (int index = 0; index < 2 * fields; ++index) {
          const int field = index % fields;
          const Floats weights = weights_in(index < fields ? words : words >> 16, field, factors);
          use(index % 2, index / 2 % 2, (chunk * fields + index / 2) * pair_words + word, weights);
        }
      }
    }
  }

 private:
  /// A pair of channels has this many adjacent words in each chunk of a tile.
  static constexpr int pair_words = chunk_bytes / 4 / (tile_channels / 2);
  static constexpr int chunks = Format::tile_code_bytes / chunk_bytes;
  static constexpr int fields = Format::word_registers;  ///< In each half of a word. Channels alternate.
  static constexpr auto middle_code = static_cast<float>(Format::middle_code);

  using Table = std::array<std::array<float, tile_channels>, tile_steps>;

  struct Factors {
    std::array<Floats, fields> scales;
    std::array<Floats, 2> addends;
  };

  /// Codes are masked out where they lie, which saves a shift, and the scale makes up for their place.
  static constexpr float place_value(int field) { return static_cast<float>(1 << field * Format::bits); }

  [[nodiscard, gnu::always_inline]] Factors factors_of(int pair, int chunk) const {
    Factors factors;
#pragma GCC unroll 4
    for (int field = 0; field < fields; ++field) {
      factors.scales[field] = look_up(scales_[field / 2], 2 * pair + field % 2, chunk);
    }
    factors.addends = {look_up(addends_, 2 * pair, chunk), look_up(addends_, 2 * pair + 1, chunk)};
    return factors;
  }

  [[nodiscard, gnu::always_inline]] Floats look_up(const Table& table, int channel, int chunk) const {
    std::array<float, chunk_words> values{};
#pragma GCC unroll 4
    for (int word = 0; word < chunk_words; ++word) {
      const unsigned step = chunk * Format::chunk_steps + (FineGroups ? word / Format::step_words : 0);
      values[word] = table[step * records_ / tile_steps][channel];
    }
    return FineGroups ? Isa::repeat(values[0], values[1], values[2], values[3]) : Isa::splat(values[0]);
  }

  [[gnu::always_inline]] static Floats weights_in(Words words, int field, const Factors& factors) {
    const auto mask = static_cast<std::int32_t>(Format::max_code << field * Format::bits);
    const Floats codes = __builtin_convertvector(words & mask, Floats);
    // Zero times scale is exact, so it can be subtracted afterwards. Folded into an offset, it would not be.
    const Floats levels = HasOffsets ? codes - middle_code * place_value(field) : codes;
    return Isa::multiply_add(levels, factors.scales[field], factors.addends[field % 2]);
  }

  const std::byte* tile_;
  const std::byte* upcoming_;
  int records_;
  alignas(Floats) std::array<Table, fields / 2> scales_;  ///< For each of a channel's fields.
  alignas(Floats) Table addends_;                         ///< Offsets, or else minus zero times scale.
};

}  // namespace garfish::detail::cpu
