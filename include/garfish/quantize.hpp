#pragma once

#include <cstdint>
#include <string_view>

#include "garfish/device.hpp"
#include "garfish/export.h"
#include "garfish/matrix.hpp"
#include "garfish/weights.hpp"

namespace garfish {

/// How the quantizer chooses each group's range.
enum class QuantizeMethod : std::int32_t {
  absmax = 0,  ///< The largest magnitude. Symmetric schemes only.
  minmax = 1,  ///< The least and the greatest value. Schemes with zero points or offsets only.
  search = 2,  ///< The range with the least squared error. Any scheme; for FP8 it is `absmax`.
};

/// The scheme that a name stands for when a whole model is quantized: that of `Scheme::parse`, with zero
/// points where `method` needs them, and for "w4a16" wherever it can have them. They lose less there, whereas
/// servers refuse them in "w8a16" and "w4a8".
GARFISH_API Scheme model_scheme(std::string_view name, QuantizeMethod method = QuantizeMethod::search);

/// Quantizes `dense`, an [N,K] matrix of f32, f16 or bf16, on the device where it is, and waits for the
/// result. Pass a [K,N] matrix as its `transposed()` view. Every device gives the same bytes.
///
/// Codes come row-major, and unsigned if they are integers, each row padded with zero bits to a whole number
/// of 32-bit words. Scales and zeros are contiguous, and scales have the type of `dense` unless the scheme
/// fixes it. NVFP4's global scale is the `channel_scale`. Where the scheme uses an `input_scale`, that is
/// left unset, since only calibration can choose it. A non-finite weight is an error.
GARFISH_API Weights quantize(const ConstMatrix& dense, const Scheme& scheme, QuantizeMethod method,
                             Stream stream = nullptr);

/// The wi4a16 operator: `absmax` to 4 bits in groups of 128, in that operator's own form. Waits for the
/// result.
///
/// `dense` is [K,N] of f16 or bf16, with K a multiple of 128 and N even. `codes` is [N/2,K] of int8: byte
/// [j,k] holds the signed codes of outputs 2j, in its low half, and 2j + 1. `scales` and `zeros` are
/// [K/128,N] of the type of `dense`, and every zero is +0. All four are on one device, and must not overlap.
GARFISH_API void quantize_wi4a16(const ConstMatrix& dense, const Matrix& codes, const Matrix& scales,
                                 const Matrix& zeros, Stream stream = nullptr);

}  // namespace garfish
