#include "checkpoint/expert_family.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "checkpoint/settings.hpp"

namespace garfish::detail {
namespace {

enum class Formula : std::uint8_t {
  gated,    ///< act(g) * u, with SiLU unless `hidden_act` names another.
  gemma,    ///< The same with GELU, and `hidden_activation`.
  ungated,  ///< act(u), with squared ReLU unless `mlp_hidden_act` names another.
  clamped,  ///< As `gated`, after `swiglu_limit` has clamped g and u.
  gpt_oss,  ///< Clamped too, with a steeper sigmoid and 1 added to u, whatever `hidden_act` says.
};

struct Family {
  std::string_view model_type;
  Formula formula = Formula::gated;
  StackOrder stack_order = StackOrder::plain;
  bool weights_on_input = false;
};

/// From the modules of experts in transformers 5.27. Each type also stands for its "_text" kin.
constexpr auto families = std::to_array<Family>({
    {"afmoe"},
    {"axk1"},
    {"axk2"},
    {"beam"},
    {"cohere2_moe"},
    {"deepseek_ocr2"},
    {"deepseek_v2"},
    {"deepseek_v3"},
    {"deepseek_v32"},
    {"deepseek_v4", Formula::clamped},
    {"diffusion_gemma", Formula::gemma},
    {"dots1"},
    {"ernie4_5_moe"},
    {"exaone_moe"},
    {"flex_olmo"},
    {"flint"},
    {"gemma4", Formula::gemma},
    {"glm4_moe"},
    {"glm4_moe_lite"},
    {"glm4v_moe"},
    {"glm5_next", Formula::clamped},
    {"glm_moe_dsa"},
    {"gpt_oss", Formula::gpt_oss, StackOrder::alternating},
    {"granitemoe"},
    {"granitemoe_swa"},
    {"granitemoehybrid"},
    {"granitemoeshared"},
    {"hunyuan_v1_moe"},
    {"hy_v3"},
    {"hy_v4", Formula::clamped},
    {"hy_v4_vl", Formula::clamped},
    {"jamba"},
    {"kimi_k2"},
    {"kimi_linear"},
    {"kolibri1"},
    {"kolibri1_1"},
    {"laguna"},
    {"lara_mini"},
    {"lfm2_moe"},
    {"llama4", Formula::gated, StackOrder::transposed, true},
    {"longcat_flash"},
    {"mellum"},
    {"mimo_v2_flash"},
    {"minicpm5_moe"},
    {"minimax"},
    {"minimax_m2"},
    {"minimax_m3_vl", Formula::gpt_oss},
    {"mistral4"},
    {"mistral_large4"},
    {"mixtral"},
    {"nemotron_h", Formula::ungated},
    {"olmoe"},
    {"param2moe"},
    {"phimoe"},
    {"qwen2_moe"},
    {"qwen3_5_moe"},
    {"qwen3_moe"},
    {"qwen3_next"},
    {"qwen3_omni_moe_text"},  // The whole model also has a talker, whose experts have other sizes.
    {"qwen3_vl_moe", Formula::gated, StackOrder::transposed},
    {"qwen4_exp"},
    {"qwen4_moe"},
    {"sarvam_mla"},
    {"sarvam_moe"},
    {"solar_open"},
    {"unlimited_ocr"},
});

constexpr auto activations = std::to_array<std::pair<std::string_view, Activation>>({
    {"silu", Activation::silu},
    {"swish", Activation::silu},
    {"gelu", Activation::gelu},
    {"gelu_pytorch_tanh", Activation::gelu_tanh},
    {"gelu_new", Activation::gelu_tanh},
    {"relu", Activation::relu},
    {"relu2", Activation::relu2},
});

/// The part of a config that describes the language model.
Json language_section(const Json& config) {
  return config["text_config"].is_present() ? config["text_config"].backed_by(config) : config;
}

Json expert_count_in(const Json& section) {
  return section.first_of({"num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"});
}

const Family& family_of(const Json& section) {
  const std::string model_type = section["model_type"].choice_or("");
  const auto* family = std::ranges::find_if(families, [&](const Family& known) {
    return model_type == known.model_type || model_type == concat(known.model_type, "_text");
  });
  if (family != families.end()) return *family;
  fail(ErrorCode::unsupported, "this ", detail::quoted(model_type),
       " model is a mixture-of-experts model of a type whose formula and layout are not known");
}

/// Hunyuan lists a count for each layer.
std::int32_t read_count(const Json& setting, std::int32_t most) {
  if (!setting.is_present()) setting.reject(ErrorCode::invalid_file, "is missing");
  const bool is_list = setting.raw().is_array() && !setting.raw().empty();
  const std::vector<Json> counts = is_list ? setting.elements() : std::vector{setting};
  const std::int64_t count = counts.front().integer();
  if (std::ranges::any_of(counts, [=](const Json& other) { return other.integer() != count; }))
    refuse(setting, "numbers that differ between layers");
  if (count < 1) setting.reject(ErrorCode::invalid_file, "must be at least 1");
  if (count > most)
    setting.reject(ErrorCode::unsupported, concat("is ", count, ", past the limit of ", most));
  return static_cast<std::int32_t>(count);
}

Activation read_activation(const Json& setting, std::string_view usual) {
  const std::string name = setting.choice_or(usual);
  for (const auto& [spelling, activation] : activations) {
    if (spelling == name) return activation;
  }
  refuse(setting, concat("the activation ", detail::quoted(name)));
}

float read_positive(const Json& setting, float usual) {
  const float value = setting.is_present() ? static_cast<float>(setting.number()) : usual;
  if (!std::isnormal(value) || value < 0)
    setting.reject(ErrorCode::invalid_file, "must be positive and finite");
  return value;
}

std::optional<Gate> read_gate(const Json& section, Formula formula) {
  const Json limit = section["swiglu_limit"];
  if (formula == Formula::gpt_oss)
    return Gate{Activation::silu, read_positive(limit, 7), read_positive(section["swiglu_alpha"], 1.702F), 1};
  if (formula == Formula::clamped)
    return Gate{read_activation(section["hidden_act"], "silu"), read_positive(limit, 10)};
  // Such a model has borrowed the type of another, whose formula is then not its own.
  if (limit.is_present() && limit.number() != 0) refuse(limit, "a clamp in a type of model that has none");
  if (formula == Formula::ungated) return std::nullopt;
  return Gate{formula == Formula::gemma ? read_activation(section["hidden_activation"], "gelu_pytorch_tanh")
                                        : read_activation(section["hidden_act"], "silu")};
}

}  // namespace

ExpertFamily ExpertFamily::of(const Json& config) {
  const Json section = language_section(config);
  const Family& family = family_of(section);
  const Json top_k = section.first_of(
      {"num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"});
  const std::optional<Gate> gate = read_gate(section, family.formula);
  return {{.experts = read_count(expert_count_in(section), max_experts),
           .top_k = read_count(top_k, max_top_k),
           .activation = gate ? Activation::none : read_activation(section["mlp_hidden_act"], "relu2"),
           .weights_on_input = family.weights_on_input},
          gate,
          family.stack_order,
          section.first_of({"moe_latent_size", "hidden_size"})};
}

}  // namespace garfish::detail
