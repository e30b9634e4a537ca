#pragma once

#include <optional>
#include <string>
#include <vector>

#include "commands.hpp"
#include "garfish/linear.hpp"
#include "garfish/weights.hpp"

namespace garfish::cli {

/// A layer to time or to tune, which stands for `count` like it.
struct Workload {
  LayerSpec spec;
  int count = 1;
  std::optional<Weights> stored = {};  ///< A checkpoint's own weights, in place of random ones.

  /// "N x K".
  [[nodiscard]] std::string shape() const;
};

/// The names that `--model` knows.
std::vector<std::string_view> model_names();

/// Those that a checkpoint stores unquantized.
enum class DenseLayers { left_out, included };

/// The model's layers, and then the shapes. With neither, the layers of the first known model.
std::vector<Workload> list_workloads(const WorkloadChoice& choice, DenseLayers dense_layers);

}  // namespace garfish::cli
