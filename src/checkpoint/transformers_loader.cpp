#include "checkpoint/transformers_loader.hpp"

#include <algorithm>

#include "checkpoint/architecture.hpp"
#include "checkpoint/expert_names.hpp"
#include "checkpoint/names.hpp"

namespace garfish::detail {
namespace {

/// Whether transformers 5.27 gives other names within their blocks to linear layers of this type.
bool has_renamed_layers(std::string_view model_type) {
  return is_among(model_type, {"altclip", "audio-spectrogram-transformer", "axk2", "bailing_hybrid", "beit", "cohere_asr", "cohere_asr_v2", "conditional_detr", "cosmos3_edge", "cosmos3_omni", "d_fine", "deepseek_v4", "deformable_detr", "deit", "detr", "dinov2", "dinov2_with_registers", "dory", "dots3_note", "ergo", "exaone", "glm5_next_text", "gradium_phonon_tts", "gte", "hrm_text", "hunyuan_vl", "hy_v3", "hy_v4", "hy_v4_vl_text", "ijepa", "inkling_mm_model", "jina_embeddings_v3", "kimi_k25", "kimi_linear", "laguna", "lara_mini", "lfm3", "liquid_codec", "lw_detr", "minicpm5_moe", "minimax_m3_vl", "mistral_large4_text", "molmo2_text", "molmo3_text", "nemo_speechlm", "nomic_bert", "param2moe", "pixio", "pp_doclayout_v3", "pp_doclayout_v4", "qianfan_ocr", "radio", "rf_detr", "rt_detr", "rt_detr_v2", "sapiens2", "sarvam_moe", "segformer", "step3p7", "swin", "timesfm2_5", "tipsv2_text_model", "tipsv2_vision_model", "unlimited_ocr", "vit", "vit_mae", "vit_msn", "vivit"});
}

bool is_renamed_head(const LayerReport& layer) {
  return layer.scheme && is_among(layer.name, {"embed_out", "head", "output"});
}

/// Why transformers would misread this quantized layer whatever the config says, or nothing.
std::string_view obstacle(const StoredModel& model, const LayerReport& layer, const Scheme& scheme) {
  const std::string model_type = model.config()["model_type"].choice_or("");
  if (layer.is_transposed) return "Conv1D layers";
  // transformers gives Llama 4 a plain layer for each expert's matrix. Other models keep stacks, which it can
  // fill from such layers only if their dense files have them too, or may have, as Qwen3.5's.
  if (!ExpertMatrixName::of(layer.name) || model_type.starts_with("llama4")) return "";
  if (model.tensors().find(layer.tensor) == nullptr && !model_type.starts_with("qwen3_5_moe"))
    return "experts that were stacked";
  if (scheme.weight_type == WeightType::nvfp4) return "experts in NVFP4";
  return scheme.zero_kind == ZeroKind::symmetric ? "" : "experts with zero points (see --zero-kind)";
}

TransformersRoute refusal_of(std::string_view what) {
  return {.refusal = concat("transformers cannot load ", what,
                            " from this format; call garfish.torch.patch_transformers() first")};
}

}  // namespace

TransformersRoute route_for_transformers(const StoredModel& model, const std::vector<LayerReport>& layers) {
  std::vector<Scheme> schemes;
  for (const LayerReport& layer : layers) {
    if (!layer.scheme) continue;
    if (const std::string_view what = obstacle(model, layer, *layer.scheme); !what.empty())
      return refusal_of(what);
    if (std::ranges::count(schemes, *layer.scheme) == 0) schemes.push_back(*layer.scheme);
  }
  const bool renames = std::ranges::any_of(model_types_in(model.config()), has_renamed_layers) ||
                       std::ranges::any_of(layers, is_renamed_head);
  if (schemes.size() > 1)
    return renames ? refusal_of("renamed layers with several schemes (see --group-size)") : TransformersRoute();
  return {.dequantizes = renames || schemes.front().input_rounding == InputRounding::none};
}

}  // namespace garfish::detail
