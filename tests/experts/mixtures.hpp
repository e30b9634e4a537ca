#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "garfish/experts.hpp"
#include "support/tensor.hpp"

namespace garfish::testing {

/// Experts whose projections are both like `model`, but for their shapes.
ExpertsSpec experts_like(const LayerSpec& model, const Mixture& mixture, std::int64_t hidden,
                         std::int64_t intermediate, std::optional<Gate> gate = Gate{});

/// `sample_weights`, made once.
ExpertWeights held_experts(const ExpertsSpec& spec, Device device = {});

/// The layer held to each of its tactics in turn, the portable ones included.
std::vector<Experts> all_tactics(const ExpertWeights& weights, DType activation_dtype, Device device);

/// Verifies every tactic, for each number of rows.
void expect_all_tactics_right(const ExpertsSpec& spec, Device device,
                              const std::vector<std::int64_t>& token_counts, bool skewed = false);

using Ids = std::vector<std::vector<std::int64_t>>;

/// Each token's are different experts, as far as there are enough.
Ids random_ids(std::int64_t tokens, int top_k, int experts, std::uint64_t seed = 1);

/// A matrix of int32 or int64.
Tensor tensor_of(const Ids& ids, int top_k, DType dtype, Device device);

/// The operands of a call, with seeded x and weights.
struct RoutedCall {
  RoutedCall(const ExpertsSpec& spec, Ids chosen, Device device, std::uint64_t seed = 1);

  [[nodiscard]] Routing routing() const { return {ids.view(), weights.view()}; }
  /// Calls `forward` with a workspace full of NaN, and waits.
  void run(const Experts& layer, const Matrix& y, const ExpertsForwardOptions& options = {}) const;
  /// y, row by row.
  [[nodiscard]] std::vector<float> outputs(const Experts& layer) const;
  /// The same from a float64 loop over tokens and choices, which rounds no activations.
  [[nodiscard]] std::vector<float> exact_outputs(const ExpertWeights& experts) const;

  Ids listed_ids;
  Tensor x;
  Tensor ids;
  Tensor weights;
};

/// The relative error that a call's roundings to this type explain.
double tolerance_of(DType dtype);

/// Whether each row's error is within the tolerance, relative to the exact row's norm. So zeros must be
/// exact.
::testing::AssertionResult are_close(const std::vector<float>& values, const std::vector<float>& exact,
                                     std::int64_t columns, double tolerance);

}  // namespace garfish::testing
