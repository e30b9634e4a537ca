#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "checkpoint/safetensors.hpp"
#include "files/json.hpp"

// Files often hold more than the model needs. Nothing about such tensors is an error.

namespace garfish::detail {

/// The parts of a model that its forward pass does not run.
class UnusedParts {
 public:
  explicit UnusedParts(const Json& config);

  /// Whether a tensor or module is of a block that drafts tokens for speculative decoding, or computes keys
  /// or values in a block that takes them from another's cache.
  [[nodiscard]] bool has(std::string_view name) const;
  /// Whether it is of a head that has no weights in the file, since it takes those of the embedding.
  [[nodiscard]] bool is_of_tied_head(std::string_view name, const TensorMap& tensors) const;

 private:
  std::optional<std::int64_t> blocks_;
  std::int64_t blocks_sharing_cache_ = 0;  ///< They are the last ones.
  bool may_tie_head_ = true;
};

/// Whether this names a scale or zero point by which attention or its cache would be rounded.
bool is_attention_scale(std::string_view tensor);
/// The same for a layer's inputs or outputs, or for a range that calibration has measured.
bool is_activation_scale(std::string_view tensor);
/// Whether it is one of those, and so means nothing unless a config asks for that rounding. A scale for each
/// input or output does not count, since it may be a factor that the layer needs.
bool is_leftover_scale(std::string_view tensor, const Shape& shape);

/// Whether this names a mask or a table of positions, which old models stored and new code computes.
bool is_computed_buffer(std::string_view tensor);

}  // namespace garfish::detail
