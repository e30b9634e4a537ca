#include "cuda/tactics/kernel_loader.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <type_traits>
#include <utility>

#include "core/errors.hpp"
#include "cuda/launch.hpp"
#include "formats/integer.hpp"

namespace garfish::detail::gpu {
namespace {

template <class Format, class... Built>
constexpr bool is_one_of = (std::is_same_v<Format, Built> || ...);

std::vector<Kernel> compiled_kernels(const Scheme& scheme, Target target) {
  return with_format(scheme.weight_type, [&]<class Format>(Format) -> std::vector<Kernel> {
    if constexpr (is_one_of<Format, GARFISH_BUILT_FORMATS>) {
      return target == Target::hopper ? hopper_kernels<Format>() : portable_kernels<Format>();
    } else {
      fail(ErrorCode::unavailable, "this build has no GPU kernels for ", scheme.name(),
           "; see GARFISH_FORMATS");
    }
  });
}

LoadedKernel load(const GpuProperties& gpu, const Kernel& kernel, Target target) {
  LoadedKernel loaded{kernel};
  if (kernel.family == Family::expand) {
    load_kernel(kernel.function);
    return loaded;
  }
  // The barriers are padded to the alignment of the ring, and the system keeps 1 KiB of each block's share.
  constexpr int static_bytes = 1024;
  constexpr int reserved_bytes = 1024;
  const int whole = gpu.shared_bytes_per_block - static_bytes;
  const int share =
      gpu.shared_bytes_per_multiprocessor / kernel.blocks_per_multiprocessor - reserved_bytes - static_bytes;
  // Portable kernels never overlap the next one, and some of their GPUs have little shared memory to divide.
  loaded.shared_budget = target == Target::hopper ? std::min(share, whole) : whole;
  load_kernel(kernel.function, whole);

  loaded.clusters_at_once[1] = gpu.multiprocessors;
  for (int size = 2; target == Target::hopper && size <= max_split; ++size) {
    const Launch one_block_each{.grid = dim3(static_cast<unsigned>(size)),
                                .threads = kernel.threads,
                                .shared_bytes = whole,
                                .cluster_size = size};
    loaded.clusters_at_once[size] = resident_clusters(kernel.function, one_block_each);
  }
  return loaded;
}

}  // namespace

std::vector<LoadedKernel> load_kernels(const GpuProperties& gpu, const PackedLayout& layout, Target target) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, LoadedKernel> cache;
  const std::scoped_lock lock(mutex);

  const bool is_fine = layout.record_inputs() < coarse_record_steps * step_inputs;
  std::vector<LoadedKernel> kernels;
  for (const Kernel& kernel : compiled_kernels(layout.spec.scheme, target)) {
    if (kernel.activation_dtype != layout.spec.activation_dtype) continue;
    if (kernel.family != Family::expand && (kernel.record_steps == fine_record_steps) != is_fine) continue;
    if (kernel.family != Family::expand && kernel.record_steps * step_inputs > layout.record_inputs())
      continue;
    const std::pair key(gpu.index, kernel.function);
    if (!cache.contains(key)) cache.emplace(key, load(gpu, kernel, target));
    kernels.push_back(cache.at(key));
  }
  return kernels;
}

}  // namespace garfish::detail::gpu
