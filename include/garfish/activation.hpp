#pragma once

#include <cstdint>
#include <limits>

namespace garfish {

/// A function of each output. docs/numerics.md has the formulas.
enum class Activation : std::int32_t {
  none = 0,
  silu = 1,
  gelu = 2,       ///< With the error function.
  gelu_tanh = 3,  ///< Its approximation with tanh.
  relu = 4,
  relu2 = 5,  ///< The square of ReLU.
};

/// How a gated layer makes one result of its gate's output g and its up projection's output u:
///
///     activation(min(g, limit)) * (clamp(u, -limit, limit) + up_offset)
///
/// The defaults are SwiGLU. gpt-oss has a `limit` of 7, a `slope` of 1.702 and an `up_offset` of 1.
struct Gate {
  Activation activation = Activation::silu;
  float limit = std::numeric_limits<float>::infinity();
  float slope = 1;  ///< SiLU is g * sigmoid(slope * g). No other activation takes one.
  float up_offset = 0;

  friend constexpr bool operator==(const Gate&, const Gate&) = default;
};

}  // namespace garfish
