#pragma once

#include "backend/executor.hpp"
#include "cuda/kernels/params.hpp"

// A product's operands as its kernel takes them.

namespace garfish::detail::gpu {

PackedWeights kernel_view(const PackedLayout& layout, const std::byte* packed, bool settled);

Activations activations_of(const ProductInput& input);

/// The result has no exchange.
Destination destination_of(const Matrix& y, const Finish& finish, TokenFactors factors, float alpha);

}  // namespace garfish::detail::gpu
