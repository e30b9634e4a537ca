// AutoGPTQ and GPTQModel.

#include <algorithm>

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
  explicit GptqImporter(const QuantizationConfig& config)
      : settings_(config.settings), naming_(config.naming), format_(read_format(settings_)) {
    std::vector<Pattern> patterns;
    std::vector<Pattern> exclusions;
    for (const auto& [rule, own] : settings_["dynamic"].members()) {
      if (rule.starts_with("-:")) {
        exclusions.push_back({rule.substr(2)});
      } else {
        patterns.push_back({rule.substr(rule.starts_with("+:") ? 2 : 0)});
        rules_.push_back(own);
      }
    }
    patterns_ = PatternList(patterns);
    exclusions_ = PatternList(exclusions);
    distinct_rules_ = distinct_entries(rules_);
  }

  [[nodiscard]] Activations activations(LayerTensors& /*tensors*/) const override {
    expect_unrounded(settings_["act_bits"]);
    return {};
  }

  [[nodiscard]] ImportedLayer weights(LayerTensors& tensors) const override {
    const std::vector<std::string> spellings = naming_.spellings(tensors.name());
    std::vector<std::size_t> places = patterns_.matching_any(spellings);
    // Readers differ on whether an exclusion or a rule wins. Where both match, the tensors show which did.
    if (places.empty() && std::ranges::all_of(spellings, [&](const std::string& name) {
          return exclusions_.any_matches(name);
        }))
      tensors.reject_as_unquantized();
    if (places.empty() && !rules_.empty()) places = matching_enclosing(patterns_, spellings);
    std::vector<Json> named(places.size());
    std::ranges::transform(places, named.begin(), [&](std::size_t place) { return rules_[place]; });
    return qweight::import_layer(
        tensors, format_,
        qweight::candidates_for(tensors, format_.packing, settings_, named, distinct_rules_));
  }

 private:
  Json settings_;
  LayerNaming naming_;
  qweight::Format format_;
  std::vector<Json> rules_;  ///< The entries of `dynamic` that give layers settings of their own.
  std::vector<Json> distinct_rules_;
  PatternList patterns_;    ///< Of the rules.
  PatternList exclusions_;  ///< Of the entries that leave layers dense.
};

}  // namespace

std::unique_ptr<Importer> gptq_importer(const QuantizationConfig& config) {
  return std::make_unique<GptqImporter>(config);
}

std::string gptq_file_stem(const Json& settings) {
  if (const Json named = settings["model_file_base_name"]; named.is_present()) return named.string();
  const Json bits = settings.first_of({"bits", "w_bit", "wbits"});
  const Json group_size = settings.first_of({"group_size", "q_group_size"});
  if (!bits.is_integer() || !group_size.is_integer()) return "";
  return concat("gptq_model-", bits.integer(), "bit-", group_size.integer(), "g");
}

}  // namespace garfish::detail
