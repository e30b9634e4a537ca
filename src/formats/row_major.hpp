#pragma once

#include <array>
#include <cstdint>

#include "garfish/scheme.hpp"

// Weights that tensor cores can read as they are. They stay row-major, so that cuBLASLt reads the same copy.

namespace garfish::detail {

/// Of the activations' own 16-bit type.
struct Dense {
  static constexpr int bits = 16;
};

/// e4m3. Its scales, where a row has several, are a section of their own.
struct Fp8 {
  static constexpr int bits = 8;
  static constexpr std::array<std::int32_t, 3> group_sizes{128, 256, Scheme::whole_row};
};

template <class Format>
inline constexpr bool is_row_major = !requires { Format::tile_words; };

}  // namespace garfish::detail
