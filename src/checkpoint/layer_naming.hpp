#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "files/json.hpp"

// A config names layers as the code that its producer ran on does, and that need not be as the file does.

namespace garfish::detail {

/// The name without the parents that differ between a file, transformers and vLLM. It is "layers.0" for both
/// "language_model.model.layers.0" and "model.language_model.layers.0".
std::string_view without_wrappers(std::string_view name);

class LayerNaming {
 public:
  LayerNaming() = default;
  explicit LayerNaming(const Json& config);

  /// What a config may call a layer of the file. Its own name comes first.
  [[nodiscard]] std::vector<std::string> spellings(const std::string& layer) const;

 private:
  bool is_multimodal_ = false;  ///< Or it is the language model of such a model.
};

/// The names of what a layer with these spellings is a part of: the layer that servers join it into, or for
/// an expert's matrix that projection of all experts, and then their module.
std::vector<std::string> enclosing_names(const std::vector<std::string>& spellings);

}  // namespace garfish::detail
