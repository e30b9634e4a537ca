#include "cuda/tactics/kernel_loader.hpp"

#include <algorithm>
#include <iterator>
#include <map>
#include <mutex>
#include <span>
#include <tuple>
#include <type_traits>

#include "backend/row_pass.hpp"
#include "core/errors.hpp"
#include "cuda/launch.hpp"
#include "formats/formats.hpp"

namespace garfish::detail::gpu {
namespace {

template <class Format, class... Built>
constexpr bool is_one_of = (std::is_same_v<Format, Built> || ...);

/// Calls `function` with the type of the scheme's format. Dense weights need no kernels, since cuBLASLt can
/// run them, so they give a default result if theirs were not built.
template <class Result, class Function>
Result with_built_format(const Scheme& scheme, const Function& function) {
  const auto if_built = [&]<class Format>(Format format) -> Result {
    if constexpr (is_one_of<Format, GARFISH_BUILT_FORMATS>) {
      return function(format);
    } else {
      if (scheme.is_dense()) return {};
      fail(ErrorCode::unavailable, "this build has no GPU kernels for ", scheme.name(),
           "; see GARFISH_FORMATS");
    }
  };
  if (is_tiled(scheme)) return with_format(scheme.weight_type, if_built);
  return scheme.is_dense() ? if_built(Dense{}) : if_built(Fp8{});
}

std::vector<Kernel> compiled_kernels(const Scheme& scheme, Target target, Family family) {
  return with_built_format<std::vector<Kernel>>(scheme, [=]<class Format>(Format) {
    if (family == Family::routed)
      return target == Target::hopper ? routed_hopper_kernels<Format>() : routed_portable_kernels<Format>();
    if (target == Target::portable) return portable_kernels<Format>();
    std::vector<Kernel> kernels = tma_kernels<Format>();
    if (target == Target::blackwell) return kernels;
    std::ranges::copy(hopper_kernels<Format>(), std::back_inserter(kernels));
    if constexpr (is_one_of<Format, Int4, Fp8>)
      std::ranges::copy(fp8_kernels<Format>(), std::back_inserter(kernels));
    return kernels;
  });
}

RecordKind record_kind(const PackedLayout& layout) {
  if (!has_integer_codes(layout.spec.scheme)) return symmetric_records;
  if (layout.record_inputs() < coarse_records.steps * step_inputs) return fine_records;
  return layout.spec.scheme.zero_kind == ZeroKind::symmetric ? symmetric_records : coarse_records;
}

bool can_run(const Kernel& kernel, const PackedLayout& layout) {
  const LayerSpec& spec = layout.spec;
  if (kernel.activation_dtype != spec.activation_dtype) return false;
  if (kernel.rounds_weights &&
      (spec.scheme.weight_type != WeightType::int4_fast || has_fp8_groups(spec.scheme.input_rounding)))
    return false;
  if (kernel.input.is_fp8()) {
    return rounds_to_fp8(spec.scheme.input_rounding) && layout.tile_records == 1 &&
           spec.scheme.zero_kind != ZeroKind::offset;
  }
  const bool can_pre_scale = spec.has_pre_scale && spec.pre_scale_dtype == spec.activation_dtype &&
                             !always_needs_row_pass(spec, {.applies_pre_scale = true});
  return kernel.records == record_kind(layout) && (!kernel.input.applies_pre_scale || can_pre_scale);
}

LoadedKernel load(const GpuProperties& gpu, const Kernel& kernel) {
  LoadedKernel loaded{kernel};
  const int registers = load_kernel(kernel.function, gpu.shared_bytes_per_block);
  if (kernel.moves_registers && registers < kernel.launch_registers()) {
    fail(ErrorCode::internal, "a kernel was compiled with ", registers,
         " registers and would hang with fewer than ", kernel.launch_registers(),
         "; build Garfish without a limit on registers");
  }
  loaded.clusters_at_once[1] = gpu.multiprocessors;
  if (!kernel.has_tma) return loaded;
  for (const int size : std::span(splits).subspan(1)) {
    const Launch one_block_each{.grid = dim3(static_cast<unsigned>(size)),
                                .threads = kernel.threads(),
                                .shared_bytes = gpu.shared_bytes_per_block,
                                .cluster = dim3(static_cast<unsigned>(size))};
    loaded.clusters_at_once[size] =
        std::min(resident_clusters(kernel.function, one_block_each), gpu.multiprocessors / size);
  }
  return loaded;
}

}  // namespace

std::vector<Kernel> find_kernels(const PackedLayout& layout, Target target, Family family) {
  std::vector<Kernel> kernels = compiled_kernels(layout.spec.scheme, target, family);
  std::erase_if(kernels, [&](const Kernel& kernel) { return !can_run(kernel, layout); });
  return kernels;
}

std::vector<LoadedKernel> load_kernels(const GpuProperties& gpu, const PackedLayout& layout, Target target,
                                       Family family) {
  static std::mutex mutex;
  static std::map<std::tuple<CUcontext, int, const void*>, LoadedKernel> cache;
  const std::scoped_lock lock(mutex);

  std::vector<LoadedKernel> kernels;
  for (const Kernel& kernel : find_kernels(layout, target, family)) {
    const std::tuple key(current_context(), gpu.multiprocessors, kernel.function);
    if (!cache.contains(key)) cache.emplace(key, load(gpu, kernel));
    kernels.push_back(cache.at(key));
  }
  return kernels;
}

const void* load_expand_kernel(const LayerSpec& spec) {
  const void* kernel = with_built_format<const void*>(
      spec.scheme, [&spec]<class Format>(Format) { return expand_kernel_of<Format>(spec.activation_dtype); });
  load_kernel(kernel);
  return kernel;
}

}  // namespace garfish::detail::gpu
