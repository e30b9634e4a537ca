#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/executor.hpp"
#include "cuda/aligned_rows.hpp"
#include "weights/layout.hpp"

namespace garfish::detail::gpu {

/// All that happens to activations before a product: the pre-scale, and a copy of any that are not in aligned
/// rows.
class InputStage {
 public:
  /// Loads its kernel onto the current GPU.
  explicit InputStage(const PackedLayout& layout) : layout_(layout) { load_row_copy(); }

  [[nodiscard]] std::size_t workspace_size(std::int64_t tokens) const {
    return aligned_copy_size(layout_.spec.activation_dtype, tokens, layout_.spec.inputs);
  }

  [[nodiscard]] std::size_t workspace_used(const ConstMatrix& x) const {
    return layout_.spec.has_pre_scale || !has_aligned_rows(x) ? workspace_size(x.rows) : 0;
  }

  /// The call's x itself, or a copy at the start of the workspace, which this enqueues.
  [[nodiscard]] ConstMatrix prepare(const Call& call) const {
    const ConstMatrix& x = call.x;
    if (workspace_used(x) == 0) return x.rows > 1 ? x : x.with_row_stride(aligned_stride(x.dtype, x.columns));
    const Matrix staged = aligned_copy_at(call.workspace, x);
    copy_rows(x, layout_.pre_scale(call.packed), staged, call);
    return staged;
  }

 private:
  PackedLayout layout_;
};

}  // namespace garfish::detail::gpu
