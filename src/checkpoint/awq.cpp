// AutoAWQ. Its readers disagree on what `modules_to_not_convert` matches, so the tensors alone say which
// layers are quantized.

#include "checkpoint/producers.hpp"
#include "checkpoint/qweight.hpp"
#include "checkpoint/settings.hpp"

namespace garfish::detail {
namespace {

class AwqImporter final : public Importer {
 public:
  explicit AwqImporter(const Json& settings)
      : settings_(qweight::LayerSettings::read(settings)), activation_bits_(settings["act_bits"]) {
    expect_choice(settings.first_of({"version", "format"}), "gemm");
    if (settings["backend"].choice_or("") == "llm-awq")
      refuse(settings["backend"], "the layout of 'llm-awq'");
  }

  [[nodiscard]] ImportedLayer weights(LayerTensors& tensors) const override {
    return qweight::import_layer(tensors, {qweight::Packing::awq}, {settings_});
  }

  [[nodiscard]] Activations activations(LayerTensors& /*tensors*/) const override {
    expect_unrounded(activation_bits_);
    return {};
  }

 private:
  qweight::LayerSettings settings_;
  Json activation_bits_;
};

}  // namespace

std::unique_ptr<Importer> awq_importer(const QuantizationConfig& config) {
  return std::make_unique<AwqImporter>(config.settings);
}

}  // namespace garfish::detail
