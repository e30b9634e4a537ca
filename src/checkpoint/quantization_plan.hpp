#pragma once

#include <vector>

#include "checkpoint/architecture.hpp"
#include "checkpoint/safetensors.hpp"
#include "garfish/model.hpp"

namespace garfish::detail {

/// Decides the scheme of every 2-D tensor, or why it has none, from the headers alone. Throws if that
/// leaves nothing to quantize, if a pattern matches no layer, or if it would tell a module's experts apart.
/// Those have a layer for each matrix.
std::vector<LayerReport> plan_quantization(const TensorMap& tensors, const Architecture& architecture,
                                           const QuantizeModelOptions& options);

}  // namespace garfish::detail
