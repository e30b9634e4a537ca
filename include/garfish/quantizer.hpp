#pragma once

#include <cstdint>

#include "garfish/device.hpp"
#include "garfish/export.h"
#include "garfish/matrix.hpp"
#include "garfish/weights.hpp"

namespace garfish {

/// What calibration has found out about a layer.
struct QuantizerOptions {
  /// [1,K] of contiguous f32 on the weights' device, optional: how much each input's squared error counts.
  /// They are finite and not negative.
  ConstMatrix importance = {};
  /// A scale for the whole tensor also covers this magnitude, so that layers that are joined can share it.
  float shared_magnitude = 0;
  /// The largest activation to provide for. It sets the `input_scale`, to a power of two. 0 leaves that
  /// unset.
  float input_magnitude = 0;
};

/// Quantizes one layer in steps, for a caller that knows the second moments of its inputs. The grids and
/// codes are chosen here, and the linear algebra between the steps is the caller's.
class GARFISH_API Quantizer {
 public:
  static constexpr std::int64_t max_inputs = 128;

  /// Fixes the grids as `quantize` does with `QuantizeMethod::search`, and starts from its codes. Waits.
  Quantizer(const ConstMatrix& dense, const Scheme& scheme, const QuantizerOptions& options = {},
            Stream stream = nullptr);

  /// Chooses the codes of B inputs again, one after the other, each making up for the errors before it.
  /// Stream-ordered.
  ///
  /// `inputs` is [1,B] of int32, with B up to `max_inputs`; one that the layer lacks is passed over. `values`
  /// and `errors` are [N,B], and `feedback` is [B,B] with contiguous rows, all of finite f32. For each
  /// output, step j takes the code nearest to `values[j] + errors[j]`, sets `errors[j]` to `values[j]` less
  /// what that code stands for, and adds `errors[j] * feedback[j,i]` to each later `errors[i]`.
  void round(const ConstMatrix& inputs, const ConstMatrix& values, const ConstMatrix& feedback,
             const Matrix& errors, Stream stream = nullptr);

  /// Views, whose codes a later `round` changes.
  [[nodiscard]] const Weights& weights() const { return weights_; }

 private:
  Weights weights_;
};

}  // namespace garfish
