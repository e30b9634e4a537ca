#pragma once

#include <cstdint>

#include "cuda/rows/matrix_runs.cuh"
#include "cuda/rows/norm.cuh"
#include "cuda/rows/sources.cuh"

namespace garfish::detail::gpu {

/// The source of `row_kernel` that supports every step of a `RowPass`, for rows of f32, f16 or bf16 with any
/// strides. With a norm, a block has the whole row. An order only comes with a norm, and gathers from shared
/// memory.
class GeneralSource : public SourceDefaults {
 public:
  static constexpr bool writes_anywhere = true;
  static constexpr int most_threads = 512;

  __device__ __forceinline__ GeneralSource(const RowPass& pass, bool in_shared)
      : pass_(pass),
        columns_(static_cast<int>(pass.x.columns) / (pass.finish.halves == Halves::gated ? 2 : 1)) {
    wait_for_previous_kernel();
    if (pass.has_norm()) norm_scale_ = measure_row();
    if (in_shared) keep_row_in_shared();
  }

  [[nodiscard]] __device__ __forceinline__ Run run_at(int position) const {
    return pass_.order != nullptr ? gathered(position) : unordered(position);
  }

  [[nodiscard]] __device__ __forceinline__ float largest() const {
    return largest_of_runs(*this, positions_of(pass_));
  }

 private:
  [[nodiscard]] __device__ __forceinline__ Run read(const ConstMatrix& matrix, int column) const {
    return read_run(matrix, blockIdx.x, column, columns_ - column);
  }

  static __device__ __forceinline__ void add(Run& run, const Run& more) {
#pragma unroll
    for (int index = 0; index < Run::length; ++index) run.values[index] += more.values[index];
  }

  /// The run of x that starts at column `first + column`, plus its bias.
  [[nodiscard]] __device__ __forceinline__ Run outputs(int first, int column) const {
    Run run = read_run(pass_.x, blockIdx.x, first + column, columns_ - column);
    if (pass_.bias.data != nullptr) add(run, read_run(pass_.bias, 0, first + column, columns_ - column));
    return run;
  }

  [[nodiscard]] __device__ __forceinline__ Run finished(int column) const {
    const Finish& finish = pass_.finish;
    const bool is_gated = finish.halves == Halves::gated;
    Run run = outputs(0, column);
    const Run ups = is_gated ? outputs(columns_, column) : Run{};
    if (finish.activates()) finish.activate(run.values);
#pragma unroll
    for (int index = 0; index < Run::length && is_gated; ++index)
      run.values[index] *= finish.factor_of(ups.values[index]);
    if (finish.residual.data == nullptr) return run;
    run = rounded_to(pass_.x.dtype, run);
    add(run, read(finish.residual, column));
    return run;
  }

  /// Returns the norm's scale. It also stores the row plus its residual, for `unordered` to read back.
  [[nodiscard]] __device__ __forceinline__ float measure_row() const {
    __shared__ float squares[max_norm_columns / segment_inputs];
#pragma unroll 1
    for (int column = first_position(); column - lane_index() * Run::length < columns_;
         column += position_step()) {
      Run run = read(pass_.x, column);
      if (has_residual()) {
        add(run, read(pass_.finish.residual, column));
        run = rounded_to(pass_.x.dtype, run);
        write_run(pass_.sum, column, run);
      }
      const float sum = squares_of_segment(run);
      if (lane_index() == 0) squares[column / segment_inputs] = sum;
    }
    __syncthreads();
    return norm_scale(pass_, squares, ceil_div(columns_, segment_inputs));
  }

  [[nodiscard]] __device__ __forceinline__ Run normed(int column) const {
    const Run weights = read_run(pass_.norm.weight, 0, column, columns_ - column);
    const Run run = read(has_residual() ? ConstMatrix(pass_.sum) : pass_.x, column);
    return rounded_to(pass_.x.dtype, normalized(run, norm_scale_, weights, pass_.norm));
  }

  [[nodiscard]] __device__ __forceinline__ Run unordered(int column) const {
    Run run = pass_.has_norm() ? normed(column) : finished(column);
    if (pass_.pre_scale == nullptr) return run;
#pragma unroll
    for (int index = 0; index < Run::length; ++index) {
      if (column + index < columns_) run.values[index] *= pass_.pre_scale[column + index];
    }
    return rounded_to(pass_.x.dtype, run);
  }

  __device__ __forceinline__ void keep_row_in_shared() const {
#pragma unroll 1
    for (int column = first_position(); column < columns_; column += position_step()) {
      const Run run = unordered(column);
      shared_row()[column / Run::length] =
          pass_.x.dtype == DType::f16 ? run.pack<Half>() : run.pack<BFloat16>();
    }
    __syncthreads();
  }

  [[nodiscard]] __device__ __forceinline__ Run gathered(int position) const {
    Run run{};
    if (position >= positions_of(pass_)) return run;
#pragma unroll
    for (int index = 0; index < Run::length; ++index) {
      const int input = pass_.order[position + index];
      if (input < 0 || input >= columns_) continue;
      const auto bits = load<std::uint16_t>(shared_row(), input);
      run.values[index] = pass_.x.dtype == DType::f16 ? Half{bits}.to_float() : BFloat16{bits}.to_float();
    }
    return run;
  }

  [[nodiscard]] __device__ __forceinline__ bool has_residual() const {
    return pass_.finish.residual.data != nullptr;
  }

  const RowPass& pass_;
  int columns_;  ///< Columns of the result, without padding.
  float norm_scale_ = 0;
};

}  // namespace garfish::detail::gpu
