#pragma once

#include <array>
#include <vector>

#include "cuda/kernels/catalog.hpp"
#include "cuda/kernels/params.hpp"
#include "cuda/runtime.hpp"
#include "weights/layout.hpp"

namespace garfish::detail::gpu {

/// Blackwell has all of Hopper's kernels but those with `wgmma`.
enum class Target { hopper, blackwell, portable };

inline Target target_of(const GpuProperties& gpu, const LinearOptions& options) {
  if (options.portable || gpu.capability < 90) return Target::portable;
  return gpu.is_hopper() ? Target::hopper : Target::blackwell;
}

/// Instances of `product_kernel`, or of `routed_kernel`.
enum class Family { linear, routed };

/// A kernel that is ready to launch on one GPU.
struct LoadedKernel : Kernel {
  /// For each cluster size, how many clusters fit on the GPU with one block on each multiprocessor. It is 0
  /// for sizes that the kernel cannot use.
  std::array<int, splits.back() + 1> clusters_at_once{};
};

/// The kernels that can run this layer. Throws if its format was not built.
std::vector<Kernel> find_kernels(const PackedLayout& layout, Target target, Family family);

/// The same, loaded onto the current GPU.
std::vector<LoadedKernel> load_kernels(const GpuProperties& gpu, const PackedLayout& layout, Target target,
                                       Family family);

/// Loads the layer's instance of `expand_kernel`.
const void* load_expand_kernel(const LayerSpec& spec);

}  // namespace garfish::detail::gpu
