#pragma once

#include <cstdint>

#include "garfish/device.hpp"
#include "garfish/export.h"
#include "garfish/matrix.hpp"

namespace garfish {

/// The longest row that can be normalized.
inline constexpr std::int64_t max_norm_columns = 32768;

/// RMSNorm of each row: x / sqrt(mean(x * x) + epsilon) * (weight + weight_offset).
struct RmsNorm {
  ConstMatrix weight = {};  ///< [1,K] of f32, f16 or bf16. Without it there is no norm.
  float epsilon = 1e-6F;
  float weight_offset = 0;  ///< 1 for Gemma.
};

/// Gives y the norm of x, in stream order, with the same bits as a layer's `ForwardOptions::norm` gives its
/// product. With a `residual`, `sum` gets x + residual, and y the norm of that.
///
/// All have one shape and one type, f32, f16 or bf16, and all but x have contiguous rows. `sum` may be x or
/// `residual`, and y may be x.
GARFISH_API void rms_norm(const ConstMatrix& x, const RmsNorm& norm, const Matrix& y, Stream stream = nullptr,
                          const ConstMatrix& residual = {}, const Matrix& sum = {});

}  // namespace garfish
