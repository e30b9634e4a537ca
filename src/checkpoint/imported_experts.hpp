#pragma once

#include <functional>
#include <vector>

#include "checkpoint/expert_tensors.hpp"
#include "checkpoint/imported_layer.hpp"

namespace garfish::detail {

/// A module of experts whose tensors have been checked, and not yet read. Each projection is alike in all
/// experts, and each gate can be fused with its up projection.
struct ImportedExperts {
  /// Refuses a module that cannot be made so without changing a weight, and names the matrix that differs.
  ImportedExperts(ExpertTensors stored, ExpertFamily kind,
                  const std::function<ImportedLayer(LayerTensors&)>& import_matrix);

  ExpertTensors tensors;
  ExpertFamily family;
  /// For each expert, a layer for each of `ExpertTensors::projections`.
  std::vector<std::vector<ImportedLayer>> matrices;
};

}  // namespace garfish::detail
