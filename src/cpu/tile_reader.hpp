#pragma once

#include <cstddef>

#include "cpu/kernel.hpp"
#include "cpu/vectors.hpp"

namespace garfish::detail::cpu {

/// Walks the words of a tile, which `Decoder` turns into weights in f32.
template <class Isa, class Decoder>
class TileReader {
 public:
  /// Kernels take a tile's inputs in the order in which masks peel them off a pair's words: by chunk, half of
  /// the word, field of the half, and word. Panels hold the activations in that order, so no weight is ever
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
      : tile_(product.tile), upcoming_(product.upcoming_tile), decoder_(product) {}

  /// Calls `use(parity, turn, position, weights)` for each vector of channels 2 * pair + parity, where
  /// `position` is that of `input_at`, and `turn` alternates between 0 and 1 for each channel.
  template <class Use>
  [[gnu::always_inline]] void read_pair(int pair, Use& use) const {
#pragma GCC unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const int start = chunk * chunk_bytes + pair * pair_words * 4;
      __builtin_prefetch(upcoming_ + start);
      const auto factors = decoder_.factors_of(pair, chunk);
#pragma GCC unroll 4
      for (int word = 0; word < pair_words; word += Isa::lanes) {
        const auto words = load_vector<typename Isa::Words>(tile_ + start + word * std::ptrdiff_t{4});
#pragma GCC unroll 8
        for (int index = 0; index < 2 * fields; ++index) {
          use(index % 2, index / 2 % 2, (chunk * fields + index / 2) * pair_words + word,
              Decoder::weights_in(words, index / fields, index % fields, factors));
        }
      }
    }
  }

 private:
  using Format = typename Decoder::Format;

  /// A pair of channels has this many adjacent words in each chunk of a tile.
  static constexpr int pair_words = chunk_bytes / 4 / (tile_channels / 2);
  static constexpr int chunks = Format::tile_code_bytes / chunk_bytes;
  static constexpr int fields = 16 / Format::bits;  ///< In each half of a word. Channels alternate.

  const std::byte* tile_;
  const std::byte* upcoming_;
  Decoder decoder_;
};

}  // namespace garfish::detail::cpu
