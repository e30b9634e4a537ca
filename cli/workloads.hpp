#pragma once

#include <optional>
#include <string>
#include <vector>

#include "commands.hpp"
#include "garfish/experts.hpp"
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
  [[nodiscard]] std::string scheme() const { return spec.scheme.description(); }
  [[nodiscard]] DType activation_dtype() const { return spec.activation_dtype; }
  /// Those that one token is multiplied by.
  [[nodiscard]] std::int64_t weights_for_a_token() const { return spec.outputs * spec.inputs; }
};

/// The same for a layer of experts.
struct ExpertsWorkload {
  ExpertsSpec spec;
  int count = 1;
  std::optional<ExpertWeights> stored = {};

  [[nodiscard]] std::string shape() const;
  [[nodiscard]] std::string scheme() const;
  [[nodiscard]] DType activation_dtype() const { return spec.up.activation_dtype; }
  [[nodiscard]] std::int64_t weights_for_a_token() const {
    return spec.mixture.top_k * (spec.up.outputs + spec.intermediate_size()) * spec.hidden_size();
  }
};

struct Workloads {
  std::vector<Workload> linear;
  std::vector<ExpertsWorkload> experts;

  [[nodiscard]] std::size_t size() const { return linear.size() + experts.size(); }
};

/// The names that `--model` knows.
std::vector<std::string_view> model_names();

/// Those that a checkpoint stores unquantized.
enum class DenseLayers { left_out, included };

/// The model's layers, and then the shapes. With neither, the layers of the first known model. There is at
/// least one.
Workloads list_workloads(const WorkloadChoice& choice, DenseLayers dense_layers);

}  // namespace garfish::cli
