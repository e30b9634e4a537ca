#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/executor.hpp"
#include "cuda/input/aligned_rows.hpp"
#include "cuda/input/staging.hpp"
#include "cuda/runtime.hpp"
#include "weights/layout.hpp"

namespace garfish::detail::gpu {

/// How a product wants its activations.
struct InputForm {
  StagedType type = StagedType::wide;
  bool applies_pre_scale = false;   ///< The product does, so the stage must not.
  bool needs_token_scales = false;  ///< Even if each is 1.
};

struct StagedInput {
  ConstMatrix x;  ///< In aligned rows, by position.
  const float* token_scales = nullptr;
  const float* group_scales = nullptr;  ///< [input tile][token], with M rounded up to `group_token_multiple`.
  bool is_copy = false;                 ///< Whether a kernel was launched.
};

inline constexpr int group_token_multiple = 4;

/// Loads the kernels of `InputStage` and `copy_rows` onto the current GPU.
void load_input_stage(const GpuProperties& gpu, DType activation_dtype);

/// All that happens to activations before a product: the pre-scale, the order, rounding, and a copy of any
/// that are not in aligned rows.
class InputStage {
 public:
  InputStage(const GpuProperties& gpu, const PackedLayout& layout, InputForm form = {});

  /// Whether it launches a kernel even for aligned 16-bit rows.
  [[nodiscard]] static bool always_runs(const LayerSpec& spec, InputForm form);

  [[nodiscard]] std::size_t workspace_size(std::int64_t tokens) const;
  [[nodiscard]] std::size_t workspace_used(const ConstMatrix& x) const;

  /// The call's x itself, or a copy at the start of the workspace, which this enqueues.
  [[nodiscard]] StagedInput prepare(const Call& call) const;

 private:
  [[nodiscard]] DType staged_dtype() const;
  [[nodiscard]] int staged_positions() const;
  [[nodiscard]] bool has_group_scales() const;
  [[nodiscard]] bool has_token_scales() const;
  [[nodiscard]] std::size_t rows_size(std::int64_t tokens) const;
  [[nodiscard]] bool serves_as_given(const ConstMatrix& x, const ConstMatrix& scales) const;
  void launch(const Staging& staging, bool dependent, Stream stream) const;

  PackedLayout layout_;
  InputForm form_;
  int multiprocessors_;
  bool has_lean_kernels_;
};

}  // namespace garfish::detail::gpu
