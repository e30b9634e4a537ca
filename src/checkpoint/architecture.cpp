#include "checkpoint/architecture.hpp"

#include <algorithm>
#include <array>

#include "checkpoint/expert_family.hpp"
#include "checkpoint/expert_names.hpp"
#include "checkpoint/names.hpp"

namespace garfish::detail {
namespace {

template <class... Texts>
constexpr auto list(Texts... texts) {
  return std::array{std::string_view(texts)...};
}

constexpr auto llama_layers = list("layers.*.self_attn.[qkvo]_proj", "layers.*.mlp.gate_proj",
                                   "layers.*.mlp.up_proj", "layers.*.mlp.down_proj");
/// Besides the routed experts, which every known type of mixture has quantized.
constexpr auto mixture_layers =
    list("layers.*.self_attn.[qkvo]_proj", "layers.*.self_attn.q_[ab]_proj", "layers.*.self_attn.kv_b_proj",
         "layers.*.self_attn.kv_a_proj_with_mqa", "layers.*.mlp.*gate_proj", "layers.*.mlp.*up_proj",
         "layers.*.mlp.*down_proj", "layers.*.shared_mlp.*put_linear");
/// vLLM reorders the outputs of Llama 4's q and k, but not their zero points, so its attention stays dense.
constexpr auto llama4_layers = list("layers.*.feed_forward.*gate_proj", "layers.*.feed_forward.*up_proj",
                                    "layers.*.feed_forward.*down_proj");
constexpr auto nemotron_layers =
    list("layers.*.mixer.[qkvo]_proj", "layers.*.mixer.*up_proj", "layers.*.mixer.*down_proj");
constexpr auto phi_layers =
    list("layers.*.self_attn.[qkv]_proj", "layers.*.self_attn.dense", "layers.*.mlp.fc[12]");
constexpr auto phi3_layers = list("layers.*.self_attn.qkv_proj", "layers.*.self_attn.o_proj",
                                  "layers.*.mlp.gate_up_proj", "layers.*.mlp.down_proj");
constexpr auto bert_layers = list("encoder.layer.*attention.self.query", "encoder.layer.*attention.self.key",
                                  "encoder.layer.*attention.self.value", "encoder.layer.*.dense");
constexpr auto t5_layers = list("*coder.block.*Attention.[qkvo]", "*coder.block.*.DenseReluDense.w[io]",
                                "*coder.block.*.DenseReluDense.wi_[01]");

constexpr std::string_view language_wrapper = "language_model";

struct KnownType {
  std::string_view model_type;
  std::string_view base_name;
  std::span<const std::string_view> block_layers;
};

constexpr auto known_types = std::to_array<KnownType>({
    {"llama", "model", llama_layers},
    {"mistral", "model", llama_layers},
    {"qwen2", "model", llama_layers},
    {"qwen3", "model", llama_layers},
    {"gemma", "model", llama_layers},
    {"gemma2", "model", llama_layers},
    {"gemma3_text", "model", llama_layers},
    {"phi", "model", phi_layers},
    {"phi3", "model", phi3_layers},
    {"bert", "bert", bert_layers},
    {"roberta", "roberta", bert_layers},
    {"xlm-roberta", "roberta", bert_layers},
    {"t5", "transformer", t5_layers},
    {"mt5", "transformer", t5_layers},
    {"deepseek_v2", "model", mixture_layers},
    {"deepseek_v3", "model", mixture_layers},
    {"glm4_moe", "model", mixture_layers},
    {"granitemoe", "model", mixture_layers},
    {"granitemoehybrid", "model", mixture_layers},
    {"granitemoeshared", "model", mixture_layers},
    {"kimi_k2", "model", mixture_layers},
    {"minimax_m2", "model", mixture_layers},
    {"mixtral", "model", mixture_layers},
    {"olmoe", "model", mixture_layers},
    {"qwen2_moe", "model", mixture_layers},
    {"qwen3_5_moe", "model", mixture_layers},
    {"qwen3_5_moe_text", "model", mixture_layers},
    {"qwen3_moe", "model", mixture_layers},
    {"qwen3_next", "model", mixture_layers},
    {"qwen3_vl_moe", "model", mixture_layers},
    {"llama4", "model", llama4_layers},
    {"llama4_text", "model", llama4_layers},
    {"nemotron_h", "backbone", nemotron_layers},
});

/// From the table of conversions in transformers 5.27.
constexpr auto types_with_renamed_layers = list(
    "altclip", "audio-spectrogram-transformer", "beit", "cohere_asr", "cohere_asr_v2", "conditional_detr",
    "cosmos3_edge", "cosmos3_omni", "d_fine", "deformable_detr", "deit", "detr", "dinov2",
    "dinov2_with_registers", "dory", "exaone", "gradium_phonon_tts", "grounding-dino", "gte", "hrm_text",
    "ijepa", "jina_embeddings_v3", "lfm3", "lw_detr", "mask2former", "maskformer", "mm-grounding-dino",
    "molmo2", "molmo2_text", "molmo3", "molmo3_text", "nomic_bert", "oneformer", "pixio", "pp_doclayout_v3",
    "pp_doclayout_v4", "radio", "rf_detr", "rt_detr", "rt_detr_v2", "sapiens2", "segformer", "swin",
    "timesfm2_5", "tipsv2", "tipsv2_text_model", "tipsv2_vision_model", "vit", "vit_mae", "vit_msn", "vivit");
constexpr auto types_with_renamed_vision_layers =
    list("hunyuan_vl", "hy_v4_vl", "qianfan_ocr", "unlimited_ocr");

bool is_among(std::string_view text, std::span<const std::string_view> texts) {
  return std::ranges::find(texts, text) != texts.end();
}

/// The layers that predict further tokens, which only speculative decoding loads.
bool is_in_draft_model(std::string_view layer) {
  return is_among("mtp", parts_of(layer));
}

bool uses_conv1d(const Json& config) {
  return is_among(config["model_type"].choice_or(""),
                  list("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"));
}

}  // namespace

void check_supported_architecture(const Json& config) {
  const std::string model_type = detail::quoted(config["model_type"].choice_or(""));
  if (uses_conv1d(config) || uses_conv1d(config["text_config"])) {
    fail(ErrorCode::unsupported, "the model type ", model_type,
         " is built on Conv1D layers, which store their weights transposed and are not supported");
  }
  check_known_if_mixture(config);
}

void check_keeps_its_name(const Json& config, const std::string& layer) {
  const auto renames = [](const Json& section) {
    return is_among(section["model_type"].choice_or(""), types_with_renamed_layers);
  };
  const std::string model_type = config["model_type"].choice_or("");
  const bool is_in_vision_tower = layer.find("vis") != std::string::npos;
  if (renames(config) || renames(config[is_in_vision_tower ? "vision_config" : "text_config"]) ||
      (is_in_vision_tower && is_among(model_type, types_with_renamed_vision_layers))) {
    fail(ErrorCode::unsupported, "transformers renames layers of a ", detail::quoted(model_type),
         " model such as ", detail::quoted(layer), ", and would load them with random weights; ",
         "leave them dense (--skip), or quantize the loaded model with garfish.torch.quantize_");
  }
}

Architecture::Architecture(const Json& config) : model_type_(config["model_type"].choice_or("")) {
  const auto* known = std::ranges::find(known_types, model_type_, &KnownType::model_type);
  if (known == known_types.end()) return;
  base_name_ = known->base_name;
  block_layers_ = known->block_layers;
}

bool Architecture::is_block_layer(const std::string& layer) const {
  if (ExpertMatrixName::of(layer)) return !is_in_draft_model(layer);
  std::string name = layer;
  // Multimodal models have the wrapper before or after the base.
  for (const std::string_view parent : {language_wrapper, base_name_, language_wrapper}) {
    if (!parent.empty() && name.starts_with(concat(parent, "."))) name.erase(0, parent.size() + 1);
  }
  return std::ranges::any_of(block_layers_,
                             [&](std::string_view glob) { return matches_glob(std::string(glob), name); });
}

bool is_weight_matrix(const TensorHeader& tensor) {
  return tensor.shape.size() == 2 && tensor.name.ends_with(".weight");
}

bool is_embedding(std::string_view layer) {
  const std::string_view part = last_part(layer);
  return !is_head(layer) && (part.find("embed") != std::string_view::npos || part.ends_with("emb") ||
                             is_among(part, list("wte", "wpe", "shared", "relative_attention_bias")));
}

bool is_router(std::string_view layer) {
  constexpr auto names = list("gate", "router", "shared_expert_gate");
  return is_among(last_part(layer), names) || is_among(last_part(parent_of(layer)), names);
}

bool is_head(std::string_view layer) {
  return is_among(last_part(layer), list(usual_head_name, "embed_out", "proj_out", "vocab_projector")) ||
         layer.ends_with("predictions.decoder") || layer.ends_with("lm_head.decoder");
}

}  // namespace garfish::detail
