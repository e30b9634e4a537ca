#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "garfish/device.hpp"
#include "garfish/export.h"
#include "garfish/matrix.hpp"
#include "garfish/scheme.hpp"

namespace garfish {

/// One layer with N outputs, K inputs and G groups a row, as views on one device.
/// A part is absent when its `data` is null. N and K are from 1 to 2^24.
struct GARFISH_API Weights {
  Scheme scheme;
  /// [N,K]: uint4 or int4 for 4-bit schemes, uint8 or int8 for 8-bit ones, and the weights themselves for
  /// dense ones.
  ConstMatrix codes;
  /// [N,G]: f32, f16 or bf16, of either sign. Absent if dense.
  ConstMatrix scales;
  /// [N,G], unless symmetric. Zero points are uint8 beside unsigned codes and int8 beside signed ones.
  /// Offsets have the type of the scales.
  ConstMatrix zeros;
  /// [1,K], optional: f32, f16 or bf16. Multiplies the input.
  ConstMatrix pre_scale;
  /// [1,N], optional: f32, f16 or bf16. Beside dense weights it has their type.
  ConstMatrix bias;
  /// Whatever keeps the views alive. Empty when the caller does.
  std::vector<std::shared_ptr<const void>> owners;

  /// Views dense weights: [N,K] of f32, f16 or bf16. Pass a [K,N] matrix as its `transposed()` view.
  static Weights dense(const ConstMatrix& values, const ConstMatrix& bias = {});

  [[nodiscard]] std::int64_t outputs() const { return codes.rows; }
  [[nodiscard]] std::int64_t inputs() const { return codes.columns; }
  [[nodiscard]] Device device() const { return codes.device; }

  /// These weights on `target`: the same views if they are there already, and otherwise a finished copy.
  [[nodiscard]] Weights to(Device target, Stream stream = nullptr) const;
};

/// Writes the weights' values, each rounded once, to `dense`: [N,K] of f32, f16 or bf16 on the same device.
/// The pre-scale is not folded in. Stream-ordered.
GARFISH_API void dequantize(const Weights& weights, const Matrix& dense, Stream stream = nullptr);

}  // namespace garfish
