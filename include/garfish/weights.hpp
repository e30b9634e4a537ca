#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "garfish/activation.hpp"
#include "garfish/device.hpp"
#include "garfish/export.h"
#include "garfish/matrix.hpp"
#include "garfish/scheme.hpp"

namespace garfish {

/// One layer with N outputs, K inputs and G groups a row, as views on one device.
/// A part is absent when its `data` is null. N and K are from 1 to 2^24.
struct GARFISH_API Weights {
  Scheme scheme;
  /// [N,K] of `Scheme::dtype()`, or for integers also of the signed type of that width. Dense weights are
  /// their own codes.
  ConstMatrix codes;
  /// [R,G], where R is `Scheme::scale_rows(N)`: e4m3 and not negative for nvfp4, e8m0 for mxfp4, and
  /// otherwise f32, f16 or bf16 of either sign. Absent if dense.
  ConstMatrix scales;
  /// [N,G], unless symmetric. Zero points are uint8 beside unsigned codes and int8 beside signed ones.
  /// Offsets have the type of the scales.
  ConstMatrix zeros;
  /// [1,K], optional: f32, f16 or bf16. Multiplies the input.
  ConstMatrix pre_scale;
  /// [1,N], optional: f32, f16 or bf16. Beside dense weights it has their type.
  ConstMatrix bias;
  /// [1,N], optional: f32, f16 or bf16. Multiplies each output's weights; a column stride of 0 makes it a
  /// tensor's global scale. Absent if dense.
  ConstMatrix channel_scale = {};
  /// [1,P] of int32, optional: the inputs in the order in which they form groups, so that G counts the groups
  /// of P. Each input comes once, and -1 pads. The other parts stay in the order of x. Absent if dense.
  ConstMatrix input_order = {};
  /// Only `InputRounding::fp8_static` and `InputRounding::nvfp4` use it. It is positive, or 0 while it is
  /// unset: such weights cannot be packed.
  float input_scale = 1;
  /// Whatever keeps the views alive. Empty when the caller does.
  std::vector<std::shared_ptr<const void>> owners;
  /// Makes the layer gated. The first half of its outputs are the gate's, the second the up projection's, and
  /// y has N/2 columns.
  std::optional<Gate> gate = {};

  /// Views dense weights: [N,K] of f32, f16 or bf16. Pass a [K,N] matrix as its `transposed()` view.
  static Weights dense(const ConstMatrix& values, const ConstMatrix& bias = {});

  [[nodiscard]] std::int64_t outputs() const { return codes.rows; }
  [[nodiscard]] std::int64_t inputs() const { return codes.columns; }
  [[nodiscard]] Device device() const { return codes.device; }

  /// These weights on `target`: the same views if they are there already, and otherwise a finished copy,
  /// whose strides may differ.
  [[nodiscard]] Weights to(Device target, Stream stream = nullptr) const;
};

/// Writes the weights' values, each rounded once, to `dense`: [N,K] of f32, f16 or bf16 on the same device.
/// The channel scale is folded in, and the pre-scale is not. Stream-ordered.
GARFISH_API void dequantize(const Weights& weights, const Matrix& dense, Stream stream = nullptr);

}  // namespace garfish
