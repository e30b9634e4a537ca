#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "garfish/activation.hpp"
#include "garfish/linear.hpp"

namespace garfish::detail {

/// What a call makes of the two halves of a gated layer.
enum class Halves {
  none,   ///< The layer is not gated.
  gated,  ///< y gets activation(gate) * up.
  apart,  ///< y gets the gate's outputs, and then the up projection's.
};

/// All that happens to an output after its bias: the activation or the gate, the rounding, and the residual.
/// Product kernels, row passes and the CPU share it.
struct Finish {
  /// Without a gate, only its activation counts.
  Gate formula = {.activation = Activation::none};
  Halves halves = Halves::none;
  ConstMatrix residual = {};
  /// SiLU and the GELU with tanh are both g / (1 + 2^(g * (linear + cubic * g * g))).
  float linear = 0;
  float cubic = 0;

  static Finish of(const std::optional<Gate>& gate, const ForwardOptions& options) {
    if (gate && options.ungated) return {.halves = Halves::apart, .residual = options.residual};
    const Gate formula = gate.value_or(Gate{options.activation});
    // (1 + tanh(z)) / 2 is the sigmoid of 2z.
    const bool has_tanh = formula.activation == Activation::gelu_tanh;
    const double linear =
        -std::numbers::log2e * (has_tanh ? 2 * std::sqrt(2 / std::numbers::pi) : formula.slope);
    return {.formula = formula,
            .halves = gate ? Halves::gated : Halves::none,
            .residual = options.residual,
            .linear = static_cast<float>(linear),
            .cubic = static_cast<float>(has_tanh ? 0.044715 * linear : 0)};
  }

  /// Whether each output goes to y as it is, in the order of the weights' rows.
  [[nodiscard]] constexpr bool changes_nothing() const { return !activates() && residual.data == nullptr; }
  [[nodiscard]] constexpr bool activates() const {
    return formula.activation != Activation::none || halves == Halves::gated;
  }
  [[nodiscard]] constexpr bool has_sigmoid() const {
    return formula.activation == Activation::silu || formula.activation == Activation::gelu_tanh;
  }

  // NaN stays NaN in each of these.

  /// The whole gate, where it `has_sigmoid`.
  [[nodiscard]] GARFISH_HOST_DEVICE float sigmoid_gate(float gate, float up) const {
    return times_sigmoid(lesser(gate, formula.limit)) * factor_of(up);
  }

  /// Clamps each value to the limit, and applies the activation. It takes several, so that a kernel chooses
  /// the function once for all of them.
  template <int Count>
  GARFISH_HOST_DEVICE void activate(float (&values)[Count]) const {
    for (float& value : values) value = lesser(value, formula.limit);
    if (has_sigmoid()) {
      for (float& value : values) value = times_sigmoid(value);
    } else if (formula.activation == Activation::gelu) {
      for (float& value : values) value *= 0.5F + 0.5F * erff(value * (std::numbers::sqrt2_v<float> / 2));
    } else if (formula.activation != Activation::none) {
      for (float& value : values)
        value = value < 0 ? 0 : value * (formula.activation == Activation::relu2 ? value : 1);
    }
  }

  /// The clamped and offset output of the up projection, which multiplies the gate's activation.
  [[nodiscard]] GARFISH_HOST_DEVICE float factor_of(float up) const {
    return formula.up_offset - lesser(-lesser(up, formula.limit), formula.limit);
  }

  /// The columns of y that get packed channels 2 * `pair` and 2 * `pair` + 1. y has `columns` columns, and a
  /// result of `columns` or more means that the channel is not stored.
  [[nodiscard]] constexpr int even_column(int pair, int columns) const {
    if (halves == Halves::none) return 2 * pair;
    return halves == Halves::apart && 2 * pair >= columns ? columns : pair;
  }
  [[nodiscard]] constexpr int odd_column(int pair, int columns) const {
    if (halves == Halves::none) return 2 * pair + 1;
    return halves == Halves::apart ? columns / 2 + pair : columns;
  }

  /// Finishes a token's outputs of two neighbouring packed channels, and stores them. Plain rather than fast.
  GARFISH_HOST_DEVICE void store_pair(const Matrix& y, std::int64_t token, int pair, float even,
                                      float odd) const {
    float values[] = {even, odd};
    if (activates()) activate(values);
    if (halves == Halves::gated) values[0] *= factor_of(odd);
    store_output(y, token, even_column(pair, static_cast<int>(y.columns)), values[0]);
    store_output(y, token, odd_column(pair, static_cast<int>(y.columns)), values[1]);
  }

 private:
  /// `fmin` would turn NaN into the limit.
  static GARFISH_HOST_DEVICE float lesser(float value, float limit) {
#ifdef __CUDA_ARCH__
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
#else
    return value > limit ? limit : value;
#endif
  }

  [[nodiscard]] GARFISH_HOST_DEVICE float times_sigmoid(float value) const {
    float sigmoid = value * (linear + cubic * value * value);
#ifdef __CUDA_ARCH__
    // `exp2f` and a division take several times the instructions, for subnormals that make no difference
    // here.
    asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
#else
    sigmoid = 1 / (1 + std::exp2(sigmoid));
#endif
    return value * sigmoid;
  }

  GARFISH_HOST_DEVICE void store_output(const Matrix& y, std::int64_t token, int column, float value) const {
    if (column >= y.columns) return;
    if (residual.data != nullptr) value = round_to(y.dtype, value) + load_float(residual, token, column);
    store_float(y, token, column, value);
  }
};

}  // namespace garfish::detail
