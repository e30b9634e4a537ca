#include "cuda/tactics/kernel_loader.hpp"

#include <map>
#include <mutex>
#include <span>
#include <type_traits>
#include <utility>

#include "core/errors.hpp"
#include "cuda/launch.hpp"
#include "formats/integer.hpp"
#include "formats/row_major.hpp"

namespace garfish::detail::gpu {
namespace {

template <class Format, class... Built>
constexpr bool is_one_of = (std::is_same_v<Format, Built> || ...);

std::vector<Kernel> compiled_kernels(const Scheme& scheme, Target target) {
  const auto of_format = [&]<class Format>(Format) -> std::vector<Kernel> {
    if constexpr (is_one_of<Format, GARFISH_BUILT_FORMATS>) {
      return target == Target::hopper ? hopper_kernels<Format>() : portable_kernels<Format>();
    } else {
      if (scheme.is_dense()) return {};  // cuBLASLt can run those.
      fail(ErrorCode::unavailable, "this build has no GPU kernels for ", scheme.name(),
           "; see GARFISH_FORMATS");
    }
  };
  return scheme.is_dense() ? of_format(Dense{}) : with_format(scheme.weight_type, of_format);
}

RecordKind record_kind(const PackedLayout& layout) {
  if (layout.record_inputs() < coarse_records.steps * step_inputs) return fine_records;
  return layout.spec.scheme.zero_kind == ZeroKind::symmetric ? symmetric_records : coarse_records;
}

LoadedKernel load(const GpuProperties& gpu, const Kernel& kernel, Target target) {
  LoadedKernel loaded{kernel};
  if (kernel.family == Family::expand) {
    load_kernel(kernel.function);
    return loaded;
  }
  const int registers = load_kernel(kernel.function, gpu.shared_bytes_per_block);
  if (registers < kernel.least_registers) {
    fail(ErrorCode::internal, "a kernel was compiled with ", registers,
         " registers and would hang with fewer than ", kernel.least_registers,
         "; build Garfish without a limit on registers");
  }
  loaded.clusters_at_once[1] = gpu.multiprocessors;
  if (target != Target::hopper) return loaded;
  for (const int size : std::span(splits).subspan(1)) {
    const Launch one_block_each{.grid = dim3(static_cast<unsigned>(size)),
                                .threads = kernel.threads,
                                .shared_bytes = gpu.shared_bytes_per_block,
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

  std::vector<LoadedKernel> kernels;
  for (const Kernel& kernel : compiled_kernels(layout.spec.scheme, target)) {
    if (kernel.activation_dtype != layout.spec.activation_dtype) continue;
    if (kernel.family != Family::expand && kernel.records != record_kind(layout)) continue;
    const std::pair key(gpu.index, kernel.function);
    if (!cache.contains(key)) cache.emplace(key, load(gpu, kernel, target));
    kernels.push_back(cache.at(key));
  }
  return kernels;
}

}  // namespace garfish::detail::gpu
