#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/executor.hpp"
#include "cuda/kernels/params.hpp"
#include "weights/layout.hpp"

namespace garfish::detail::gpu {

/// All that happens to activations before a product: the pre-scale, and a copy of any that are not in aligned
/// rows.
class InputStage {
 public:
  /// Loads its kernel onto the current GPU.
  explicit InputStage(const PackedLayout& layout);

  [[nodiscard]] std::size_t workspace_size(std::int64_t tokens) const;

  /// Whether kernels cannot read this x as it is.
  [[nodiscard]] bool copies(const ConstMatrix& x) const;

  /// The call's x itself, or a copy at the start of the workspace, which this enqueues.
  [[nodiscard]] Activations prepare(const Call& call) const;

 private:
  PackedLayout layout_;
};

}  // namespace garfish::detail::gpu
