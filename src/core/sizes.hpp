#pragma once

#include <cstddef>
#include <cstdint>

#include "core/errors.hpp"

namespace garfish::detail {

/// The most outputs or inputs that a layer may have. Kernels count channels and inputs in 32 bits.
inline constexpr std::int64_t max_layer_dimension = std::int64_t{1} << 24;
/// The most rows that one call may have. Kernels count tokens in 32 bits too; only offsets take 64.
inline constexpr std::int64_t max_token_count = std::int64_t{1} << 30;

template <class Integer, class Divisor>
constexpr Integer ceil_div(Integer value, Divisor divisor) {
  return (value + static_cast<Integer>(divisor) - 1) / static_cast<Integer>(divisor);
}

template <class Integer, class Multiple>
constexpr Integer round_up(Integer value, Multiple multiple) {
  return ceil_div(value, multiple) * static_cast<Integer>(multiple);
}

inline std::int64_t checked_product(std::int64_t left, std::int64_t right) {
  std::int64_t product = 0;
  require(!__builtin_mul_overflow(left, right, &product), "the size ", left, " x ", right, " overflows");
  return product;
}

inline std::int64_t checked_sum(std::int64_t left, std::int64_t right) {
  std::int64_t sum = 0;
  require(!__builtin_add_overflow(left, right, &sum), "the size ", left, " + ", right, " overflows");
  return sum;
}

inline bool is_aligned(const void* address, std::size_t alignment) {
  return reinterpret_cast<std::uintptr_t>(address) % alignment == 0;
}

}  // namespace garfish::detail
