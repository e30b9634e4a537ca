#include "checkpoint/transformers_loader.hpp"

#include <algorithm>
#include <array>
#include <span>

#include "checkpoint/architecture.hpp"
#include "checkpoint/expert_names.hpp"
#include "checkpoint/names.hpp"
#include "checkpoint/unused_parts.hpp"

namespace garfish::detail {
namespace {

/// Whether transformers 5.27 gives other names within their blocks to linear layers of this type, or ties
/// them to each other by name.
bool has_renamed_layers(std::string_view model_type) {
  constexpr std::string_view types =
      " altclip audio-spectrogram-transformer axk2 bailing_hybrid beit cohere_asr cohere_asr_v2"
      " conditional_detr cosmos3_edge cosmos3_omni d_fine deepseek_ocr2 deepseek_v4 deformable_detr deit"
      " detr dinov2 dinov2_with_registers dory dots3_note ergo exaone glm5_next_text gradium_phonon_tts gte"
      " hrm_text hunyuan_vl hy_v3 hy_v4 hy_v4_vl_text ijepa inkling2_loop_text inkling2_text"
      " inkling_mm_model jina_embeddings_v3 kimi_k25 kimi_linear laguna lara_mini lfm3 liquid_codec lw_detr"
      " minicpm5_moe minimax_m3_vl mistral_large4_text molmo2_text molmo3_text nemo_speechlm nomic_bert"
      " ovis2_5 param2moe pixio pp_doclayout_v3 pp_doclayout_v4 qianfan_ocr radio rf_detr rt_detr rt_detr_v2"
      " sapiens2 sarvam_moe segformer step3p7 swin timesfm2_5 tipsv2_text_model tipsv2_vision_model"
      " unlimited_ocr vit vit_mae vit_msn vivit zamba ";
  return types.find(concat(" ", model_type, " ")) != std::string_view::npos;
}

bool is_renamed_head(const LayerReport& layer) {
  return layer.scheme && is_among(layer.name, {"embed_out", "head", "output"});
}

/// Whether it splits a "weight" of this type in several. It then fails on any quantized checkpoint, even one
/// in which that tensor is dense or absent.
bool has_split_weights(std::string_view model_type) {
  return is_among(model_type, {"dinov2", "dinov2_with_registers", "ernie4_5_vl_moe", "gradium_phonon_tts",
                               "hrm_text", "inkling_mm_model", "molmo2_text", "molmo3_text", "nemo_speechlm",
                               "qianfan_ocr", "sapiens2", "tipsv2_vision_model", "unlimited_ocr"});
}

struct LayersOfType {
  std::string_view model_type;
  const char* layers;  ///< A glob.
};

/// It splits or reorders these without decoding them, so quantized ones would be left random.
constexpr auto split_layers = std::to_array<LayersOfType>({
    {"gte", "*.attention.qkv_proj"},
    {"gte", "*.mlp.up_gate_proj"},
    {"jina_embeddings_v3", "*.mixer.Wqkv"},
    {"kimi_k25", "*.wqkv"},
    {"lara_mini", "*.linear_attn.in_proj"},
    {"mistral_large4", "*vision*.attention.w[qk]"},
    {"nomic_bert", "*.attn.Wqkv"},
    {"param2moe", "*.query_key_value"},
    {"radio", "*.attn.qkv"},
    {"sarvam_moe", "*.query_key_value"},
});

/// It joins, trims or transposes these, and so takes them for experts. Only dense ones come out right.
constexpr auto converted_layers = std::to_array<LayersOfType>({
    {"bailing_hybrid", "*.q_conv1d"},
    {"glm5_next_text", "*.q_conv1d"},
    {"inkling2_loop_text", "*lm_head"},
    {"inkling2_loop_text", "*unembed"},
    {"inkling2_text", "*lm_head"},
    {"inkling2_text", "*unembed"},
    {"kimi_linear", "*.q_conv1d"},
    {"minimax_m3_vl", "*.gate_proj"},
    {"olmo_hybrid", "*.q_conv1d"},
    {"ovis2_5", "*vte"},
    {"qwen4_exp_text", "*.ngram_embedding.shard_*"},
    {"qwen4_moe_text", "*.ngram_embedding.shard_*"},
    {"step3p7", "*.moe.gate_proj"},
});

void add_once(std::vector<Scheme>& schemes, const Scheme& scheme) {
  if (std::ranges::count(schemes, scheme) == 0) schemes.push_back(scheme);
}

/// What a plan does with the matrices of the experts that a forward pass runs.
struct ExpertUse {
  ExpertUse(const StoredModel& model, const std::vector<LayerReport>& layers) {
    const UnusedParts unused(model.config());
    for (const LayerReport& layer : layers) {
      if (!ExpertMatrixName::of(layer.name) || unused.has(layer.name)) continue;
      were_stacked = were_stacked || model.tensors().find(layer.tensor) == nullptr;
      some_stay_dense = some_stay_dense || !layer.scheme;
      if (layer.scheme) add_once(schemes, *layer.scheme);
    }
  }

  bool were_stacked = false;
  bool some_stay_dense = false;
  std::vector<Scheme> schemes;
};

/// How transformers would fare with a plan.
class Loading {
 public:
  Loading(const StoredModel& model, const std::vector<LayerReport>& layers)
      : layers_(&layers),
        model_type_(model.config()["model_type"].choice_or("")),
        model_types_(model_types_in(model.config())),
        has_own_code_(model.config()["auto_map"].is_present()),
        experts_(model, layers) {}

  [[nodiscard]] TransformersRoute route() const {
    std::string obstacle = obstacle_in_layers();
    if (obstacle.empty()) obstacle = obstacle_in_experts();
    const bool renames = std::ranges::any_of(model_types_, has_renamed_layers) ||
                         std::ranges::any_of(*layers_, is_renamed_head);
    // Experts that may be plain layers would be decoded like all others, so names are the safer way for them.
    const std::vector<Scheme> schemes = schemes_of_layers(has_plain_experts() || (has_own_code_ && !renames));
    if (obstacle.empty() && renames && schemes.size() > 1)
      obstacle = "renamed layers with several schemes (see --group-size)";
    if (!obstacle.empty()) {
      return {.experts_scheme = experts_scheme(),
              .refusal = concat("transformers cannot load ", obstacle,
                                " from this format; call garfish.torch.patch_transformers() first")};
    }
    const bool has_one = schemes.size() == 1;
    return {.dequantizes = has_one && (renames || schemes.front().input_rounding == InputRounding::none),
            .experts_scheme = experts_scheme(),
            .needs_fp8_group = !experts_scheme() &&
                               (has_dense_experts_to_stack() || find(converted_layers, false) != nullptr)};
  }

 private:
  /// It gives Llama 4 a plain layer for each matrix. Other models keep stacks, unless their own code runs.
  [[nodiscard]] bool has_plain_experts() const { return model_type_.starts_with("llama4"); }

  [[nodiscard]] bool has_dense_experts_to_stack() const {
    return experts_.some_stay_dense && !experts_.were_stacked;
  }

  [[nodiscard]] std::optional<Scheme> experts_scheme() const {
    return experts_.schemes.empty() ? std::nullopt : std::optional(experts_.schemes.front());
  }

  [[nodiscard]] std::vector<Scheme> schemes_of_layers(bool with_experts) const {
    std::vector<Scheme> schemes;
    for (const LayerReport& layer : *layers_) {
      if (layer.scheme &&
          (with_experts || layer.scheme != experts_scheme() || !ExpertMatrixName::of(layer.name)))
        add_once(schemes, *layer.scheme);
    }
    return schemes.empty() ? experts_.schemes : schemes;
  }

  /// The first quantized layer, or the first dense one, that a table has.
  [[nodiscard]] const LayerReport* find(std::span<const LayersOfType> table, bool is_quantized) const {
    for (const LayersOfType& entry : table) {
      if (!model_types_.contains(entry.model_type)) continue;
      for (const LayerReport& layer : *layers_) {
        if (layer.scheme.has_value() == is_quantized && matches_glob(entry.layers, layer.name)) return &layer;
      }
    }
    return nullptr;
  }

  [[nodiscard]] std::string obstacle_in_layers() const {
    if (std::ranges::any_of(*layers_,
                            [](const LayerReport& layer) { return layer.scheme && layer.is_transposed; }))
      return "Conv1D layers";
    // Here it would fail by itself, but name no cause. A model's own code has no such conversions.
    const auto type = std::ranges::find_if(model_types_, has_split_weights);
    if (type != model_types_.end() && !has_own_code_) return concat("models of the type ", *type);
    const LayerReport* layer = find(split_layers, true);
    if (layer == nullptr) layer = find(converted_layers, true);
    return layer == nullptr ? "" : concat("a quantized ", last_part(layer->name), " (see --skip)");
  }

  [[nodiscard]] std::string obstacle_in_experts() const {
    // A dense stack does not fill plain layers.
    if (has_plain_experts()) return experts_.some_stay_dense ? "dense experts" : "";
    if (experts_.schemes.empty()) return "";
    // It fills stacks from layers only if dense files may have those, as Qwen3.5's may.
    if (experts_.were_stacked && !model_type_.starts_with("qwen3_5_moe")) return "experts that were stacked";
    if (experts_.schemes.size() > 1) return "experts with several schemes";
    const Scheme& scheme = experts_.schemes.front();
    if (scheme.weight_type == WeightType::fp8) return "";
    if (scheme.weight_type == WeightType::nvfp4) return "experts in NVFP4";
    if (experts_.some_stay_dense) return "dense experts beside quantized ones";
    // From here on it would fail by itself, but name no cause. A model's own code may have plain layers.
    if (has_own_code_) return "";
    if (const LayerReport* layer = find(converted_layers, false))
      return concat("a dense ", last_part(layer->name), " beside experts other than FP8");
    return scheme.zero_kind == ZeroKind::symmetric ? "" : "experts with zero points (see --zero-kind)";
  }

  const std::vector<LayerReport>* layers_;
  std::string model_type_;
  std::set<std::string, std::less<>> model_types_;
  bool has_own_code_;
  ExpertUse experts_;
};

}  // namespace

TransformersRoute route_for_transformers(const StoredModel& model, const std::vector<LayerReport>& layers) {
  return Loading(model, layers).route();
}

}  // namespace garfish::detail
