// The row pass that knows each row's expert. A block has one row of the sorted table.

#include <algorithm>

#include "cuda/dispatch/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/rows/row_kernel.cuh"
#include "cuda/rows/sources.cuh"

namespace garfish::detail::gpu {
namespace {

/// Any row of an x of f32, f16 or bf16 with any strides, times a weight.
class RoutedSource : public SourceDefaults {
 public:
  static constexpr bool writes_anywhere = true;
  static constexpr int most_threads = 512;

  __device__ __forceinline__ RoutedSource(const RowPass& pass, int row, const float* weight)
      : pass_(pass), row_(row), weight_(weight) {}

  [[nodiscard]] __device__ __forceinline__ Run run_at(int position) const {
    const ConstMatrix& x = pass_.x;
    Run run{};
    if (position >= positions_of(pass_)) return run;
    if (pass_.order == nullptr) {
      run = read_run(x, row_, position, static_cast<int>(x.columns) - position);
    } else {
#pragma unroll
      for (int index = 0; index < Run::length; ++index) {
        if (const int input = input_at(position + index); input >= 0)
          run.values[index] = load_float(x, row_, input);
      }
    }
    if (weight_ != nullptr) {
      for (float& value : run.values) value *= *weight_;
      run = rounded_to(x.dtype, run);
    }
    if (pass_.pre_scale == nullptr) return run;
#pragma unroll
    for (int index = 0; index < Run::length; ++index) {
      if (const int input = input_at(position + index); input >= 0)
        run.values[index] *= pass_.pre_scale[input];
    }
    return rounded_to(x.dtype, run);
  }

  [[nodiscard]] __device__ __forceinline__ float largest() const {
    return largest_of_runs(*this, positions_of(pass_));
  }

 private:
  /// Negative for padding.
  [[nodiscard]] __device__ __forceinline__ int input_at(int position) const {
    const int input = pass_.order != nullptr ? pass_.order[position] : position;
    return input < pass_.x.columns ? input : -1;
  }

  const RowPass& pass_;
  int row_;
  const float* weight_;
};

__global__ void __launch_bounds__(RoutedSource::most_threads, 2)
    routed_row_kernel(const __grid_constant__ RoutedPass job) {
  release_next_kernel();
  wait_for_previous_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  const int route = job.table.route_of_row[row];
  if (row >= job.table.counts->rows) return;

  RowPass pass = job.pass;
  const bool has_input_scale = uses_input_scale(pass.rounding);
  if (has_input_scale || pass.pre_scale != nullptr || pass.order != nullptr) {
    const std::int64_t offset = job.routes.expert_of(route) * job.expert_stride;
    if (pass.pre_scale != nullptr) pass.pre_scale = of_expert(pass.pre_scale, offset);
    if (pass.order != nullptr) pass.order = of_expert(pass.order, offset);
    pass.constants = of_expert(pass.constants, offset);
  }
  const float weight = job.weighs ? job.routes.weight_of(route) : 1;
  const RoutedSource source(pass, job.gathers ? job.routes.token_of(route) : row,
                            job.weighs ? &weight : nullptr);
  round_and_store(pass, source, has_input_scale ? pass.constants->input_scale : 1);
}

}  // namespace

void load_routed_pass() {
  load_kernel(reinterpret_cast<const void*>(&routed_row_kernel), nominal_shared_bytes);
}

void launch_routed_pass(RoutedPass job, bool dependent, Stream stream) {
  const Matrix& to = job.pass.to;
  const auto runs = static_cast<int>(ceil_div(to.columns, Run::length));
  launch_kernel(
      reinterpret_cast<const void*>(&routed_row_kernel),
      {.grid = dim3(static_cast<unsigned>(to.rows)),
       .threads = std::clamp(round_up(runs, warp_lanes), least_row_threads, int{RoutedSource::most_threads}),
       .dependent = dependent,
       .stream = stream},
      job);
}

}  // namespace garfish::detail::gpu
