// AutoGPTQ and GPTQModel.

#include <algorithm>

#include "checkpoint/importing.hpp"
#include "checkpoint/names.hpp"
#include "checkpoint/qweight.hpp"

namespace garfish::detail {
namespace {

using qweight::LayerSettings;

/// The rules under `dynamic`, which leave some layers dense and give others settings of their own.
class DynamicRules {
 public:
  explicit DynamicRules(const Json& settings) : usual_(LayerSettings::read(settings)) {
    const auto rules = settings["dynamic"].members();
    if (rules.size() > max_regex_count)
      refuse(settings["dynamic"], concat("matching more than ", max_regex_count, " regular expressions"));
    for (const auto& [rule, overrides] : rules) {
      const bool has_sign = rule.starts_with("-:") || rule.starts_with("+:");
      const NamePattern pattern = regex_pattern(concat(regex_marker, rule.substr(has_sign ? 2 : 0)));
      if (rule.starts_with("-:")) {
        exclusions_.push_back(pattern);
      } else {
        overrides_.emplace_back(pattern, usual_.with(overrides));
      }
    }
  }

  std::vector<LayerSettings> operator()(const std::string& layer) const {
    if (std::ranges::any_of(exclusions_, [&](const NamePattern& matches) { return matches(layer); }))
      return {};
    std::vector<LayerSettings> found;
    for (const auto& [matches, settings] : overrides_) {
      if (matches(layer)) found.push_back(settings);
    }
    return found.empty() ? std::vector{usual_} : found;
  }

 private:
  LayerSettings usual_;
  std::vector<NamePattern> exclusions_;
  std::vector<std::pair<NamePattern, LayerSettings>> overrides_;
};

bool is_by_gptqmodel(const Json& settings) {
  const Json quantizer = settings["meta"]["quantizer"];
  const std::vector<Json> programs = quantizer.is_string() ? std::vector{quantizer} : quantizer.elements();
  return std::ranges::any_of(
      programs, [](const Json& program) { return program.choice_or("").starts_with("gptqmodel:"); });
}

}  // namespace

ImportedLayers import_gptq(const Json& settings, const TensorMap& tensors) {
  const Json format = settings.first_of({"checkpoint_format", "format"});
  const bool is_v2 = format.choice_or("gptq") == "gptq_v2";
  if (!is_v2) expect_choice(format, "gptq");
  if (settings["is_marlin_format"].boolean_or(false)) refuse(settings["is_marlin_format"], "Marlin's layout");
  expect_choice(settings["pack_dtype"], "int32");
  return qweight::import_layers({.packing = is_v2 ? qweight::Packing::gptq_v2 : qweight::Packing::gptq_v1,
                                 .subtracts_from_words = is_by_gptqmodel(settings),
                                 .settings_of = DynamicRules(settings)},
                                tensors);
}

std::string gptq_file_stem(const Json& settings) {
  if (const Json named = settings["model_file_base_name"]; named.is_present()) return named.string();
  const Json bits = settings["bits"];
  const Json group_size = settings["group_size"];
  if (!bits.is_integer() || !group_size.is_integer()) return "";
  return concat("gptq_model-", bits.integer(), "bit-", group_size.integer(), "g");
}

}  // namespace garfish::detail
