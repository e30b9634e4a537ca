// AutoGPTQ and GPTQModel.

#include "checkpoint/names.hpp"
#include "checkpoint/patterns.hpp"
#include "checkpoint/producers.hpp"
#include "checkpoint/qweight.hpp"
#include "checkpoint/settings.hpp"

namespace garfish::detail {
namespace {

qweight::Lowering lowering_of(const Json& settings) {
  using qweight::Lowering;
  const Json quantizer = settings["meta"]["quantizer"];
  // AutoGPTQ does not name itself, but has this setting of its solver, as have the programs that pack with
  // it.
  Lowering lowering = settings["damp_percent"].is_present() ? Lowering::overwrites : Lowering::unknown;
  for (const Json& program : quantizer.is_string() ? std::vector{quantizer} : quantizer.elements()) {
    const std::string name = program.choice_or("");
    if (matches_glob("gptqmodel:0.[0-8].*", name)) return Lowering::overwrites;
    if (name.starts_with("gptqmodel:")) return Lowering::borrows;
    if (name.starts_with("auto_gptq:")) lowering = Lowering::overwrites;
  }
  return settings["autoround_version"].is_present() ? Lowering::borrows_or_overwrites : lowering;
}

qweight::Format read_format(const Json& settings) {
  const Json format = settings.first_of({"checkpoint_format", "format"});
  const bool is_v2 = format.choice_or("gptq") == "gptq_v2";
  if (!is_v2) expect_choice(format, "gptq");
  if (settings["format"].is_present() && settings["format"].choice() != format.choice())
    settings["format"].reject(ErrorCode::invalid_file, "contradicts 'checkpoint_format'");
  if (settings["is_marlin_format"].boolean_or(false)) refuse(settings["is_marlin_format"], "Marlin's layout");
  expect_choice(settings["pack_dtype"], "int32");
  return {is_v2 ? qweight::Packing::gptq_v2 : qweight::Packing::gptq_v1, lowering_of(settings)};
}

class GptqImporter final : public Importer {
 public:
  explicit GptqImporter(const Json& settings) : settings_(settings), format_(read_format(settings)) {
    std::vector<Pattern> patterns;
    for (const auto& [rule, own] : settings["dynamic"].members()) {
      const bool has_sign = rule.starts_with("-:") || rule.starts_with("+:");
      patterns.push_back({rule.substr(has_sign ? 2 : 0)});
      rules_.push_back({rule.starts_with("-:"), own});
    }
    patterns_ = PatternList(patterns);
  }

  [[nodiscard]] Activations activations(LayerTensors& /*tensors*/) const override {
    expect_unrounded(settings_["act_bits"]);
    return {};
  }

  [[nodiscard]] ImportedLayer weights(LayerTensors& tensors) const override {
    std::vector<qweight::LayerSettings> candidates;
    for (const std::size_t place : patterns_.matching_first(tensors.names())) {
      const Rule& rule = rules_[place];
      if (rule.excludes) tensors.reject_as_unquantized();
      expect_plain_weights(rule.own);
      candidates.push_back(qweight::LayerSettings::read(settings_, rule.own));
    }
    if (candidates.empty()) candidates.push_back(qweight::LayerSettings::read(settings_));
    return qweight::import_layer(tensors, format_, candidates);
  }

 private:
  /// An entry of `dynamic`, which leaves layers dense or gives them settings of their own.
  struct Rule {
    bool excludes;
    Json own;
  };

  Json settings_;
  qweight::Format format_;
  std::vector<Rule> rules_;
  PatternList patterns_;  ///< Of the rules.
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
