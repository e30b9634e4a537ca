#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "garfish/activation.hpp"
#include "garfish/export.h"
#include "garfish/weights.hpp"

namespace garfish {

inline constexpr std::int32_t max_experts = 1024;
inline constexpr std::int32_t max_top_k = 16;

/// An MLP that takes H inputs to I and back.
struct Expert {
  Weights up;    ///< [2I,H] with a `Weights::gate`, or else [I,H].
  Weights down;  ///< [H,I]
};

/// Which experts a layer holds, and how it mixes them.
struct Mixture {
  std::int32_t experts = 0;  ///< The number in this layer: from 1 to `max_experts`.
  std::int32_t top_k = 0;    ///< Routes of each token: from 1 to `max_top_k`.
  /// Follows the up projection of experts that have no gate.
  Activation activation = Activation::none;
  /// A route's weight multiplies the expert's input, as in Llama 4, and not its output.
  bool weights_on_input = false;
  /// The id of this layer's first expert, where other ranks hold the rest.
  std::int32_t first_expert = 0;
  /// The experts of all ranks together, or 0 if this layer has them all. It only guides the choice of
  /// tactics.
  std::int32_t all_experts = 0;

  friend constexpr bool operator==(const Mixture&, const Mixture&) = default;
};

/// The experts of one layer. They are read one at a time, so that no more than that need be in memory.
struct GARFISH_API ExpertWeights {
  Mixture mixture;
  /// Takes an index from 0 to `Mixture::experts` - 1. Every expert has the `LayerSpec`s of the first.
  std::function<Expert(std::int32_t index)> expert;

  /// Holds these experts, and counts them in `Mixture::experts`.
  static ExpertWeights of(std::vector<Expert> experts, const Mixture& mixture);
};

}  // namespace garfish
