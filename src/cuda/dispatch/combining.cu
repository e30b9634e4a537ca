// The kernel that ends a call of experts. A thread has one run of one token, and adds its routes' rows.

#include <cstring>
#include <type_traits>

#include "cuda/all_reduce/exchange.cuh"
#include "cuda/all_reduce/packets.cuh"
#include "cuda/dispatch/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/ptx/warp.cuh"
#include "cuda/rows/matrix_runs.cuh"
#include "formats/tile.hpp"

namespace garfish::detail::gpu {
namespace {

constexpr int block_threads = least_row_threads;

/// A run of a row, kept as it was loaded so that all loads can be issued before any is converted. A run that
/// is never fetched is zeros.
template <class Element>
class LoadedRun {
 public:
  /// The row may end inside the run, but is padded to 16 bytes.
  __device__ __forceinline__ void fetch(const Element* first, int columns_left) {
#pragma unroll
    for (int index = 0; index < pieces; ++index) {
      if (index * Run::length / pieces < columns_left) pieces_[index] = load<uint4>(first, index);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Run values() const {
    if constexpr (pieces == 1) {
      return Run::unpack<Element>(pieces_[0]);
    } else {
      Run run;
      std::memcpy(run.values, pieces_, sizeof run);
      return run;
    }
  }

 private:
  static constexpr int pieces = sizeof(Element) * Run::length / sizeof(uint4);
  uint4 pieces_[pieces] = {};
};

/// One of the token's routes. The down product releases this kernel only after its own wait, so the routes
/// can be read before this kernel waits.
struct Term {
  int row = nowhere;
  float weight = 1;

  /// Lane j takes choice j.
  __device__ __forceinline__ explicit Term(const Combining& job) {
    if (lane_index() >= job.top_k) return;
    row = load_uncached<int>(job.row_of_route, std::int64_t{blockIdx.x} * job.top_k + lane_index());
    const ConstMatrix& weights = job.weights;
    if (weights.data == nullptr) return;
    const std::int64_t index = element_index(weights, blockIdx.x, lane_index());
    if (weights.dtype == DType::f32) {
      weight = load_uncached<float>(weights.data, index);
    } else {
      const auto bits = load_uncached<std::uint16_t>(weights.data, index);
      weight = weights.dtype == DType::f16 ? Half{bits}.to_float() : BFloat16{bits}.to_float();
    }
    if (row == nowhere) weight = 0;  // It may be NaN.
  }
};

/// The weighted sum of the token's rows. It waits for the previous kernel as late as it can.
template <class Element>
__device__ __forceinline__ Run sum_of_rows(const Combining& job, int column) {
  constexpr int at_once = 16 / sizeof(Element);
  const Term own(job);
  Run sum{};
#pragma unroll 1
  for (int first = 0; first < job.top_k; first += at_once) {
    int rows[at_once];
#pragma unroll
    for (int index = 0; index < at_once; ++index)
      rows[index] = __shfl_sync(all_lanes, own.row, first + index);
    wait_for_previous_kernel();
    LoadedRun<Element> runs[at_once];
#pragma unroll
    for (int index = 0; index < at_once; ++index) {
      runs[index].fetch(
          static_cast<const Element*>(job.rows.data) + rows[index] * job.rows.row_stride + column,
          rows[index] != nowhere ? static_cast<int>(job.rows.columns) - column : 0);
    }
#pragma unroll
    for (int index = 0; index < at_once; ++index) {
      const float weight = __shfl_sync(all_lanes, own.weight, first + index);
      const Run run = runs[index].values();
#pragma unroll
      for (int each = 0; each < Run::length; ++each)
        sum.values[each] = fmaf(weight, run.values[each], sum.values[each]);
    }
  }
  return sum;
}

/// Stores to inboxes as a product's epilogue does: to the rank that sums this column, or with one shot to all
/// ranks.
__device__ __forceinline__ void push(const Exchange& exchange, int columns, int column,
                                     const Packet& packet) {
  // A rank that has failed no longer waits for the others, and would overwrite what they have yet to read.
  if (load_fresh(exchange.own().failed) != 0) return;
  const std::uint32_t epoch = load_fresh(exchange.own().epochs[0]);
  if (blockIdx.x == 0 && blockIdx.y == 0) send_signature(exchange, epoch, static_cast<int>(threadIdx.x));
  if (column >= round_up(columns, tile_channels)) return;
  const int slice = column / exchange.slice_columns;
  const auto index = static_cast<int>(
      (std::int64_t{blockIdx.x} * exchange.slice_columns + column % exchange.slice_columns) / packet_columns);
  int rank = exchange.slices == 1 ? exchange.rank_after(exchange.rank) : slice;
#pragma unroll 1
  for (int left = exchange.slices == 1 ? exchange.ranks : 1; left > 0;
       --left, rank = exchange.rank_after(rank))
    post(inbox_bin(exchange, rank, epoch, exchange.rank) + index, packet);
}

template <class Element>
__global__ void __launch_bounds__(block_threads, 8)
    combining_kernel(const __grid_constant__ Combining job, const __grid_constant__ Exchange exchange) {
  const bool pushes = exchange.ranks != 0;
  if (!pushes) release_next_kernel();
  const int column = static_cast<int>(blockIdx.y) * position_step() + first_position();
  const auto columns = static_cast<int>(job.y.columns);
  Run sum = sum_of_rows<Element>(job, column);
  if constexpr (!std::is_same_v<Element, Single>) {
    if (pushes) {
      release_next_kernel();  // Only now: the reduction relies on this kernel having waited.
      push(exchange, columns, column, sum.pack<Element>());
      return;
    }
  }
  if (column >= columns) return;
  if (job.residual.data != nullptr) {
    const Run residual = read_run(job.residual, blockIdx.x, column, columns - column);
    sum = rounded_to(job.y.dtype, sum);
#pragma unroll
    for (int each = 0; each < Run::length; ++each) sum.values[each] += residual.values[each];
  }
  write_run(job.y, column, sum);
}

const void* kernel_for(DType dtype) {
  if (dtype == DType::f32) return reinterpret_cast<const void*>(&combining_kernel<Single>);
  return dtype == DType::f16 ? reinterpret_cast<const void*>(&combining_kernel<Half>)
                             : reinterpret_cast<const void*>(&combining_kernel<BFloat16>);
}

}  // namespace

void load_combining() {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16})
    load_kernel(kernel_for(dtype), nominal_shared_bytes);
}

void launch_combining(Combining job, const Exchange* exchange, bool dependent, Stream stream) {
  Exchange ranks = exchange != nullptr ? *exchange : Exchange();
  const std::int64_t slices = ceil_div(job.y.columns, block_threads * Run::length);
  launch_kernel(kernel_for(job.rows.dtype),
                {.grid = dim3(static_cast<unsigned>(job.y.rows), static_cast<unsigned>(slices)),
                 .threads = block_threads,
                 .dependent = dependent,
                 .stream = stream},
                job, ranks);
}

}  // namespace garfish::detail::gpu
