// AutoAWQ. Its readers disagree on what `modules_to_not_convert` matches, so the tensors alone say which
// layers are quantized.

#include "checkpoint/importing.hpp"
#include "checkpoint/qweight.hpp"

namespace garfish::detail {

ImportedLayers import_awq(const Json& settings, const TensorMap& tensors) {
  expect_choice(settings.first_of({"version", "format"}), "gemm");
  if (settings["backend"].choice_or("") == "llm-awq") refuse(settings["backend"], "the layout of 'llm-awq'");
  const qweight::LayerSettings usual = qweight::LayerSettings::read(settings);
  return qweight::import_layers({.packing = qweight::Packing::awq,
                                 .settings_of = [usual](const std::string&) { return std::vector{usual}; }},
                                tensors);
}

}  // namespace garfish::detail
