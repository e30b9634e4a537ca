#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "garfish/diagnostics.hpp"
#include "garfish/linear.hpp"
#include "support/tensor.hpp"

namespace garfish::testing {

/// Makes `tensor` one of the parts of `weights`, which then keep it alive.
void set_part(Weights& weights, ConstMatrix Weights::* part, const Tensor& tensor);

/// Host weights that use every code and zero point, with scales of both signs. Dense ones are Gaussian.
Weights random_weights(const LayerSpec& spec, std::uint64_t seed = 1);

/// Symmetric host weights with these levels (code less zero), and scales in f32 where the scheme allows.
Weights weights_of(const Scheme& scheme, std::int64_t outputs, std::int64_t inputs, const ValueAt& level_at,
                   const ValueAt& scale_at);

/// Every weight type, kind of zero and activation type, at each of these group sizes.
std::vector<LayerSpec> all_schemes(std::int64_t outputs, std::int64_t inputs,
                                   const std::vector<int>& group_sizes);

/// Each floating-point weight type with each shape of its scales, and each way to round activations, in both
/// activation types.
std::vector<LayerSpec> float_schemes(std::int64_t outputs, std::int64_t inputs);

/// f32, tf32, f16 and bf16.
std::vector<LayerSpec> dense_schemes(std::int64_t outputs, std::int64_t inputs);

/// The layer held to each of its tactics in turn, the portable ones included.
std::vector<Linear> all_tactics(const Weights& weights, DType activation_dtype, Device device);

/// Calls `forward` with a workspace full of NaN, and waits.
void run(const Linear& layer, const ConstMatrix& x, const Matrix& y, const ForwardOptions& options = {});

/// The outputs for `x`, row by row.
std::vector<float> outputs_of(const Linear& layer, const ConstMatrix& x, float alpha = 1);

::testing::AssertionResult passed(const Verification& verification);

/// Whether the values are the same, down to the signs of zeros. Any NaN equals any other.
::testing::AssertionResult are_identical(const std::vector<float>& values,
                                         const std::vector<float>& expected);

/// Checks every output of every tactic against the reference, for random inputs of each number of rows.
void expect_all_tactics_right(const Weights& weights, DType activation_dtype, Device device,
                              const std::vector<std::int64_t>& token_counts, float alpha = 1);

/// Whether `normed` is the norm of `rows`, within a rounding of the float64 result.
::testing::AssertionResult is_norm_of(const ConstMatrix& normed, const ConstMatrix& rows,
                                      const RmsNorm& norm);

/// Each sum of two elements, rounded to their type.
std::vector<float> sums_of(const ConstMatrix& one, const ConstMatrix& other);

/// Checks that every tactic gives `expected` for every output.
void expect_every_output(const Weights& weights, const Tensor& x, float expected, float alpha = 1);

inline ValueAt constant(float value) {
  return [value](std::int64_t, std::int64_t) { return value; };
}

inline constexpr std::int64_t every_output = std::int64_t{1} << 62;

}  // namespace garfish::testing
