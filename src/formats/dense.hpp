#pragma once

namespace garfish::detail {

/// Weights of the activations' own 16-bit type. They stay row-major, so that cuBLASLt reads the same copy.
struct Dense {
  static constexpr int bits = 16;
};

}  // namespace garfish::detail
