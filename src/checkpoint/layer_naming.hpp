#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/patterns.hpp"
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

  /// A layer's name in the file, and then those that transformers may give it.
  [[nodiscard]] std::vector<std::string> spellings(const std::string& layer) const;

 private:
  bool has_towers_ = false;
  bool is_from_multimodal_ = false;  ///< Whether it is the language model of a model with towers, alone.
};

/// The spellings, and then the same under every parent that is in use anywhere. These only serve to look up
/// exact names: a pattern for one part of a model might match them for a layer of another.
std::vector<std::string> under_any_parent(const std::vector<std::string>& spellings);

/// The names of what a layer with these spellings is a part of: the layer that servers join it into, or for
/// an expert's matrix that projection of all experts, and then their module.
std::vector<std::string> enclosing_names(const std::vector<std::string>& spellings);

/// The places of the patterns that match one of those names. A pattern such as ".*v_proj" also matches
/// "qkv_proj", but does not count for "q_proj", since it is meant for a sibling.
std::vector<std::size_t> matching_enclosing(const PatternList& patterns,
                                            const std::vector<std::string>& spellings);

}  // namespace garfish::detail
