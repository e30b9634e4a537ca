#pragma once

#include <string>
#include <vector>

#include "checkpoint/stored_model.hpp"
#include "garfish/model.hpp"

// Where transformers' own loader finds no place for a quantized layer, it only warns, and leaves the layer
// with random weights. So a config either leads it the way that works, or stops it.
//
// By default it matches the config's targets to its own names for the modules, which may not be the file's.
// With "dequantize" it needs no names, but takes all layers to have one scheme, and never rounds activations.

namespace garfish::detail {

struct TransformersRoute {
  bool dequantizes = false;
  std::string refusal = {};  ///< Why neither way would give the right model, if that is so.
};

/// `schemes` has those of all the layers.
TransformersRoute route_for_transformers(const StoredModel& model, const std::vector<LayerReport>& layers,
                                         const std::vector<Scheme>& schemes);

}  // namespace garfish::detail
