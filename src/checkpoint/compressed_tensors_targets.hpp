#pragma once

#include <string>
#include <vector>

#include "garfish/model.hpp"

// The patterns by which a config tells readers which layers are quantized.
//
// A reader matches them to its own modules, not to the file's tensors, and a layer that they miss gets random
// weights or fails to load. Readers put a list of blocks under other parents: the
// "language_model.model.layers" of a file is "model.language_model.layers" in transformers. So a pattern
// takes any start, and then the list, the block's number and the rest of the name. Servers also join layers,
// and their names for those are listed.

namespace garfish::detail::compressed_tensors {

struct TargetLists {
  std::vector<std::vector<std::string>> targets;  ///< For each scheme.
  std::vector<std::string> ignore;
};

/// `schemes` has those of all the layers. Throws if readers could not tell two layers of different kinds
/// apart.
TargetLists target_lists(const std::vector<LayerReport>& layers, const std::vector<Scheme>& schemes);

}  // namespace garfish::detail::compressed_tensors
