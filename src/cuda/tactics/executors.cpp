#include "cuda/tactics/executors.hpp"

#include <algorithm>
#include <atomic>

#include "core/errors.hpp"
#include "cuda/tactics/cublas_executor.hpp"
#include "cuda/tactics/expanding_executor.hpp"
#include "cuda/tactics/kernel_executor.hpp"

namespace garfish::detail::gpu {
namespace {

/// What `make` returns, or null if cuBLASLt is missing, will not start or has no algorithm for the layer.
template <class Make>
std::unique_ptr<const Executor> unless_cublas_fails(const Make& make) {
  try {
    return make();
  } catch (const Error& error) {
    static std::atomic_flag warned;
    if (!warned.test_and_set()) warn(concat("going on without cuBLASLt: ", error.what()));
    return nullptr;
  }
}

std::unique_ptr<const Executor> try_expanding(const GpuProperties& gpu, const PackedLayout& layout) {
  return unless_cublas_fails([&] { return std::make_unique<ExpandingExecutor>(gpu, layout); });
}

}  // namespace

Executors list_executors(const GpuProperties& gpu, const PackedLayout& layout, const LinearOptions& options) {
  const Target target = target_of(gpu, options);
  Executors executors;
  const std::vector<LoadedKernel> kernels = load_kernels(gpu, layout, target, Family::linear);
  for (const KernelTactic& tactic : list_kernel_tactics(gpu, layout, kernels, options.batch_invariant))
    executors.push_back(std::make_unique<KernelExecutor>(gpu, layout, tactic));
  if (options.batch_invariant) return executors;

  std::unique_ptr<const Executor> with_cublas;
  if (layout.spec.scheme.is_dense() || (target == Target::hopper && CublasExecutor::can_run(gpu, layout))) {
    const auto make = [&] {
      return std::make_unique<CublasExecutor>(gpu, layout, options.cublas_workspace_size);
    };
    with_cublas = executors.empty() ? make() : unless_cublas_fails(make);
  } else if (target != Target::hopper) {
    // On Hopper only the tuner tries this, since it wins too seldom to be worth loading cuBLASLt for.
    with_cublas = try_expanding(gpu, layout);
  }
  if (with_cublas) executors.push_back(std::move(with_cublas));
  return executors;
}

void search_executors(const GpuProperties& gpu, const PackedLayout& layout, const LinearOptions& options,
                      std::int64_t tokens, Contest& contest) {
  constexpr std::int64_t fewest_expanded_tokens = 1024;
  if (CublasExecutor::can_run(gpu, layout)) {
    unless_cublas_fails([&] {
      CublasExecutor(gpu, layout, options.cublas_workspace_size).search(tokens, contest);
      return nullptr;
    });
  } else if (tokens >= fewest_expanded_tokens) {
    if (auto expanding = try_expanding(gpu, layout)) contest.enter(std::move(expanding));
  }
}

std::unique_ptr<const Executor> restore_executor(const GpuProperties& gpu, const PackedLayout& layout,
                                                 const LinearOptions& options, std::int64_t tokens,
                                                 const std::string& name) {
  if (!CublasExecutor::can_run(gpu, layout))
    return name == ExpandingExecutor::tactic ? try_expanding(gpu, layout) : nullptr;
  return unless_cublas_fails(
      [&] { return CublasExecutor(gpu, layout, options.cublas_workspace_size).restore(tokens, name); });
}

}  // namespace garfish::detail::gpu
