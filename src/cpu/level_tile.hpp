#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "cpu/kernel.hpp"
#include "cpu/vectors.hpp"

namespace garfish::detail::cpu {

/// A tile of 4-bit codes as their levels, code minus zero, which are exact in bf16. Scales are kept apart in
/// f32, for the sums of whole groups, so no weight is rounded.
template <class Isa>
class LevelTile {
 public:
  /// A quarter of the inputs lies in one group, and a channel's share of it fills a vector with pairs of
  /// bf16.
  static constexpr int quarters = 4;
  static constexpr int quarter_inputs = tile_inputs / quarters;
  static constexpr int quarter_pairs = quarter_inputs / 2;
  static_assert(quarter_pairs == Isa::lanes);

  /// The order in which `convert` leaves the inputs, as `TileReader::input_at` is for its kernels.
  static constexpr int input_at(int position) {
    const int word = position % quarter_inputs / 2;
    return position_of({.lane = word / chunk_words,
                        .step = position / quarter_inputs * 2 + word % 2,
                        .reg = word % chunk_words / 2 * 2,
                        .half = position % 2})
        .input;
  }

  [[gnu::always_inline]] explicit LevelTile(const TileProduct& product)
      : groups_(product.layout->tile_records) {
    const PackedLayout& layout = *product.layout;
    std::array<const std::byte*, quarters> zeros{};
    for (int quarter = 0; quarter < quarters; ++quarter) {
      const int record = Int4::tile_code_bytes + group_of(quarter) * layout.record_bytes;
      __builtin_prefetch(product.upcoming_tile + record);
      store_vector(&scales_[group_of(quarter)],
                   Isa::widen(product.tile + record, DType::bf16) * layout.code_unit);
      zeros[quarter] = layout.spec.scheme.zero_kind == ZeroKind::point
                           ? product.tile + record + PackedLayout::record_scale_bytes
                           : middle_codes.data();
    }
    for (int quarter = 0; quarter < quarters; quarter += 2) {
      for (int pair = 0; pair < tile_channels / 2; ++pair) {
        const std::size_t start = std::size_t{chunk_bytes} * quarter / 2 + pair * sizeof(Words);
        __builtin_prefetch(product.upcoming_tile + start);
        const auto words = load_vector<Words>(product.tile + start);
        convert(Isa::template repeat_half<0>(words), quarter, pair, zeros[quarter]);
        convert(Isa::template repeat_half<1>(words), quarter + 1, pair, zeros[quarter + 1]);
      }
    }
  }

  [[nodiscard]] int groups() const { return groups_; }
  [[nodiscard]] int group_of(int quarter) const { return quarter * groups_ / quarters; }

  /// As [channel][pair].
  [[nodiscard]] const std::int32_t* levels(int quarter) const { return levels_[quarter].data(); }

  /// Scales a group's sums, which have a lane for each token, and adds them to those of a panel.
  [[gnu::always_inline]] void add_scaled(int group,
                                         const std::array<typename Isa::Floats, tile_channels>& sums,
                                         float* totals) const {
#pragma GCC unroll 16
    for (int channel = 0; channel < tile_channels; ++channel, totals += Isa::lanes) {
      store_vector(totals, Isa::multiply_add(sums[channel], Isa::splat(scales_[group][channel]),
                                             load_vector<typename Isa::Floats>(totals)));
    }
  }

 private:
  using Words = typename Isa::Words;

  static constexpr int codes = Int4::max_code + 1;

  static constexpr auto middle_codes = [] {
    std::array<std::byte, tile_channels> zeros{};
    zeros.fill(std::byte{Int4::middle_code});
    return zeros;
  }();

  /// For each zero point, the level of each code. Each table holds its 16 entries twice, since the look-up
  /// reads five bits, and the fifth belongs to the next code.
  alignas(Words) static constexpr auto level_tables = [] {
    std::array<std::array<std::uint16_t, std::size_t{2} * codes>, codes> tables{};
    for (int zero = 0; zero < codes; ++zero) {
      for (int index = 0; index < 2 * codes; ++index) {
        const auto level = static_cast<float>(index % codes - zero);
        tables[zero][index] = static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(level) >> 16);
      }
    }
    return tables;
  }();

  /// `words` has each word of the quarter twice. A channel has two fields in each half of a word, and takes
  /// the first from one copy and the second from the other.
  [[gnu::always_inline]] void convert(Words words, int quarter, int pair, const std::byte* zeros) {
    const Words fields{0, 0, 2, 2, 0, 0, 2, 2, 0, 0, 2, 2, 0, 0, 2, 2};
#pragma GCC unroll 2
    for (int parity = 0; parity < 2; ++parity) {
      const int channel = 2 * pair + parity;
      // A zero point out of range makes the channel's factor NaN, and is stored as it came.
      const auto table = load_vector<Words>(&level_tables[std::to_integer<unsigned>(zeros[channel]) % codes]);
      store_vector(&levels_[quarter][std::size_t{quarter_pairs} * channel],
                   Isa::look_up_halves(table, words >> (fields + parity) * Int4::bits));
    }
  }

  alignas(Words)
      std::array<std::array<std::int32_t, std::size_t{tile_channels} * quarter_pairs>, quarters> levels_;
  alignas(Words) std::array<std::array<float, tile_channels>, quarters> scales_;  ///< By group.
  int groups_;
};

}  // namespace garfish::detail::cpu
