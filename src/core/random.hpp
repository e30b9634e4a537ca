#pragma once

#include <cstdint>

// Random numbers as a pure function of a seed and an index, so that every device and thread count agrees.

namespace garfish::detail {

/// The SplitMix64 generator's output at a position in a seed's sequence.
constexpr std::uint64_t random_bits(std::uint64_t seed, std::int64_t index) {
  std::uint64_t state =
      seed * 0xD1342543DE82EF95 + static_cast<std::uint64_t>(index + 1) * 0x9E3779B97F4A7C15;
  state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
  state = (state ^ state >> 27) * 0x94D049BB133111EB;
  return state ^ state >> 31;
}

/// Mean 0 and variance 1, from the sum of eight bytes: unlike `log` and `cos`, that is the same everywhere.
constexpr float random_normal(std::uint64_t seed, std::int64_t index) {
  constexpr int mean_of_sum = 1020;
  constexpr float inverse_deviation_of_sum = 1 / 209.0215F;
  const std::uint64_t bits = random_bits(seed, index);
  const std::uint64_t pair_sums = (bits & 0x00FF00FF00FF00FF) + (bits >> 8 & 0x00FF00FF00FF00FF);
  const auto sum = static_cast<int>(pair_sums * 0x0001000100010001 >> 48);
  return static_cast<float>(sum - mean_of_sum) * inverse_deviation_of_sum;
}

}  // namespace garfish::detail
