#pragma once

#include <cuda.h>

#include "cuda/kernels/params.hpp"

namespace garfish::detail::gpu {

/// Describes activations to TMA.
class TensorMapEncoder {
 public:
  /// Finds the driver's function, so that a call does not have to.
  TensorMapEncoder();

  [[nodiscard]] CUtensorMap operator()(const Activations& x, int box_tokens) const;

 private:
  decltype(&cuTensorMapEncodeTiled) encode_ = nullptr;
};

}  // namespace garfish::detail::gpu
