#include "cuda/jobs.hpp"

#include <algorithm>

#include "core/sizes.hpp"
#include "cuda/runtime.hpp"

namespace garfish::detail::gpu {
namespace {

constexpr int block_threads = 128;
constexpr std::int64_t most_blocks = std::int64_t{1} << 20;

template <class AnyJob>
__global__ void __launch_bounds__(block_threads, 4)
    job_kernel(const __grid_constant__ AnyJob job, std::int64_t count) {
  const std::int64_t stride = std::int64_t{gridDim.x} * block_threads;
  for (std::int64_t index = std::int64_t{blockIdx.x} * block_threads + threadIdx.x; index < count;
       index += stride) {
    job(index);
  }
}

template <class AnyJob>
void launch(const AnyJob& job, Stream stream) {
  const std::int64_t count = job.count();
  if (count == 0) return;
  const auto blocks = static_cast<unsigned>(std::min(ceil_div(count, block_threads), most_blocks));
  job_kernel<<<blocks, block_threads, 0, stream>>>(job, count);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace

void launch_job(const Job& job, Stream stream) {
  std::visit([stream](const auto& any_job) { launch(any_job, stream); }, job);
}

}  // namespace garfish::detail::gpu
