#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "formats/tile.hpp"
#include "weights/layout.hpp"

// What the executor and the vector code agree on.

namespace garfish::detail::cpu {

/// A pair of channels has this many adjacent words in each chunk of a tile.
inline constexpr int pair_words = chunk_bytes / 4 / (tile_channels / 2);

/// Kernels take a tile's inputs in the order in which masks peel them off a pair's words: by chunk, half of
/// the word, field of the half, and word. Activations are staged in that order, so no weight is ever
/// shuffled.
template <class Format>
constexpr int input_at(int position) {
  constexpr int channel_fields = Format::word_registers / 2;
  const int word = position % pair_words;
  const int field = position / pair_words % channel_fields;
  const int half = position / pair_words / channel_fields % 2;
  const int chunk = position / pair_words / channel_fields / 2;
  const int lane_word = chunk * chunk_words + word % chunk_words;
  return position_of({.lane = word / chunk_words,
                      .step = lane_word / Format::step_words,
                      .reg = lane_word % Format::step_words * Format::word_registers + 2 * field,
                      .half = half})
      .input;
}

/// One tile of weights times some panels of tokens.
struct TileProduct {
  const PackedLayout* layout;
  const std::byte* tile;
  const std::byte* upcoming_tile;  ///< To be prefetched.
  int panels;
  const float* activations;  ///< [panel][position / strands][token][strand]
  float* sums;               ///< [panel][channel][token][strand], added to.
};

struct Kernel {
  std::string_view instruction_set;
  int panel_tokens;
  /// Interleaved partial sums of an output: the lanes of a vector if it runs along the inputs, and 1 if it
  /// runs along the tokens.
  int strands;
  int most_panels;
  /// The cost model, in cycles: for each tile, and for each panel that it meets.
  int tile_cycles;
  int panel_cycles;
  void (*accumulate)(const TileProduct& product);
};

struct InstructionSet {
  std::string_view name;
  std::vector<Kernel> (*kernels)(const PackedLayout& layout);
};

InstructionSet portable_instructions();
#ifdef __x86_64__
InstructionSet avx2_instructions();
#endif

}  // namespace garfish::detail::cpu
