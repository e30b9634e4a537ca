#pragma once

#include <cstdint>
#include <optional>

#include "files/json.hpp"
#include "garfish/activation.hpp"
#include "garfish/expert_weights.hpp"

// Neither the tensors nor `hidden_act` tell what a model's experts compute, so that is known from its type.

namespace garfish::detail {

/// How a family's own files arrange experts that are stacked in one tensor.
enum class StackOrder : std::uint8_t {
  plain,        ///< [E,N,K], where the gate's outputs come before those of the up projection.
  transposed,   ///< [E,K,N]
  alternating,  ///< Transposed too, with the gate's outputs at even places and the others at odd ones.
};

/// What a config says of all its layers of experts.
struct ExpertFamily {
  Mixture mixture;
  std::optional<Gate> gate;  ///< Absent if the experts have none.
  StackOrder stack_order = StackOrder::plain;
  /// The setting that gives the width of an expert's input. It may be absent.
  Json hidden_size;

  /// Refuses a type of model that it does not know, by name.
  static ExpertFamily of(const Json& config);
};

}  // namespace garfish::detail
