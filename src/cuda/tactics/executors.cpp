#include "cuda/tactics/executors.hpp"

#include "cuda/tactics/expanding_executor.hpp"
#include "cuda/tactics/kernel_executor.hpp"

namespace garfish::detail::gpu {
namespace {

void add_kernel_tactics(Executors& executors, const GpuProperties& gpu, const PackedLayout& layout,
                        const LoadedKernel& kernel, Target target) {
  const int fewest_columns = kernel.family == Family::decode ? 1 : kernel.consumer_warps;
  for (int columns = fewest_columns; columns <= kernel.consumer_warps; columns *= 2) {
    for (const int split : {1, 2, 3, 4, 8}) {
      const KernelTactic tactic{.kernel = kernel, .split = split, .warp_columns = columns};
      if (fits(tactic, layout))
        executors.push_back(std::make_unique<KernelExecutor>(gpu, layout, tactic, target));
    }
  }
}

}  // namespace

Executors hopper_executors(const GpuProperties& gpu, const PackedLayout& layout) {
  Executors executors;
  for (const LoadedKernel& kernel : load_kernels(gpu, layout, Target::hopper)) {
    add_kernel_tactics(executors, gpu, layout, kernel, Target::hopper);
  }
  return executors;
}

Executors portable_executors(const GpuProperties& gpu, const PackedLayout& layout, const CublasLt* cublas) {
  Executors executors;
  for (const LoadedKernel& kernel : load_kernels(gpu, layout, Target::portable)) {
    if (kernel.family != Family::expand) {
      add_kernel_tactics(executors, gpu, layout, kernel, Target::portable);
    } else if (cublas != nullptr) {
      executors.push_back(std::make_unique<ExpandingExecutor>(gpu, layout, kernel, *cublas));
    }
  }
  return executors;
}

}  // namespace garfish::detail::gpu
