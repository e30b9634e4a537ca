#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "formats/tile.hpp"
#include "weights/layout.hpp"

// What the executor and the vector code agree on.

namespace garfish::detail::cpu {

/// The most tokens that one pass over the weights serves.
inline constexpr int most_slab_tokens = 96;

/// One tile of weights times some panels of tokens.
struct TileProduct {
  const PackedLayout* layout;
  const std::byte* tile;
  const std::byte* upcoming_tile;  ///< To be prefetched.
  const float* scales;             ///< Of the channels of an FP8 tile, or null if their factors hold them.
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
  int (*input_at)(int position);  ///< The order in which it takes a tile's inputs.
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
