// The method that transformers calls "fp8": scales for blocks, as DeepSeek has them, or else for tensors.

#include "checkpoint/importing.hpp"
#include "checkpoint/producers.hpp"
#include "checkpoint/settings.hpp"
#include "formats/input_rounding.hpp"

namespace garfish::detail {
namespace {

class Fp8Importer final : public Importer {
 public:
  explicit Fp8Importer(const Json& settings)
      : blocks_(settings["weight_block_size"]),
        activation_scheme_(settings["activation_scheme"]),
        scale_format_(settings["scale_fmt"]),
        scheme_(blocks_.is_present() ? read_fp8_blocks(blocks_) : fp8_per_tensor) {
    expect_choice(settings["fmt"], "e4m3");
    // GPTQModel uses the same names for the method and the tensors, but divides by `weight_scale_inv`.
    if (const Json semantics = settings["weight_scale_semantics"]; semantics.is_present())
      refuse(semantics, "GPTQModel's kind of FP8");
  }

  /// Despite its name, `weight_scale_inv` multiplies.
  [[nodiscard]] ImportedLayer weights(LayerTensors& tensors) const override {
    const std::string_view usual = blocks_.is_present() ? "weight_scale_inv" : "weight_scale";
    const std::string_view other = blocks_.is_present() ? "weight_scale" : "weight_scale_inv";
    if (tensors.has("scale")) return import_bytes(tensors, scheme_, "scale");  // As in DeepSeek's own files.
    return import_bytes(tensors, scheme_, tensors.has(other) ? other : usual);
  }

  [[nodiscard]] Activations activations(LayerTensors& tensors) const override {
    const std::string_view scale = tensors.has("activation_scale") ? "activation_scale" : "input_scale";
    if (activation_scheme_.choice_or(tensors.has(scale) ? "static" : "dynamic") == "static")
      return {InputRounding::fp8_static, tensors.take_scalar(scale)};
    expect_choice(activation_scheme_, "dynamic");
    if (!blocks_.is_present()) {
      expect_choice(scale_format_, "float");
      return {InputRounding::fp8_per_token};
    }
    if (scheme_.group_size != fp8_group_inputs)
      refuse(blocks_, concat("a scale for each ", scheme_.group_size, " activations"));
    if (scale_format_.choice_or("") == "ue8m0") return {InputRounding::fp8_per_group_pow2};
    expect_choice(scale_format_, "float");
    return {InputRounding::fp8_per_group};
  }

 private:
  Json blocks_;
  Json activation_scheme_;
  Json scale_format_;
  Scheme scheme_;
};

}  // namespace

std::unique_ptr<Importer> fp8_importer(const QuantizationConfig& config) {
  return std::make_unique<Fp8Importer>(config.settings);
}

}  // namespace garfish::detail
