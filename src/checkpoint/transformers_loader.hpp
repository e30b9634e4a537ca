#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/stored_model.hpp"
#include "garfish/model.hpp"

// Where transformers' own loader finds no place for a quantized layer, it only warns, and leaves the layer
// with random weights. So a config either leads it the way that works, or stops it.
//
// By default it matches the config's targets to its own names for the modules, which may not be the file's.
// With "dequantize" it needs no names, but takes all layers but the experts to have one scheme, and never
// rounds activations.
//
// Either way, it decodes whatever it stacks, joins or transposes while loading, experts or not, by the first
// group whose targets mention "experts". It then drops zero points, and unless that group is of FP8 also any
// tensor that is dense.

namespace garfish::detail {

struct TransformersRoute {
  bool dequantizes = false;
  std::optional<Scheme> experts_scheme = {};  ///< That of the only group that may mention experts.
  bool needs_fp8_group = false;  ///< One of no layers that mentions experts, to let dense tensors through.
  std::string refusal = {};      ///< Why neither way would give the right model, if that is so.
};

TransformersRoute route_for_transformers(const StoredModel& model, const std::vector<LayerReport>& layers);

}  // namespace garfish::detail
