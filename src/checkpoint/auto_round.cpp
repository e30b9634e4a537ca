// AutoRound's own label. What it exports as GPTQ, AWQ or compressed-tensors, their importers read.

#include "checkpoint/patterns.hpp"
#include "checkpoint/producers.hpp"
#include "checkpoint/qweight.hpp"
#include "checkpoint/settings.hpp"

namespace garfish::detail {
namespace {

constexpr std::int64_t dense_bits = 16;

qweight::Packing read_packing(const Json& format) {
  const std::string name = format.choice();
  if (name == "auto_round:auto_gptq" || name == "auto_round:gptq") return qweight::Packing::gptq_v1;
  if (name == "auto_round:auto_awq" || name == "auto_round:awq") return qweight::Packing::awq;
  if (name != "auto_round:gptqmodel") expect_choice(format, "auto_round");
  return qweight::Packing::gptq_v2;
}

bool is_narrow(const Json& bits) {
  return bits.is_present() && bits.integer() < dense_bits;
}

bool leaves_dense(const Json& entry) {
  return entry["bits"].is_integer() && !is_narrow(entry["bits"]);
}

class AutoRoundImporter final : public Importer {
 public:
  explicit AutoRoundImporter(const QuantizationConfig& config)
      : settings_(config.settings),
        naming_(config.naming),
        packing_(read_packing(settings_["packing_format"])) {
    std::vector<Pattern> patterns;
    for (const auto& [key, own] : settings_["extra_config"].members()) {
      if (!leaves_dense(own)) distinct_entries_.push_back(own);
      // Any key may be a regular expression, but most are a layer's name. Those are only searched for if they
      // say something that the tensors would not show.
      const bool is_regex = key.find_first_of(R"(\^$*+?|([{)") != std::string::npos;
      const bool has_other_codes = own["data_type"].choice_or("int") != "int";
      if (!is_narrow(own["act_bits"]) && (leaves_dense(own) || !(is_regex || has_other_codes))) continue;
      patterns.push_back({key.starts_with(".*") ? key : ".*" + key});
      searched_entries_.push_back(own);
    }
    distinct_entries_ = distinct_entries(std::move(distinct_entries_));
    patterns_ = PatternList(patterns);
  }

  [[nodiscard]] ImportedLayer weights(LayerTensors& tensors) const override {
    const std::vector<std::string> names = names_of(tensors);
    const Json own = entry_for(settings_["extra_config"], names);
    if (leaves_dense(own.backed_by(settings_))) tensors.reject_as_unquantized();
    std::vector named{own};
    if (!own.is_present()) {
      for (const std::size_t place : patterns_.matching_any(names)) {
        if (!leaves_dense(searched_entries_[place])) named.push_back(searched_entries_[place]);
      }
    }
    return qweight::import_layer(
        tensors, {packing_, qweight::Lowering::borrows_or_overwrites},
        qweight::candidates_for(tensors, packing_, settings_, named, distinct_entries_));
  }

  [[nodiscard]] Activations activations(LayerTensors& tensors) const override {
    const std::vector<std::string> names = names_of(tensors);
    expect_unrounded(entry_for(settings_["extra_config"], names).backed_by(settings_)["act_bits"]);
    for (const std::size_t place : patterns_.matching_any(names))
      expect_unrounded(searched_entries_[place]["act_bits"]);
    return {};
  }

 private:
  [[nodiscard]] std::vector<std::string> names_of(const LayerTensors& tensors) const {
    std::vector<std::string> names = naming_.spellings(tensors.name());
    for (std::string& name : enclosing_names(names)) names.push_back(std::move(name));
    return names;
  }

  Json settings_;
  LayerNaming naming_;
  qweight::Packing packing_;
  std::vector<Json> distinct_entries_;  ///< Of `extra_config`, for quantized layers.
  std::vector<Json> searched_entries_;
  PatternList patterns_;  ///< Of the searched entries.
};

}  // namespace

std::unique_ptr<Importer> auto_round_importer(const QuantizationConfig& config) {
  return std::make_unique<AutoRoundImporter>(config);
}

}  // namespace garfish::detail
