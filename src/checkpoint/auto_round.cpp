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

class AutoRoundImporter final : public Importer {
 public:
  explicit AutoRoundImporter(const Json& settings)
      : settings_(settings), packing_(read_packing(settings["packing_format"])) {
    std::vector<Pattern> patterns;
    for (const auto& [key, own] : settings["extra_config"].members()) {
      if (!own["act_bits"].is_present() || own["act_bits"].integer() >= dense_bits) continue;
      patterns.push_back({key.starts_with(".*") ? key : ".*" + key});
      narrow_activation_bits_.push_back(own["act_bits"]);
    }
    with_narrow_activations_ = PatternList(patterns);
  }

  [[nodiscard]] ImportedLayer weights(LayerTensors& tensors) const override {
    if (const Json bits = setting(tensors, "bits"); bits.is_integer() && bits.integer() >= dense_bits)
      tensors.reject_as_unquantized();
    expect_choice(setting(tensors, "data_type"), "int");
    return qweight::import_layer(tensors, {packing_, qweight::Lowering::borrows_or_overwrites},
                                 {qweight::LayerSettings::read(settings_, own(tensors))});
  }

  [[nodiscard]] Activations activations(LayerTensors& tensors) const override {
    expect_unrounded(setting(tensors, "act_bits"));
    for (const std::size_t place : with_narrow_activations_.matching_first(tensors.names()))
      expect_unrounded(narrow_activation_bits_[place]);
    return {};
  }

 private:
  [[nodiscard]] Json own(const LayerTensors& tensors) const {
    return entry_for(settings_["extra_config"], tensors.names());
  }
  [[nodiscard]] Json setting(const LayerTensors& tensors, std::string_view key) const {
    return own(tensors).backed_by(settings_)[key];
  }

  Json settings_;
  qweight::Packing packing_;
  /// A key of `extra_config` may also be a regular expression. The tensors show what such an entry says of
  /// the weights, but not what it says of the activations.
  PatternList with_narrow_activations_;
  std::vector<Json> narrow_activation_bits_;
};

}  // namespace

std::unique_ptr<Importer> auto_round_importer(const Json& settings) {
  return std::make_unique<AutoRoundImporter>(settings);
}

}  // namespace garfish::detail
