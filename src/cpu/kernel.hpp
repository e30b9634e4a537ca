#pragma once

#include <array>
#include <cstddef>
#include <string_view>
#include <vector>

#include "formats/tile.hpp"
#include "weights/layout.hpp"

// The interface between the executor and the vector code. A panel is the activations of a few tokens for one
// input tile, laid out as a kernel loads them.

namespace garfish::detail::cpu {

/// The most tokens that one pass over the weights serves.
inline constexpr int most_slab_tokens = 96;

/// One tile of weights times some panels of tokens.
struct TileProduct {
  const PackedLayout* layout;
  const std::byte* tile;
  const std::byte* upcoming_tile;  ///< To be prefetched.
  const float* scales;  ///< The scales of an FP8 tile's channels. Null if the channels' factors include them.
  int panels;
  const void* activations;  ///< [panel][position / adjacent_inputs][token][position % adjacent_inputs]
  float* sums;              ///< [panel][channel][token][strand], added to.
};

/// What a kernel changes in the thread that runs it, and must put back: the configuration of AMX.
using ThreadState = std::array<std::byte, 64>;

struct Kernel {
  std::string_view instruction_set;
  std::string_view loop;  ///< Such as "dot" or "block".
  int panel_tokens;
  DType operands = DType::f32;  ///< Of the activations in its panels: f32 or bf16.
  int adjacent_inputs;          ///< How many inputs of one token lie side by side in a panel.
  /// The partial sums that each output has: one for each lane if vectors run along the inputs, and 1 if they
  /// run along the tokens.
  int strands;
  int most_panels;
  /// The cost model, in cycles: for converting a tile, and for multiplying it by each panel.
  int tile_cycles;
  int panel_cycles;
  int (*input_at)(int position);  ///< The order in which it takes a tile's inputs.
  void (*accumulate)(const TileProduct& product);
  /// A thread calls these before and after any number of `accumulate`s.
  ThreadState (*enter)() = [] { return ThreadState{}; };
  void (*leave)(const ThreadState& before) = [](const ThreadState&) {};
};

struct InstructionSet {
  std::string_view name;
  std::vector<Kernel> (*kernels)(const PackedLayout& layout);
};

InstructionSet portable_instructions();
#ifdef __x86_64__
InstructionSet avx2_instructions();
InstructionSet avx512_instructions();
#endif

}  // namespace garfish::detail::cpu
