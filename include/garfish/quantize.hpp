#pragma once

#include <cstdint>

#include "garfish/device.hpp"
#include "garfish/export.h"
#include "garfish/matrix.hpp"
#include "garfish/weights.hpp"

namespace garfish {

/// How the quantizer chooses each group's range.
enum class QuantizeMethod : std::int32_t {
  absmax = 0,  ///< The largest magnitude. Symmetric schemes only.
  minmax = 1,  ///< The least and the greatest value. Schemes with zero points or offsets only.
  search = 2,  ///< The clipped range with the least squared error. Any scheme.
};

/// Quantizes `dense`, an [N,K] matrix of f32, f16 or bf16, on the device where it is, and waits for the
/// result. Pass a [K,N] matrix as its `transposed()` view. Every device gives the same bytes.
///
/// Codes come unsigned and row-major, each row padded with zero bits to a whole number of 32-bit words.
/// Scales and zeros are contiguous, and scales have the type of `dense`. A non-finite weight is an error.
GARFISH_API Weights quantize(const ConstMatrix& dense, const Scheme& scheme, QuantizeMethod method,
                             Stream stream = nullptr);

}  // namespace garfish
