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

  /// The call's x itself if kernels can read it as it is. Otherwise enqueues a copy to the start of the
  /// workspace.
  [[nodiscard]] Activations prepare(const Call& call) const;

 private:
  PackedLayout layout_;
};

}  // namespace garfish::detail::gpu
