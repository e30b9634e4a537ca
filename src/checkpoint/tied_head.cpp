#include "checkpoint/tied_head.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/architecture.hpp"
#include "checkpoint/names.hpp"

namespace garfish::detail {
namespace {

constexpr const char* tying = "tie_word_embeddings";

/// The embeddings of decoders that tie nothing else, with the names of their heads.
constexpr auto heads_of_embeddings = std::to_array<std::pair<const char*, const char*>>({
    {"model.embed_tokens.weight", "lm_head"},
    {"model.language_model.embed_tokens.weight", "lm_head"},
    {"model.text_model.embed_tokens.weight", "lm_head"},
    {"language_model.model.embed_tokens.weight", "language_model.lm_head"},
    {"backbone.embeddings.weight", "lm_head"},
    {"transformer.word_embeddings.weight", "lm_head"},
    {"transformer.wte.weight", "lm_head"},
    {"word_embeddings.weight", "lm_head"},
    {"wte.weight", "lm_head"},
    {"gpt_neox.embed_in.weight", "embed_out"},
});

bool is_known_untied(const Json& config) {
  return !config.backed_by(config["text_config"])[tying].boolean_or(true);
}

bool has_class_with_head(const Json& config) {
  return std::ranges::all_of(config["architectures"].elements(), [](const Json& element) {
    const std::string name = element.string();
    return name.ends_with("CausalLM") || name.ends_with("LMHeadModel") || name.ends_with("Generation");
  });
}

/// Zamba's setting also ties its blocks to each other.
std::optional<TiedHead> head_of_decoder(const Json& config, const TensorMap& tensors) {
  if (config["model_type"].choice_or("").starts_with("zamba")) return std::nullopt;
  for (const auto& [embedding, head] : heads_of_embeddings) {
    const StoredTensor* tensor = tensors.find(embedding);
    if (tensor != nullptr && is_weight_matrix(*tensor)) return TiedHead{head, embedding};
  }
  return std::nullopt;
}

}  // namespace

std::optional<TiedHead> find_tied_head(const Json& config, const TensorMap& tensors) {
  const bool has_head = std::ranges::any_of(tensors.entries(), [](const auto& entry) {
    return is_weight_matrix(entry.second) && is_head(parent_of(entry.first));
  });
  if (has_head || is_known_untied(config) || !has_class_with_head(config)) return std::nullopt;
  return head_of_decoder(config, tensors);
}

void check_may_untie(const Json& config, const TensorMap& tensors, const std::string& head) {
  if (is_known_untied(config) || head_of_decoder(config, tensors)) return;
  fail(ErrorCode::unsupported, "the head ", detail::quoted(head),
       " must stay dense, since the config may tie it to the embedding together with other layers");
}

bool is_quantized_head(const LayerReport& layer) {
  return layer.scheme && is_head(layer.name);
}

void untie_head(nlohmann::json& config) {
  config[tying] = false;
  if (const auto text = config.find("text_config"); text != config.end() && text->is_object())
    (*text)[tying] = false;
}

}  // namespace garfish::detail
