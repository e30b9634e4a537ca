#include "checkpoint/unused_parts.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "checkpoint/architecture.hpp"
#include "checkpoint/layer_naming.hpp"
#include "checkpoint/names.hpp"

namespace garfish::detail {
namespace {

/// Absent outside the blocks of the language model.
std::optional<std::int64_t> block_number(const std::vector<std::string_view>& parts) {
  std::int64_t number = 0;
  if (parts.size() < 2 || parts[0] != "layers" || !is_number(parts[1]) ||
      std::from_chars(parts[1].begin(), parts[1].end(), number).ec != std::errc())
    return std::nullopt;
  return number;
}

}  // namespace

UnusedParts::UnusedParts(const Json& config) {
  const Json section = config["text_config"].backed_by(config);
  const Json blocks = section["num_hidden_layers"];
  const Json sharing = section["num_kv_shared_layers"];
  if (blocks.is_integer() && blocks.integer() > 0) blocks_ = blocks.integer();
  if (sharing.is_integer()) blocks_sharing_cache_ = sharing.integer();
  // Older versions of transformers leave the setting out where it is true.
  may_tie_head_ = section["tie_word_embeddings"].choice_or("true") == "true";
}

bool UnusedParts::has(std::string_view name) const {
  const std::vector<std::string_view> parts = parts_of(without_wrappers(name));
  if (std::ranges::any_of(parts,
                          [](std::string_view part) { return part == "mtp" || part.starts_with("mtp_"); }))
    return true;
  const std::optional<std::int64_t> block = block_number(parts);
  if (!block || !blocks_) return false;
  // DeepSeek and GLM number their draft blocks on from the last one that the config counts.
  if (*block >= *blocks_) return true;
  return *blocks_ - *block <= blocks_sharing_cache_ && parts.size() > 3 && parts[2] == "self_attn" &&
         is_among(parts[3], {"k_proj", "v_proj", "k_norm", "v_norm"});
}

bool UnusedParts::is_of_tied_head(std::string_view name, const TensorMap& tensors) const {
  const std::string_view head = last_part(name) == usual_head_name ? name : parent_of(name);
  const auto is_stored = [&](const char* part) { return tensors.find(concat(head, part)) != nullptr; };
  return may_tie_head_ && last_part(head) == usual_head_name && last_part(name) != "bias" &&
         std::ranges::none_of(std::array{".weight", ".weight_packed", ".qweight"}, is_stored);
}

bool is_attention_scale(std::string_view tensor) {
  const std::string_view part = last_part(tensor);
  const std::string_view parent = last_part(parent_of(tensor));
  // Some vision models have parameters of their own by these names, but not under a projection.
  if (is_among(part, {"k_bias", "v_bias"})) return parent.ends_with("_proj");
  return is_among(part, {"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "prob_output_scale",
                         "q_zero_point", "k_zero_point", "v_zero_point"}) ||
         (part == "scale" && is_among(parent, {"k_cache", "v_cache"}));
}

bool is_activation_scale(std::string_view tensor) {
  return is_among(last_part(tensor), {"input_scale", "input_zero_point", "input_global_scale",
                                      "activation_scale", "output_scale", "output_zero_point", "_amax"});
}

bool is_leftover_scale(std::string_view tensor, const Shape& shape) {
  const bool is_scalar = std::ranges::all_of(shape, [](std::int64_t size) { return size <= 1; });
  return is_attention_scale(tensor) || last_part(tensor) == "_amax" ||
         (is_scalar && is_activation_scale(tensor));
}

bool is_computed_buffer(std::string_view tensor) {
  const std::string_view part = last_part(tensor);
  if (part == "bias") return is_among(last_part(parent_of(tensor)), {"attn", "attention", "crossattention"});
  return is_among(part,
                  {"masked_bias", "causal_mask", "position_ids", "inv_freq", "cos_cached", "sin_cached"});
}

}  // namespace garfish::detail
