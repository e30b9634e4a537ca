#include "checkpoint/layer_rule.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "checkpoint/architecture.hpp"
#include "checkpoint/names.hpp"

namespace garfish::detail {
namespace {

/// What only knowing the type of model can tell.
struct Exception {
  std::string_view model_type;
  const char* layers;  ///< A glob.
  std::string_view reason;
};

constexpr auto exceptions = std::to_array<Exception>({
    // vLLM reorders the outputs of q and k, but not their zero points.
    {"llama4", "*.self_attn.*", "vLLM would misread it"},
    {"llama4_text", "*.self_attn.*", "vLLM would misread it"},
    {"deepseek_ocr2", "*.qwen2_model.*", "tower"},
    {"gpt_oss", "*.self_attn.*", "dense in gpt-oss's own format"},
    {"param2moe", "*.query_key_value", "transformers splits it"},
    {"sarvam_moe", "*.query_key_value", "transformers splits it"},
});

/// A layer whose parent uses its `weight` in place of calling it, known by a sibling that only such a parent
/// has.
struct DirectRead {
  const char* layers;  ///< A glob for the last part.
  std::string_view sibling;
};

constexpr auto direct_reads = std::to_array<DirectRead>({
    {"out_proj", "D"},                        // Mamba
    {"x_proj", "D"},                          // Mamba
    {"dt_proj", "D"},                         // Mamba
    {"out_proj", "in_proj_weight"},           // torch.nn.MultiheadAttention
    {"*_proj", "gru_rel_pos_linear.weight"},  // WavLM
    {"*", "query_key.weight"},                // Reformer
    {"*_coefs", "correct_output_scale"},      // Gemma 3n
    {"wo_a", "wo_b.weight"},                  // DeepSeek-V4
    {"o_a_proj", "o_b_proj.weight"},          // The same, in transformers' names
});

bool has_word(std::string_view name, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words_of(name), [&](const std::string& word) { return is_among(word, words); });
}

/// Whether these blocks encode or produce something other than the language model's text, or connect that to
/// it.
bool is_tower(std::string_view list) {
  return has_word(list, {"vision",    "visual",    "vit",       "image",  "video",   "sam",     "audio",
                         "speech",    "codec",     "tokenizer", "talker", "wav",     "protein", "perception",
                         "projector", "connector", "resampler", "merger", "qformer", "aligner"});
}

/// These have a few outputs that steer a block: they save next to nothing, and errors in them spread.
bool is_small_gate(std::string_view layer) {
  return is_among(last_part(layer), {"in_proj_a", "in_proj_b", "in_proj_ba", "a_proj", "b_proj"}) ||
         has_word(layer, {"indexer", "compressor", "preact", "hyper", "layernorm"});
}

constexpr std::string_view other_tensors_reason = "has more than a weight and a bias";

/// Those of a module inside it count too, such as an adapter or a norm. A quantized layer has no place for
/// any.
bool has_other_tensors(const TensorMap& tensors, const std::string& layer) {
  return std::ranges::any_of(tensors.under(layer), [&](const auto& entry) {
    return !is_among(std::string_view(entry.first).substr(layer.size()), {".weight", ".bias"});
  });
}

bool has_blocks_outside_towers(const TensorMap& tensors) {
  return std::ranges::any_of(tensors.entries(), [](const auto& entry) {
    const std::optional<std::string_view> list = list_of_blocks(parent_of(entry.first));
    return is_weight_matrix(entry.second) && list && !is_tower(*list);
  });
}

}  // namespace

LayerRule::LayerRule(const Json& config, const TensorMap& tensors)
    : tensors_(&tensors),
      model_types_(model_types_in(config)),
      has_experts_(std::ranges::any_of(
          tensors.entries(), [](const auto& entry) { return has_word(entry.first, {"experts", "moe"}); })),
      has_blocks_outside_towers_(has_blocks_outside_towers(tensors)) {}

Verdict LayerRule::judge(const std::string& layer) const {
  using enum Verdict::Choice;
  if (is_head(layer))
    return has_other_tensors(*tensors_, layer) ? Verdict{never, other_tensors_reason}
                                               : Verdict{by_name, "head"};
  if (const std::string_view reason = reason_not_linear(layer); !reason.empty()) return {never, reason};
  const std::optional<std::string_view> list = list_of_blocks(layer);
  if (has_blocks_outside_towers_ && is_tower(list.value_or(parent_of(layer)))) return {on_request, "tower"};
  if (!list) return {on_request, "outside the blocks"};
  const std::string_view reason = reason_to_spare(layer);
  return {reason.empty() ? quantize : on_request, reason};
}

std::string_view LayerRule::reason_not_linear(const std::string& layer) const {
  if (is_embedding(layer)) return "embedding";
  if (is_norm(layer)) return "norm";
  // Without experts, a "gate" is that of a feed-forward block.
  if (is_router(layer) && (has_experts_ || has_word(layer, {"router"}))) return "router";
  return has_other_tensors(*tensors_, layer) ? other_tensors_reason : "";
}

std::string_view LayerRule::reason_to_spare(const std::string& layer) const {
  if (has_word(layer, {"mtp"}) || last_part(layer) == "eh_proj") return "only drafts tokens";
  for (const Exception& exception : exceptions) {
    if (model_types_.contains(exception.model_type) && matches_glob(exception.layers, layer))
      return exception.reason;
  }
  if (is_read_by_parent(layer)) return "its parent reads its weight";
  if (is_small_gate(layer)) return "small gate";
  return is_projection(layer) ? "" : "may not be linear; if it is, pass --include";
}

bool LayerRule::is_read_by_parent(std::string_view layer) const {
  return std::ranges::any_of(direct_reads, [&](const DirectRead& read) {
    return matches_glob(read.layers, std::string(last_part(layer))) &&
           tensors_->find(concat(parent_of(layer), ".", read.sibling)) != nullptr;
  });
}

bool LayerRule::is_projection(const std::string& layer) const {
  // No table that is looked up has a bias.
  return tensors_->find(layer + ".bias") != nullptr ||
         has_word(
             own_name(layer),
             {"proj",  "projection", "linear", "lin", "dense", "fc", "ff", "ffn", "mlp",  "up",        "down",
              "gate",  "out",        "output", "q",   "k",     "v",  "o",  "kv",  "qkv",  "query",     "key",
              "value", "w",          "wi",     "wo",  "wq",    "wk", "wv", "wkv", "wqkv", "receptance"});
}

}  // namespace garfish::detail
