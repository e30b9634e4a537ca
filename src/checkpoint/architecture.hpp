#pragma once

#include <set>
#include <string>
#include <string_view>

#include "checkpoint/safetensors.hpp"
#include "files/json.hpp"

// A file does not say what kind of module each matrix belongs to, so that is known from names and shapes.

namespace garfish::detail {

/// The usual name of a language model's head. A head that is tied to the embedding has no tensor.
inline constexpr const char* usual_head_name = "lm_head";
/// A member of `quantization_config` that is true if the model has Conv1D layers, as their shapes may no
/// longer show.
inline constexpr const char* conv1d_setting = "has_conv1d";

/// Whether this is a 2-D tensor named "LAYER.weight".
bool is_weight_matrix(const TensorHeader& tensor);
bool is_embedding(std::string_view layer);
/// A norm over heads and their channels has a matrix as its weight.
bool is_norm(std::string_view layer);
/// Whether a layer chooses among experts, or weights the shared one.
bool is_router(std::string_view layer);
bool is_head(std::string_view layer);

/// The `model_type` of a config and those of all its sections.
std::set<std::string, std::less<>> model_types_in(const Json& config);

/// The layers of GPT-2 and its kin, which are linear but store their dense weights as [K,N].
/// Other models give the same names to plain layers, and a square matrix alone does not tell which it is.
class Conv1dLayers {
 public:
  Conv1dLayers(const Json& config, const TensorMap& tensors);

  [[nodiscard]] bool has(std::string_view layer) const;

 private:
  bool exist_;
  std::set<std::string, std::less<>> plain_lists_;  ///< Of blocks whose layers of these names are plain.
};

}  // namespace garfish::detail
