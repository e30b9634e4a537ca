// A counting sort of the routes by expert. Blocks cannot wait for each other, so each counts all routes, and
// then places those of its own slice.

#include <algorithm>

#include "cuda/dispatch/kernels.hpp"
#include "cuda/launch.hpp"
#include "cuda/ptx/control.cuh"
#include "cuda/ptx/warp.cuh"
#include "formats/tile.hpp"

namespace garfish::detail::gpu {
namespace {

constexpr int most_threads = 1024;
static_assert(max_experts <= most_threads, "each expert has a thread");
constexpr int most_blocks = 128;

/// An exclusive prefix sum over the block's threads. `warp_sums` is in shared memory.
__device__ __forceinline__ RouteTable::Counts sum_before(RouteTable::Counts own,
                                                         RouteTable::Counts* warp_sums) {
  const RouteTable::Counts within{running_sum_in_warp(own.blocks), running_sum_in_warp(own.rows)};
  const int warp = warp_index();
  if (lane_index() == warp_lanes - 1) warp_sums[warp] = within;
  __syncthreads();
  const RouteTable::Counts other = lane_index() < warp ? warp_sums[lane_index()] : RouteTable::Counts{};
  return {static_cast<int>(__reduce_add_sync(all_lanes, other.blocks)) + within.blocks - own.blocks,
          static_cast<int>(__reduce_add_sync(all_lanes, other.rows)) + within.rows - own.rows};
}

/// Counts each expert's routes: those before `slice_begin` in `earlier`, and the others in `later`.
__device__ __forceinline__ void count_routes(const Routes& routes, int slice_begin, int* earlier,
                                             int* later) {
  constexpr int loads_at_once = 8;
  const auto step = static_cast<int>(blockDim.x);
#pragma unroll 1
  for (auto first = static_cast<int>(threadIdx.x); first < routes.count(); first += loads_at_once * step) {
    int experts[loads_at_once];
    routes.experts_of(experts, first, step);
#pragma unroll
    for (int index = 0; index < loads_at_once; ++index) {
      if (experts[index] != nowhere)
        atomicAdd((first + index * step < slice_begin ? earlier : later) + experts[index], 1);
    }
  }
}

__global__ void __launch_bounds__(most_threads)
    sorting_kernel(const __grid_constant__ Sorting job, int slice_routes) {
  __shared__ int earlier[max_experts];
  __shared__ int later[max_experts];
  __shared__ RouteTable::Counts warp_sums[most_threads / warp_lanes];
  const auto& [routes, cut, table] = job;
  const auto thread = static_cast<int>(threadIdx.x);
  release_next_kernel();
  earlier[thread] = later[thread] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  const int begin = static_cast<int>(blockIdx.x) * slice_routes;
  const int end = std::min(begin + slice_routes, routes.count());
  count_routes(routes, begin, earlier, later);
  // The prefix sum below hides the latency of this load.
  int expert = routes.expert_of(begin + thread);
  __syncthreads();

  // From here to the next barrier, thread e handles expert e.
  const int rows = earlier[thread] + later[thread];
  const int blocks = cut.blocks(rows);
  const RouteTable::Counts before = sum_before({blocks, rows}, warp_sums);
  int* next_rows = earlier;
  next_rows[thread] += before.rows;
  for (auto index = static_cast<int>(blockIdx.x); index < blocks; index += static_cast<int>(gridDim.x))
    table.blocks[before.blocks + index] = {thread, before.rows, rows, index};
  if (blockIdx.x == 0 && thread == routes.experts - 1)
    *table.counts = {before.blocks + blocks, before.rows + rows};
  __syncthreads();

#pragma unroll 1
  for (int route = begin + thread; route < end;) {
    const int row = expert != nowhere ? atomicAdd(next_rows + expert, 1) : nowhere;
    table.row_of_route[route] = row;
    if (row != nowhere) table.route_of_row[row] = route;
    route += static_cast<int>(blockDim.x);
    if (route < end) expert = routes.expert_of(route);
  }
}

}  // namespace

void load_sorting() {
  load_kernel(reinterpret_cast<const void*>(&sorting_kernel), nominal_shared_bytes);
}

void launch_sorting(Sorting job, bool dependent, Stream stream) {
  const int routes = job.routes.count();
  const int threads = round_up(std::clamp(routes, job.routes.experts, most_threads), warp_lanes);
  const int blocks = std::min(ceil_div(routes, threads), most_blocks);
  int slice_routes = ceil_div(routes, blocks);
  launch_kernel(reinterpret_cast<const void*>(&sorting_kernel),
                {.grid = dim3(static_cast<unsigned>(blocks)),
                 .threads = threads,
                 .dependent = dependent,
                 .stream = stream},
                job, slice_routes);
}

}  // namespace garfish::detail::gpu
