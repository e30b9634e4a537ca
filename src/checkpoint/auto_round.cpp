// AutoRound's own label. What it exports as GPTQ or AWQ, their importers read.

#include "checkpoint/importing.hpp"
#include "checkpoint/qweight.hpp"

namespace garfish::detail {
namespace {

constexpr std::int64_t dense_bits = 16;

qweight::Packing read_packing(const Json& format) {
  const std::string name = format.string();
  if (name == "auto_round:auto_gptq") return qweight::Packing::gptq_v1;
  if (name == "auto_round:auto_awq") return qweight::Packing::awq;
  expect_choice(format, "auto_round");
  return qweight::Packing::gptq_v2;
}

bool is_dense(const Json& settings) {
  return settings["bits"].is_present() && settings["bits"].integer() >= dense_bits;
}

void check_weight_only_integers(const Json& settings) {
  expect_choice(settings["data_type"], "int");
  if (const Json bits = settings["act_bits"]; bits.is_present() && bits.integer() < dense_bits)
    refuse(bits, "quantized activations");
}

}  // namespace

ImportedLayers import_auto_round(const Json& settings, const TensorMap& tensors) {
  check_weight_only_integers(settings);
  for (const auto& [layer, own] : settings["extra_config"].members()) {
    if (!is_dense(own)) check_weight_only_integers(own);
  }
  const qweight::LayerSettings usual = qweight::LayerSettings::read(settings);
  const auto settings_of = [&](const std::string& layer) -> std::vector<qweight::LayerSettings> {
    const Json own = settings["extra_config"][layer];
    if (is_dense(own)) return {};
    return {usual.with(own)};
  };
  return qweight::import_layers(
      {.packing = read_packing(settings["packing_format"]), .settings_of = settings_of}, tensors);
}

}  // namespace garfish::detail
