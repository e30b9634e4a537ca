#pragma once

#include <cstdint>
#include <vector>

#include "backend/backend.hpp"
#include "garfish/diagnostics.hpp"
#include "weights/judging.hpp"

namespace garfish::detail {

/// How many multiplications the reference may use. A thorough check then takes about a tenth of a second on a
/// CPU, and less on a GPU.
std::int64_t affordable_products(Device device, Effort effort);

/// The reference result for one input, kept on its device to judge any number of outputs. A layer of
/// w4a8-fast has two, with its weights rounded and as they are. One limit that was wide enough for both would
/// let many faults pass.
class OutputCheck {
 public:
  /// `weights` and `x` are on one device. Outputs are sampled if all would take over `max_products` products.
  OutputCheck(const Weights& weights, const ConstMatrix& x, float alpha, std::int64_t max_products)
      : OutputCheck(weights, x, {.alpha = alpha}, x.dtype, x.dtype, max_products) {}
  /// The same for any call. It reads the options' residual now. If they have a norm, x is its result.
  OutputCheck(const Weights& weights, const ConstMatrix& x, const ForwardOptions& options,
              DType activation_dtype, DType output_dtype, std::int64_t max_products);
  /// The same for the last step of a layer of experts.
  OutputCheck(const RouteRows& terms, std::int64_t max_products);

  /// Waits for the default stream. The test of noise assumes that x has random signs.
  [[nodiscard]] Verification operator()(const ConstMatrix& y) const;

 private:
  struct Reference {
    Buffer expectations;
    double noise_limit;
  };

  OutputCheck(OutputSample sample, Device device);

  /// Returns the room for its expectations.
  Expectation* add_reference(double noise_limit);
  [[nodiscard]] Verification compare(const ConstMatrix& y, const Reference& reference) const;

  OutputSample sample_;
  std::vector<Reference> references_;
  Buffer summaries_;
};

/// Seeded random input for a layer, room for its output, and the reference to judge that output by.
class Trial {
 public:
  Trial(const Weights& weights, DType activation_dtype, Device device, std::int64_t tokens,
        Effort effort = Effort::thorough, bool rounded_input = false);

  /// Makes every output NaN, so that one left unwritten fails.
  void poison() const;
  [[nodiscard]] Verification judge() const { return check_(y()); }

  [[nodiscard]] const Matrix& x() const { return x_; }
  [[nodiscard]] const Matrix& y() const { return y_; }
  /// Absent unless x is rounded.
  [[nodiscard]] const ConstMatrix& input_scales() const { return input_scales_; }

 private:
  Matrix allocate(DType dtype, std::int64_t tokens, std::int64_t columns, Device device);
  Matrix random_input(const Weights& weights, DType dtype, std::int64_t tokens, Device device);
  ConstMatrix constant_scales(const Weights& weights);

  std::vector<Buffer> memory_;
  Matrix x_;
  ConstMatrix input_scales_;
  Matrix y_;
  OutputCheck check_;
};

}  // namespace garfish::detail
