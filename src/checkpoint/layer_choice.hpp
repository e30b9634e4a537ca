#pragma once

#include <string>
#include <vector>

#include "checkpoint/safetensors.hpp"
#include "files/json.hpp"
#include "garfish/model.hpp"

namespace garfish::detail {

/// Lists every tensor of two or more dimensions, and a tied head if the options ask for it. Those that are to
/// stay dense have a note, and none has a scheme yet. Throws if a pattern or a name in the options has no
/// effect.
std::vector<LayerReport> choose_layers(const Json& config, const TensorMap& tensors,
                                       const std::vector<std::string>& unknown_experts,
                                       const QuantizeModelOptions& options);

}  // namespace garfish::detail
