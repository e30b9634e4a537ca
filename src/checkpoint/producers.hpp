#pragma once

#include <memory>
#include <string>
#include <vector>

#include "checkpoint/imported_layer.hpp"
#include "checkpoint/layer_naming.hpp"
#include "files/json.hpp"

// A producer is a program that writes quantized checkpoints. Each has an importer and a row in producers.cpp.

namespace garfish::detail {

/// How a checkpoint wants a layer's activations rounded.
struct Activations {
  InputRounding rounding = InputRounding::none;
  float scale = 1;
};

/// Checks a producer's settings against a layer's tensors, takes those that it understands, and refuses what
/// it cannot read exactly. The bias is left to the caller.
class Importer {
 public:
  Importer() = default;
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;
  virtual ~Importer() = default;

  [[nodiscard]] virtual ImportedLayer weights(LayerTensors& tensors) const = 0;
  /// Not called for a layer that is to run weight-only.
  [[nodiscard]] virtual Activations activations(LayerTensors& /*tensors*/) const { return {}; }
};

/// How a model says that it was quantized.
struct QuantizationConfig {
  std::string producer;  ///< Its `quant_method`. Empty for a dense model.
  Json settings;
  LayerNaming naming = {};
};

std::unique_ptr<Importer> auto_round_importer(const QuantizationConfig& config);
std::unique_ptr<Importer> awq_importer(const QuantizationConfig& config);
std::unique_ptr<Importer> compressed_tensors_importer(const QuantizationConfig& config);
std::unique_ptr<Importer> fp8_importer(const QuantizationConfig& config);
std::unique_ptr<Importer> gptq_importer(const QuantizationConfig& config);
std::unique_ptr<Importer> modelopt_importer(const QuantizationConfig& config);
std::unique_ptr<Importer> mxfp4_importer(const QuantizationConfig& config);
/// For the experts of a model whose other layers are of the method "fp8", as DeepSeek-V4 has them.
std::unique_ptr<Importer> fp4_experts_importer();

/// What AutoGPTQ calls the file of weights, without its extension. Empty if the settings do not tell.
std::string gptq_file_stem(const Json& settings);

/// From the model's config, which may be absent, and from the side files of its folder.
QuantizationConfig find_quantization(const Path& folder, const Json& config);

/// The files beside config.json that may hold a producer's settings.
std::vector<Path> side_files_in(const Path& folder);

/// Throws if the producer has no importer.
std::unique_ptr<Importer> importer_for(const Path& folder, const QuantizationConfig& quantization);

}  // namespace garfish::detail
