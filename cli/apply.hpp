#pragma once

#include "garfish/experts.hpp"
#include "garfish/linear.hpp"
#include "owned_matrix.hpp"

namespace garfish::cli {

/// On a GPU only cuBLASLt runs dense f32 layers, so a batch-invariant one stays on the CPU.
inline Device device_for(DType activation_dtype, const LinearOptions& options, Device wanted) {
  return activation_dtype == DType::f32 && options.batch_invariant ? Device::cpu() : wanted;
}

/// Makes a layer and runs it once on an x of the host. The result has the type of x, and may be on `device`.
OwnedMatrix apply(const Weights& weights, const ConstMatrix& x, Device device, const LinearOptions& options);
/// The same for experts. The routing is contiguous, and on the host.
OwnedMatrix apply(const ExpertWeights& weights, const ConstMatrix& x, const Routing& routing, Device device,
                  const LinearOptions& options);

}  // namespace garfish::cli
