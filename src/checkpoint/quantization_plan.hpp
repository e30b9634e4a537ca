#pragma once

#include <vector>

#include "checkpoint/architecture.hpp"
#include "checkpoint/safetensors.hpp"
#include "garfish/model.hpp"

namespace garfish::detail {

/// Decides the scheme of every 2-D tensor, or why it has none, from the headers alone. Throws if that
/// leaves nothing to quantize, or if a pattern matches no layer.
std::vector<LayerReport> plan_quantization(const TensorMap& tensors, const Architecture& architecture,
                                           const QuantizeModelOptions& options);

}  // namespace garfish::detail
