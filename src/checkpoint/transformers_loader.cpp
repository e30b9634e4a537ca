#include "checkpoint/transformers_loader.hpp"

#include <algorithm>
#include <optional>

#include "checkpoint/architecture.hpp"
#include "checkpoint/expert_names.hpp"
#include "checkpoint/names.hpp"
#include "checkpoint/unused_parts.hpp"

namespace garfish::detail {
namespace {

/// Whether transformers 5.27 gives other names within their blocks to linear layers of this type.
bool has_renamed_layers(std::string_view model_type) {
  constexpr std::string_view types =
      " altclip audio-spectrogram-transformer axk2 bailing_hybrid beit cohere_asr cohere_asr_v2"
      " conditional_detr cosmos3_edge cosmos3_omni d_fine deepseek_ocr2 deepseek_v4 deformable_detr deit"
      " detr dinov2 dinov2_with_registers dory dots3_note ergo exaone glm5_next_text gradium_phonon_tts gte"
      " hrm_text hunyuan_vl hy_v3 hy_v4 hy_v4_vl_text ijepa inkling_mm_model jina_embeddings_v3 kimi_k25"
      " kimi_linear laguna lara_mini lfm3 liquid_codec lw_detr minicpm5_moe minimax_m3_vl"
      " mistral_large4_text molmo2_text molmo3_text nemo_speechlm nomic_bert param2moe pixio pp_doclayout_v3"
      " pp_doclayout_v4 qianfan_ocr radio rf_detr rt_detr rt_detr_v2 sapiens2 sarvam_moe segformer step3p7"
      " swin timesfm2_5 tipsv2_text_model tipsv2_vision_model unlimited_ocr vit vit_mae vit_msn vivit ";
  return types.find(concat(" ", model_type, " ")) != std::string_view::npos;
}

bool is_renamed_head(const LayerReport& layer) {
  return layer.scheme && is_among(layer.name, {"embed_out", "head", "output"});
}

/// What a plan does with the matrices of the experts that a forward pass runs.
struct ExpertUse {
  ExpertUse(const StoredModel& model, const std::vector<LayerReport>& layers) {
    const UnusedParts unused(model.config());
    for (const LayerReport& layer : layers) {
      if (!ExpertMatrixName::of(layer.name) || unused.has(layer.name)) continue;
      were_stacked = were_stacked || model.tensors().find(layer.tensor) == nullptr;
      some_stay_dense = some_stay_dense || !layer.scheme;
      if (layer.scheme) scheme = layer.scheme;
    }
  }

  bool were_stacked = false;
  bool some_stay_dense = false;
  std::optional<Scheme> scheme;
};

/// Why transformers would misread the experts whatever the config says, or nothing.
std::string_view obstacle_in_experts(const Json& config, const ExpertUse& experts, WeightType usual_type) {
  const std::string model_type = config["model_type"].choice_or("");
  // It gives Llama 4 a plain layer for each matrix, which a dense stack does not fill.
  if (model_type.starts_with("llama4")) return experts.some_stay_dense ? "dense experts" : "";
  // Other models keep stacks. It fills them from layers only if dense files may have those, as Qwen3.5's may.
  if (experts.were_stacked && !experts.scheme) return "";
  if (experts.were_stacked && !model_type.starts_with("qwen3_5_moe")) return "experts that were stacked";
  const Scheme scheme = experts.scheme.value_or(Scheme());
  if (scheme.weight_type == WeightType::nvfp4) return "experts in NVFP4";
  if (experts.some_stay_dense && usual_type != WeightType::fp8) return "dense experts";
  // Here it would fail by itself, but name no remedy. A model's own code may have plain layers.
  const bool fails = scheme.zero_kind != ZeroKind::symmetric && !config["auto_map"].is_present();
  return fails ? "experts with zero points (see --zero-kind)" : "";
}

TransformersRoute refusal_of(std::string_view what) {
  return {.refusal = concat("transformers cannot load ", what,
                            " from this format; call garfish.torch.patch_transformers() first")};
}

}  // namespace

TransformersRoute route_for_transformers(const StoredModel& model, const std::vector<LayerReport>& layers,
                                         const std::vector<Scheme>& schemes) {
  if (std::ranges::any_of(layers,
                          [](const LayerReport& layer) { return layer.scheme && layer.is_transposed; }))
    return refusal_of("Conv1D layers");
  const std::string_view obstacle =
      obstacle_in_experts(model.config(), ExpertUse(model, layers), schemes.front().weight_type);
  if (!obstacle.empty()) return refusal_of(obstacle);
  const bool renames = std::ranges::any_of(model_types_in(model.config()), has_renamed_layers) ||
                       std::ranges::any_of(layers, is_renamed_head);
  if (schemes.size() > 1)
    return renames ? refusal_of("renamed layers with several schemes (see --group-size)")
                   : TransformersRoute();
  return {.dequantizes = renames || schemes.front().input_rounding == InputRounding::none};
}

}  // namespace garfish::detail
