#include "cuda/all_reduce/progress.hpp"

#include "cuda/all_reduce/packets.cuh"
#include "cuda/launch.hpp"

namespace garfish::detail::gpu {
namespace {

constexpr int block_threads = 256;

__global__ void __launch_bounds__(block_threads) mark_kernel(volatile Progress* progress, Matrix y) {
  bool failed = false;
  if (threadIdx.x == 0) {
    failed = progress->failed != 0;
    progress->marks = progress->marks + 1;
  }
  if (__syncthreads_or(static_cast<int>(failed)) == 0) return;
  for (int row = 0; row < y.rows; ++row) {
    for (int packet = static_cast<int>(threadIdx.x); packet * packet_columns < y.columns;
         packet += block_threads)
      write_packet(y, {row, packet * packet_columns}, packet_of(nan_pair));
  }
}

}  // namespace

void load_progress_mark() {
  load_kernel(reinterpret_cast<const void*>(&mark_kernel));
}

void mark_progress(Progress* progress, Matrix y, Stream stream) {
  launch_kernel(reinterpret_cast<const void*>(&mark_kernel),
                {.grid = dim3(1), .threads = block_threads, .stream = stream}, progress, y);
}

}  // namespace garfish::detail::gpu
