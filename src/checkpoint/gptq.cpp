// AutoGPTQ and GPTQModel.

#include <algorithm>

#include "checkpoint/names.hpp"
#include "checkpoint/producers.hpp"
#include "checkpoint/qweight.hpp"
#include "checkpoint/settings.hpp"

namespace garfish::detail {
namespace {

/// GPTQModel has done so since 0.9.0.
bool subtracts_from_words(const Json& settings) {
  const Json quantizer = settings["meta"]["quantizer"];
  const std::vector<Json> programs = quantizer.is_string() ? std::vector{quantizer} : quantizer.elements();
  return std::ranges::any_of(programs, [](const Json& program) {
    const std::string name = program.choice_or("");
    return name.starts_with("gptqmodel:") && !matches_glob("gptqmodel:0.[0-8].*", name);
  });
}

qweight::Format read_format(const Json& settings) {
  const Json format = settings.first_of({"checkpoint_format", "format"});
  const bool is_v2 = format.choice_or("gptq") == "gptq_v2";
  if (!is_v2) expect_choice(format, "gptq");
  if (settings["format"].is_present() && settings["format"].choice() != format.choice())
    settings["format"].reject(ErrorCode::invalid_file, "contradicts 'checkpoint_format'");
  if (settings["is_marlin_format"].boolean_or(false)) refuse(settings["is_marlin_format"], "Marlin's layout");
  expect_choice(settings["pack_dtype"], "int32");
  return {is_v2 ? qweight::Packing::gptq_v2 : qweight::Packing::gptq_v1, subtracts_from_words(settings)};
}

class GptqImporter final : public Importer {
 public:
  explicit GptqImporter(const Json& settings) : settings_(settings), format_(read_format(settings)) {
    const auto rules = settings["dynamic"].members();
    if (rules.size() > max_regex_count)
      refuse(settings["dynamic"], concat("matching more than ", max_regex_count, " regular expressions"));
    for (const auto& [rule, own] : rules) {
      const bool has_sign = rule.starts_with("-:") || rule.starts_with("+:");
      rules_.push_back(
          {regex_pattern(concat(regex_marker, rule.substr(has_sign ? 2 : 0))), rule.starts_with("-:"), own});
    }
  }

  [[nodiscard]] ImportedLayer weights(LayerTensors& tensors) const override {
    std::vector<qweight::LayerSettings> candidates;
    for (const Rule& rule : rules_) {
      if (!rule.matches(tensors.name())) continue;
      if (rule.excludes) tensors.reject_as_unquantized();
      candidates.push_back(qweight::LayerSettings::read(settings_, rule.own));
    }
    if (candidates.empty()) candidates.push_back(qweight::LayerSettings::read(settings_));
    return qweight::import_layer(tensors, format_, candidates);
  }

 private:
  /// An entry of `dynamic`, which leaves layers dense or gives them settings of their own.
  struct Rule {
    NamePattern matches;
    bool excludes;
    Json own;
  };

  Json settings_;
  qweight::Format format_;
  std::vector<Rule> rules_;
};

}  // namespace

std::unique_ptr<Importer> gptq_importer(const Json& settings) {
  return std::make_unique<GptqImporter>(settings);
}

std::string gptq_file_stem(const Json& settings) {
  if (const Json named = settings["model_file_base_name"]; named.is_present()) return named.string();
  const Json bits = settings.first_of({"bits", "w_bit", "wbits"});
  const Json group_size = settings.first_of({"group_size", "q_group_size"});
  if (!bits.is_integer() || !group_size.is_integer()) return "";
  return concat("gptq_model-", bits.integer(), "bit-", group_size.integer(), "g");
}

}  // namespace garfish::detail
