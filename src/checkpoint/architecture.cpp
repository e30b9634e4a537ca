#include "checkpoint/architecture.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "checkpoint/names.hpp"

namespace garfish::detail {
namespace {

bool has_name_of_conv1d(std::string_view layer) {
  return last_part(layer).starts_with("c_") || last_part(layer) == "q_attn";
}

/// Whether a dense matrix with such a name is one of a Conv1D, by its bias. Absent if that does not tell.
std::optional<bool> shows_conv1d(const StoredTensor& tensor, const TensorMap& tensors) {
  const std::string_view layer = parent_of(tensor.name);
  if (!is_weight_matrix(tensor) || !has_name_of_conv1d(layer) || tensor.element_bits() <= 8 ||
      tensor.shape[0] == tensor.shape[1])
    return std::nullopt;
  const StoredTensor* bias = tensors.find(concat(layer, ".bias"));
  if (bias == nullptr) return std::nullopt;
  return bias->shape == Shape{tensor.shape[1]};
}

/// Whether this type of model has Conv1D layers. That decides for files whose dense layers are all square,
/// where shapes cannot tell.
bool is_type_with_conv1d(std::string_view model_type) {
  return is_among(model_type, {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"});
}

}  // namespace

bool is_weight_matrix(const TensorHeader& tensor) {
  return tensor.shape.size() == 2 && tensor.name.ends_with(".weight");
}

bool is_embedding(std::string_view layer) {
  const std::string_view part = own_name(layer);
  return !is_head(layer) && (part.find("embed") != std::string_view::npos || part.ends_with("emb") ||
                             is_among(part, {"wte", "wpe", "shared", "relative_attention_bias", "codebook"}));
}

bool is_norm(std::string_view layer) {
  return last_part(layer).ends_with("norm");
}

bool is_router(std::string_view layer) {
  const auto routes = [](std::string_view part) {
    return part.ends_with("router") || is_among(part, {"gate", "shared_expert_gate"});
  };
  return routes(last_part(layer)) || std::ranges::any_of(parts_of(parent_of(layer)), routes);
}

bool is_head(std::string_view layer) {
  return is_among(last_part(layer), {usual_head_name, "embed_out", "vocab_projector"}) ||
         layer == "proj_out" || layer.ends_with("predictions.decoder") || layer.ends_with("lm_head.decoder");
}

std::set<std::string, std::less<>> model_types_in(const Json& config) {
  std::set<std::string, std::less<>> types;
  for (std::vector pending{config}; !pending.empty();) {
    const Json section = pending.back();
    pending.pop_back();
    if (!section.is_present() || !section.raw().is_object()) continue;
    if (section["model_type"].is_string()) types.insert(section["model_type"].choice());
    for (const auto& [key, member] : section.members()) pending.push_back(member);
  }
  return types;
}

Conv1dLayers::Conv1dLayers(const Json& config, const TensorMap& tensors)
    : exist_(std::ranges::any_of(model_types_in(config), is_type_with_conv1d) ||
             config["quantization_config"][conv1d_setting].boolean_or(false)) {
  for (const auto& [name, tensor] : tensors.entries()) {
    const std::optional<bool> is_conv1d = shows_conv1d(tensor, tensors);
    if (is_conv1d == true) exist_ = true;
    if (is_conv1d == false) plain_lists_.emplace(list_of_blocks(parent_of(name)).value_or(""));
  }
}

bool Conv1dLayers::has(std::string_view layer) const {
  return exist_ && has_name_of_conv1d(layer) && !plain_lists_.contains(list_of_blocks(layer).value_or(""));
}

}  // namespace garfish::detail
