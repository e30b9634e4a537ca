// The instances of `row_kernel` that serve any pass on any GPU.

#include <algorithm>

#include "cuda/launch.hpp"
#include "cuda/rows/general_source.cuh"
#include "cuda/rows/row_kernel.cuh"
#include "cuda/rows/sources.cuh"

namespace garfish::detail::gpu {
namespace {

template <class Source>
const void* kernel_of() {
  return reinterpret_cast<const void*>(&row_kernel<Source>);
}

template <template <class> class Source>
const void* kernel_of(DType dtype) {
  return dtype == DType::f16 ? kernel_of<Source<Half>>() : kernel_of<Source<BFloat16>>();
}

const void* choose_kernel(const RowPass& pass) {
  const ConstMatrix& x = pass.x;
  if (!only_changes_form(pass)) return kernel_of<GeneralSource>();
  if (is_rounded(x.dtype)) return kernel_of<RoundedSource>();
  return has_whole_runs(x) && pass.order == nullptr ? kernel_of<AlignedSource>(x.dtype)
                                                    : kernel_of<GatherSource>(x.dtype);
}

}  // namespace

void load_any_pass(DType dtype) {
  load_kernel(kernel_of<GeneralSource>(), most_shared_row_bytes);
  if (dtype == DType::f32) return;
  for (const void* kernel :
       {kernel_of<AlignedSource>(dtype), kernel_of<GatherSource>(dtype), kernel_of<RoundedSource>()})
    load_kernel(kernel, most_shared_row_bytes);
}

void launch_any_pass(RowPass pass, const RowLaunch& launch) {
  const ConstMatrix& x = pass.x;
  const void* kernel = choose_kernel(pass);
  const bool gathers = kernel == kernel_of<GatherSource>(x.dtype);
  const int most_threads =
      kernel == kernel_of<GeneralSource>() ? GeneralSource::most_threads : most_row_threads;
  // Few tokens are spread over all multiprocessors, in blocks that fit beside those of products. A norm may
  // overwrite its row, so one block takes all of that.
  const bool are_few = has_few_tokens(x, launch.multiprocessors) && !pass.has_norm();
  const auto runs = static_cast<int>(ceil_div(pass.to.columns, Run::length));
  // A thread handles its runs one after another, so give it just one if all blocks can then start at once.
  const int thread_runs = x.rows * runs <= std::int64_t{launch.multiprocessors} * 2 * most_threads ? 1 : 2;
  const int threads =
      are_few ? least_row_threads
              : std::clamp(round_up(runs / thread_runs, warp_lanes), least_row_threads, most_threads);
  // Gathering is slow enough to be worth more blocks than fit at once, unless each must read the whole row.
  const int most_blocks = launch.multiprocessors * (gathers && !needs_whole_row(pass) ? 4 : 1);
  const auto slices =
      static_cast<int>(are_few ? std::min<std::int64_t>(ceil_div(runs, threads), most_blocks / x.rows) : 1);
  bool in_shared = pass.has_norm()
                       ? pass.order != nullptr
                       : gathers && has_whole_runs(x) && !are_few && x.columns * 2 <= most_shared_row_bytes;
  launch_kernel(kernel,
                {.grid = dim3(static_cast<unsigned>(x.rows), static_cast<unsigned>(slices)),
                 .threads = threads,
                 .shared_bytes = in_shared ? round_up(static_cast<int>(x.columns), Run::length) * 2 : 0,
                 .dependent = launch.dependent,
                 .stream = launch.stream},
                pass, in_shared);
}

}  // namespace garfish::detail::gpu
