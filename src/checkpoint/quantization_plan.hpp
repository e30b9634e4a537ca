#pragma once

#include <vector>

#include "garfish/model.hpp"

namespace garfish::detail {

/// Gives a scheme to each layer that `choose_layers` has left without a note, or says why none fits. Throws
/// if that leaves nothing to quantize, or if it would tell a module's experts apart.
std::vector<LayerReport> plan_quantization(std::vector<LayerReport> layers,
                                           const QuantizeModelOptions& options);

}  // namespace garfish::detail
