#pragma once

#include <span>
#include <string>
#include <string_view>

#include "checkpoint/safetensors.hpp"
#include "files/json.hpp"

// A file does not say which of its matrices belong to linear layers, so that is known from their names.

namespace garfish::detail {

/// The usual name of a language model's head. A head that is tied to the embedding has no tensor.
inline constexpr const char* usual_head_name = "lm_head";

/// Refuses models built on Conv1D, and mixtures of experts of unknown types.
void check_supported_architecture(const Json& config);

/// Refuses to quantize a layer that transformers gives another name within its block. No pattern in a config
/// would find it there, so it would load with random weights.
void check_keeps_its_name(const Json& config, const std::string& layer);

class Architecture {
 public:
  explicit Architecture(const Json& config);

  [[nodiscard]] const std::string& model_type() const { return model_type_; }
  [[nodiscard]] bool is_recognized() const { return !block_layers_.empty(); }
  /// Whether this is a linear layer of one of the transformer's blocks.
  [[nodiscard]] bool is_block_layer(const std::string& layer) const;

 private:
  std::string model_type_;
  std::string_view base_name_;  ///< The part, such as "model", that starts names only in a model with a head.
  std::span<const std::string_view> block_layers_;
};

/// Whether this is a 2-D tensor named "LAYER.weight".
bool is_weight_matrix(const TensorHeader& tensor);
bool is_embedding(std::string_view layer);
/// Whether a layer of a mixture of experts chooses among them, or weights the shared one.
bool is_router(std::string_view layer);
bool is_head(std::string_view layer);

}  // namespace garfish::detail
