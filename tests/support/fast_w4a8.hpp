#pragma once

#include "garfish/weights.hpp"
#include "support/tensor.hpp"

// What Hopper's kernel for w4a8-fast computes, worked out on the host from the packed bytes, and so
// independently of the reference. All operands are on the host. Layers have a static scale of the
// activations, and no other optional part.

namespace garfish::testing {

/// The layer with its weights rounded as the kernel rounds them, as fp8 weights with a scale for each output.
Weights rounded_as_by_fast_kernel(const Weights& weights, DType activation_dtype);

/// The outputs of such a rounded layer, if FP8 tensor cores add all of each output's products.
Tensor with_short_sums(const Weights& rounded, const Tensor& x, DType output_dtype);

}  // namespace garfish::testing
