#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "garfish/device.hpp"
#include "garfish/export.h"
#include "garfish/quantize.hpp"
#include "garfish/scheme.hpp"
#include "garfish/tensor_file.hpp"
#include "garfish/weights.hpp"

// Whole Hugging Face models. An output folder has no config.json until it is complete. It may exist already
// if it is empty.

namespace garfish {

namespace detail {
struct PlannedModel;
class ModelOutput;
}  // namespace detail

struct QuantizeModelOptions {
  /// Any scheme but one with `ZeroKind::offset`. Where its groups or blocks do not divide a layer, that layer
  /// gets others that do, or stays dense. A static scale of the activations must be given to
  /// `ModelWriter::write`.
  Scheme scheme{.zero_kind = ZeroKind::point};
  QuantizeMethod method = QuantizeMethod::search;
  /// Layers to quantize besides the blocks' projections, such as "lm_head". A pattern is a shell glob for one
  /// or more whole parts of a dotted name, or "re:" and a regular expression for its start.
  std::vector<std::string> include;
  /// Layers to leave dense, as patterns too.
  std::vector<std::string> skip;
  Device device;
  IfExists if_exists = IfExists::fail;
  /// Called before each layer is quantized without data. If it throws, the work is abandoned.
  std::function<void(std::string_view layer, std::size_t done, std::size_t total)> progress;
  /// Unless it is empty, exactly these layers are quantized, with these schemes. That is for writing weights
  /// that are quantized already; `scheme`, `include` and `skip` then play no part.
  std::map<std::string, Scheme> layer_schemes = {};
  /// Gives routed experts no zero points even if `scheme` has them, as transformers cannot decode theirs.
  /// That needs the method `search`. `garfish quantize` sets it unless it is given --zero-kind.
  bool symmetric_experts = false;
};

/// What became of a tensor of two or more dimensions, of an expert's matrix in a stack, or of a tied head.
struct LayerReport {
  std::string name;  ///< The tensor's, without ".weight", or one like "P.3.gate_proj".
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  std::optional<Scheme> scheme;  ///< Absent if it stayed dense.
  std::string note;              ///< Why it stayed dense or got another scheme, or its writer's remark.
  std::int64_t bytes_before = 0;
  std::int64_t bytes_after = 0;
  double relative_error = 0;  ///< The Frobenius norm of the change in the weights over that of the weights.
  std::string tensor = {};  ///< That of its dense weights: "NAME.weight", or the embedding's for a tied head.
  bool is_transposed = false;  ///< Whether that is [K,N], as a Conv1D's is. Quantized layers never are.
};

struct ModelReport {
  std::vector<LayerReport> layers;
  std::int64_t bytes_before = 0;  ///< Of all tensors, whatever their number of dimensions.
  std::int64_t bytes_after = 0;
  std::vector<std::string> copied_files;
  std::vector<std::string> omitted_files;  ///< Other copies of the model, and what its training left.
};

/// What quantizing a safetensors model would do with each layer, decided from its headers alone.
/// Cheap to copy, and safe to share between threads.
class GARFISH_API ModelPlan {
 public:
  explicit ModelPlan(const std::filesystem::path& model_folder, const QuantizeModelOptions& options = {});

  /// These have no error yet, and their dense size as `bytes_after`.
  [[nodiscard]] const std::vector<LayerReport>& layers() const;
  /// Sets of layers that servers join into one, which has a single scale of each tensor-wide kind: NVFP4's
  /// global scale, FP8's scale per tensor and `Weights::input_scale`. Only layers with such a scale are here.
  [[nodiscard]] const std::vector<std::vector<std::string>>& shared_scales() const;
  /// Quantizes a layer that has a scheme, without data, on the options' device. The result is on the host,
  /// has no bias, and has the tensor-wide scale of its set.
  [[nodiscard]] Weights quantize(std::string_view layer) const;

 private:
  friend class ModelWriter;

  std::shared_ptr<const detail::PlannedModel> model_;
};

/// Writes a model as a compressed-tensors checkpoint, with its other tensors and files, from layers that the
/// caller may quantize by any method. gpt-oss in mxfp4a16 gets the format of its own files.
/// Nothing appears in the output folder before `commit`, even if the process is killed.
/// One thread may use it at a time. What is on a GPU is read after the work on the default stream.
class GARFISH_API ModelWriter {
 public:
  /// Refuses an unusable output at once.
  ModelWriter(const std::filesystem::path& model_folder, const std::filesystem::path& output_folder,
              const QuantizeModelOptions& options = {});
  ModelWriter(const ModelWriter&) = delete;
  ModelWriter(ModelWriter&&) = delete;
  ModelWriter& operator=(const ModelWriter&) = delete;
  ModelWriter& operator=(ModelWriter&&) = delete;
  ~ModelWriter();

  [[nodiscard]] const ModelPlan& plan() const { return plan_; }

  /// Stores one of the plan's quantized layers. Each may come once, in any order and from any device.
  ///
  /// `weights` have the plan's scheme, and the types and layout that `quantize` gives for the stored matrix.
  /// Their bias, if any, replaces the layer's. Layers that share NVFP4's global scale must have the same.
  /// `note` is added to the layer's report. So is `relative_error`, which by default is measured against the
  /// stored matrix; give it if the matrix was changed before it was quantized.
  void write(std::string_view layer, const Weights& weights, std::string_view note = {},
             std::optional<double> relative_error = {});

  /// Gives new values to a tensor that is copied, such as a norm's weight or a bias. `values` is of f32, f16
  /// or bf16, has the tensor's last dimension as its columns, and is rounded to the tensor's type.
  void replace(std::string_view tensor, const ConstMatrix& values);

  /// Writes what `ModelPlan::quantize` gives for each layer that has not been written, and puts the output in
  /// place. Whether or not it succeeds, the writer takes nothing more.
  ModelReport commit();

 private:
  ModelPlan plan_;
  std::unique_ptr<detail::ModelOutput> output_;
};

/// Commits a `ModelWriter` at once, so every layer is quantized without data. One is in memory at a time.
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
