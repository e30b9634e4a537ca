#pragma once

#include <string>
#include <vector>

#include "checkpoint/stored_model.hpp"

namespace garfish::detail {

/// A dense model's modules of experts, by whether Garfish knows their formula and layout.
struct ExpertModules {
  /// Throws if a module of a known kind does not fit the config, or if there are too many experts.
  explicit ExpertModules(const StoredModel& model);

  std::vector<std::string> known;
  std::vector<std::string> unknown;
};

/// A dense model's tensors, in which these of its modules of experts have a layer for each gate, up and down
/// projection, as quantized checkpoints do. Throws if such a module does not fit the config.
TensorMap with_experts_unstacked(const StoredModel& model, const std::vector<std::string>& modules);

}  // namespace garfish::detail
