#include "cuda/tactics/executors.hpp"

#include <algorithm>

#include "core/errors.hpp"
#include "cuda/tactics/expanding_executor.hpp"
#include "cuda/tactics/kernel_executor.hpp"

namespace garfish::detail::gpu {
namespace {

int shared_budget(const GpuProperties& gpu, int blocks_per_multiprocessor) {
  constexpr int reserved_bytes = 1024;  // The system keeps this much of each block's share.
  return std::min(gpu.shared_bytes_per_multiprocessor / blocks_per_multiprocessor - reserved_bytes,
                  gpu.shared_bytes_per_block);
}

void add_kernel_tactics(Executors& executors, const GpuProperties& gpu, const PackedLayout& layout,
                        const LoadedKernel& kernel, Target target) {
  const int column_multiple = kernel.family == Family::batch ? 4 : 1;
  for (int rows = 1; kernel.consumer_warps % (rows * column_multiple) == 0; rows *= 2) {
    for (const int split : splits) {
      for (int blocks = 1; blocks <= kernel.blocks_per_multiprocessor; ++blocks) {
        const KernelTactic tactic{kernel, split, kernel.consumer_warps / rows, blocks,
                                  shared_budget(gpu, blocks)};
        if (fits(tactic, layout))
          executors.push_back(std::make_unique<KernelExecutor>(gpu, layout, tactic, target));
      }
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
      try {
        executors.push_back(std::make_unique<ExpandingExecutor>(gpu, layout, kernel, *cublas));
      } catch (const Error& error) {
        warn(concat("a layer goes without cuBLASLt: ", error.what()));
      }
    }
  }
  return executors;
}

}  // namespace garfish::detail::gpu
