// Experts in MXFP4 under other labels than that of compressed-tensors. Their activations keep 16 bits.

#include "checkpoint/importing.hpp"
#include "checkpoint/producers.hpp"

namespace garfish::detail {
namespace {

/// The method that transformers calls "mxfp4", which quantizes the stacked experts of gpt-oss and no more.
class Mxfp4Importer final : public Importer {
 public:
  [[nodiscard]] ImportedLayer weights(LayerTensors& tensors) const override {
    if (!tensors.has("blocks")) {
      fail(ErrorCode::unsupported, tensors.subject(),
           " was quantized with 'mxfp4', which is not supported outside of stacked experts");
    }
    return import_fp4(tensors, WeightType::mxfp4, tensors.take_matrix("blocks", "U8"), "scales");
  }
};

class Fp4ExpertsImporter final : public Importer {
 public:
  [[nodiscard]] ImportedLayer weights(LayerTensors& tensors) const override {
    return import_fp4(tensors, WeightType::mxfp4, tensors.take_matrix("weight", "I8"),
                      tensors.has("weight_scale_inv") ? "weight_scale_inv" : "scale");
  }
};

}  // namespace

std::unique_ptr<Importer> mxfp4_importer(const QuantizationConfig& /*config*/) {
  return std::make_unique<Mxfp4Importer>();
}

std::unique_ptr<Importer> fp4_experts_importer() {
  return std::make_unique<Fp4ExpertsImporter>();
}

}  // namespace garfish::detail
