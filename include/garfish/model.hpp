#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "garfish/device.hpp"
#include "garfish/export.h"
#include "garfish/quantize.hpp"
#include "garfish/scheme.hpp"
#include "garfish/tensor_file.hpp"

// Whole Hugging Face models. An output folder has no config.json until it is complete. It may exist already
// if it is empty.

namespace garfish {

struct QuantizeModelOptions {
  /// Any without real offsets or a static scale of the activations. Where its groups or blocks do not divide
  /// a layer, that layer gets others that do, or stays dense.
  Scheme scheme{.zero_kind = ZeroKind::point};
  QuantizeMethod method = QuantizeMethod::search;
  /// Layers to quantize besides those known from the architecture. A pattern is a shell glob for one or more
  /// whole parts of a dotted name, or "re:" and a regular expression for its start.
  std::vector<std::string> include;
  /// Layers to leave dense, as patterns too.
  std::vector<std::string> skip;
  Device device;
  IfExists if_exists = IfExists::fail;
  /// Called before each layer is quantized. If it throws, the work is abandoned.
  std::function<void(std::string_view layer, std::size_t done, std::size_t total)> progress;
};

/// What became of one 2-D tensor, or of one expert's matrix in a stack.
struct LayerReport {
  std::string name;  ///< The tensor's, without ".weight", or one like "P.3.gate_proj".
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  std::optional<Scheme> scheme;  ///< Absent if it stayed dense.
  std::string note;              ///< Why it stayed dense or got another scheme, if it did.
  std::int64_t bytes_before = 0;
  std::int64_t bytes_after = 0;
  double relative_error = 0;  ///< The Frobenius norm of the change in the weights over that of the weights.
};

struct ModelReport {
  std::vector<LayerReport> layers;
  std::int64_t bytes_before = 0;  ///< Of all tensors, whatever their rank.
  std::int64_t bytes_after = 0;
  std::vector<std::string> copied_files;
  std::vector<std::string> omitted_files;  ///< Other copies of the model, and what its training left.
};

/// Writes the safetensors model in `model_folder` as a compressed-tensors checkpoint, with its other tensors
/// and files. One layer is in memory at a time. gpt-oss in mxfp4a16 gets the format of its own files.
GARFISH_API ModelReport quantize_model(const std::filesystem::path& model_folder,
                                       const std::filesystem::path& output_folder,
                                       const QuantizeModelOptions& options = {});

struct SampleModelOptions {
  std::int64_t hidden_size = 1024;  ///< A multiple of 64, up to 16384.
  std::int64_t blocks = 2;          ///< From 1 to 1024.
  IfExists if_exists = IfExists::fail;
};

/// Writes a Llama model with seeded random bf16 weights and no tokenizer, for trials without a download.
GARFISH_API void write_sample_model(const std::filesystem::path& output_folder,
                                    const SampleModelOptions& options = {});

}  // namespace garfish
