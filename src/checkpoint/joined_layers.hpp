#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "garfish/model.hpp"

// Servers join the layers that take the same input, such as q, k and v, into one. It has a name of its own,
// one scheme, and one scale for the whole tensor where the scheme has such a scale.

namespace garfish::detail {

/// Layers that vLLM or SGLang is known to join.
struct JoinedLayer {
  std::vector<std::string> names;    ///< All that servers call the result.
  std::vector<std::size_t> members;  ///< Places among the model's layers. There are at least two.
};

std::vector<JoinedLayer> joined_layers(const std::vector<LayerReport>& layers);

/// Divides the places of the layers into sets that a server might join, whatever their names. vLLM also finds
/// such layers by tracing a model's code.
std::vector<std::vector<std::size_t>> joinable_sets(const std::vector<LayerReport>& layers);

}  // namespace garfish::detail
