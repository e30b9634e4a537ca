#pragma once

#include <functional>
#include <map>
#include <string>

#include "checkpoint/json.hpp"
#include "checkpoint/safetensors.hpp"
#include "garfish/weights.hpp"

// A producer is a program that writes quantized checkpoints. Each has an importer and a row in producers.cpp.

namespace garfish::detail {

/// For each quantized layer, a function that maps its weights. They refer to the `TensorMap` behind them.
using ImportedLayers = std::map<std::string, std::function<Weights()>, std::less<>>;

/// Checks the settings against the tensors of every quantized layer, and refuses what it cannot read exactly.
using Importer = ImportedLayers (*)(const Json& settings, const TensorMap& tensors);

ImportedLayers import_auto_round(const Json& settings, const TensorMap& tensors);
ImportedLayers import_awq(const Json& settings, const TensorMap& tensors);
ImportedLayers import_compressed_tensors(const Json& settings, const TensorMap& tensors);
ImportedLayers import_gptq(const Json& settings, const TensorMap& tensors);

/// What AutoGPTQ calls the file of weights, without its extension. Empty if the settings do not tell.
std::string gptq_file_stem(const Json& settings);

/// How a model says that it was quantized.
struct Quantization {
  std::string producer;  ///< Its `quant_method`. Empty for a dense model.
  Json settings;
};

Quantization find_quantization(const Path& folder, const Json& config);

/// Refuses a producer that has none.
Importer importer_for(const Path& folder, const std::string& producer);

}  // namespace garfish::detail
