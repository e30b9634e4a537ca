#pragma once

#include <cstdint>

#include "garfish/quantize.hpp"

namespace garfish::detail {

/// Whether NVFP4 weights get a global scale, as their `channel_scale`.
enum class GlobalScale : std::uint8_t { none, fitted };

[[noreturn]] void fail_not_finite(std::int64_t channel, std::int64_t input);

/// `quantize` for FP8 and FP4, whose arguments have been checked.
Weights quantize_floats(const ConstMatrix& dense, const Scheme& scheme, QuantizeMethod method,
                        GlobalScale global_scale, Stream stream);

}  // namespace garfish::detail
