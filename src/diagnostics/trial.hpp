#pragma once

#include <cstdint>
#include <vector>

#include "diagnostics/output_check.hpp"

namespace garfish::detail {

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
