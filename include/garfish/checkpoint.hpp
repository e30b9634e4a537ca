#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "garfish/export.h"
#include "garfish/tensor_file.hpp"
#include "garfish/weights.hpp"

namespace garfish {

namespace detail {
struct CheckpointState;
}

/// A quantized Hugging Face model on disk. Cheap to copy, and safe to share between threads.
class GARFISH_API Checkpoint {
 public:
  /// Checks the config against every layer's tensors, and reads no weights. What this version cannot read
  /// exactly is refused by name.
  static Checkpoint open(const std::filesystem::path& folder);

  /// The quantized linear layers, such as "model.layers.0.mlp.down_proj", ordered as `TensorFile::names`.
  [[nodiscard]] const std::vector<std::string>& layers() const;
  /// One of those, on the host. The result keeps its part of the files mapped, and may outlive this object.
  [[nodiscard]] Weights weights(std::string_view layer) const;

  /// The linear layers that are stored unquantized, as the tensors "LAYER.weight" and perhaps "LAYER.bias".
  [[nodiscard]] const std::vector<std::string>& dense_layers() const;
  [[nodiscard]] TensorFile tensors() const;

 private:
  explicit Checkpoint(std::shared_ptr<const detail::CheckpointState> state) : state_(std::move(state)) {}

  std::shared_ptr<const detail::CheckpointState> state_;
};

}  // namespace garfish
