#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "garfish/expert_weights.hpp"
#include "garfish/export.h"
#include "garfish/tensor_file.hpp"
#include "garfish/weights.hpp"

namespace garfish {

namespace detail {
struct CheckpointState;
class Json;
}  // namespace detail

struct CheckpointOptions {
  /// Keeps activations in 16 bits, however the checkpoint asks for them to be rounded.
  bool weight_only = false;
  /// Gives linear layers of the scheme "w4a8" the less exact "w4a8-fast", which no checkpoint can ask for.
  bool fast_w4a8 = false;
};

/// The values of a model's config.json. A key may go into objects, as "rope_scaling.factor" does.
class GARFISH_API ModelConfig {
 public:
  /// Whether the value is there, and not null.
  [[nodiscard]] bool contains(std::string_view key) const;

  // Each throws, naming the file and the key, if the value is missing or of another type.
  [[nodiscard]] std::int64_t integer(std::string_view key) const;
  [[nodiscard]] double number(std::string_view key) const;
  [[nodiscard]] bool boolean(std::string_view key) const;
  [[nodiscard]] std::string string(std::string_view key) const;

 private:
  friend class Checkpoint;
  explicit ModelConfig(std::shared_ptr<const detail::Json> root) : root_(std::move(root)) {}

  std::shared_ptr<const detail::Json> root_;
};

/// A Hugging Face model on disk, quantized or dense. Cheap to copy, and safe to share between threads.
class GARFISH_API Checkpoint {
 public:
  /// Takes the model's folder, or its safetensors file. Checks the config against every layer's tensors, and
  /// reads no weights. What this version cannot run exactly is refused by name, unless it can be skipped.
  static Checkpoint open(const std::filesystem::path& path, const CheckpointOptions& options = {});

  /// The quantized linear layers, such as "model.layers.0.mlp.down_proj", ordered as `TensorFile::names`.
  /// A dense model has none.
  [[nodiscard]] const std::vector<std::string>& layers() const;
  /// The linear layers that are stored unquantized. Routers are usually among them.
  [[nodiscard]] const std::vector<std::string>& dense_layers() const;
  /// A layer of either list, on the host. The result keeps its part of the files mapped, and may outlive this
  /// object. Dense weights whose bias has another type come as f32. GPT-2's Conv1D comes as [N,K] too.
  [[nodiscard]] Weights weights(std::string_view layer) const;

  /// The modules of experts, quantized or dense, such as "model.layers.0.mlp.experts", in the same order.
  /// Their matrices are in neither list above. Shared experts are ordinary layers.
  [[nodiscard]] const std::vector<std::string>& expert_layers() const;
  /// One of them, with the formula of the model's type. Each expert is read to the host when it is asked for.
  /// The result may outlive this object.
  [[nodiscard]] ExpertWeights experts(std::string_view layer) const;

  /// The layers and modules of experts that cannot be read, and are in no list above. Either the model does
  /// not run them, as with a draft block, or they are dense, and so can be run from their plain tensors.
  /// Asking for one throws the reason.
  [[nodiscard]] const std::vector<std::string>& skipped_layers() const;

  [[nodiscard]] ModelConfig config() const;
  [[nodiscard]] TensorFile tensors() const;
  /// The files of its tensors, its configs and the index of its shards.
  [[nodiscard]] std::vector<std::filesystem::path> files() const;

 private:
  explicit Checkpoint(std::shared_ptr<const detail::CheckpointState> state) : state_(std::move(state)) {}

  std::shared_ptr<const detail::CheckpointState> state_;
};

/// A linear layer, or a module of experts. For experts, the scheme and the sizes are those of one
/// `Expert::up`, the bytes are those of all experts, and each `has_` member is true if any projection has
/// that part.
struct InspectedLayer {
  std::string name;
  /// Why `Checkpoint::open` refuses it, or empty. If there is a scheme all the same, it can run weight-only.
  std::string unsupported = {};
  /// Absent if the weights cannot be read. Then nothing below is known either.
  std::optional<Scheme> scheme = {};
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  std::int64_t stored_bytes = 0;  ///< Of all its tensors but the bias.
  bool has_bias = false;
  bool has_pre_scale = false;
  bool has_input_order = false;
  std::optional<Mixture> mixture = {};     ///< Only experts have this and the members below.
  std::optional<Gate> gate = {};           ///< Of `Expert::up`.
  std::optional<Scheme> down_scheme = {};  ///< Of `Expert::down`.
  /// What the file calls an expert's gate, if it has one, and its up and down projections: "w1", "w3" and
  /// "w2", or else "gate_proj", "up_proj" and "down_proj".
  std::vector<std::string> projections = {};
};

struct Inspection {
  std::string producer;  ///< The `quant_method`, such as "gptq". Empty for a dense model.
  /// Why no layer can be read, or empty. If it is set, none is listed.
  std::string unsupported = {};
  std::vector<InspectedLayer> layers = {};  ///< The quantized ones, the dense ones, and the experts.
  /// Those of `Checkpoint::skipped_layers`, which are not among the others. Each has only a name and a
  /// reason.
  std::vector<InspectedLayer> skipped = {};
};

/// Describes a model, quantized or not. It reports what `Checkpoint::open` refuses as unsupported, and throws
/// for files that are missing, damaged, contradictory or not safetensors.
GARFISH_API Inspection inspect(const std::filesystem::path& path, const CheckpointOptions& options = {});

}  // namespace garfish
