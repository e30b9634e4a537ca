#include "cuda/tactics/kernel_tactic.hpp"

#include "core/errors.hpp"
#include "cuda/tactics/geometry.hpp"

namespace garfish::detail::gpu {

std::string KernelTactic::family() const {
  const char* mma_loop = kernel.tokens <= most_decode_tokens ? "decode " : "mma batch ";
  return concat(kernel.has_tma ? "" : "portable ", kernel.rounds_weights ? "fast " : "",
                kernel.input.is_fp8() ? "FP8 " : "", kernel.input.applies_pre_scale ? "pre-scaling " : "",
                kernel.instruction == Instruction::mma ? mma_loop : "batch ");
}

std::string KernelTactic::name() const {
  return concat(family(), tile_capacity() * tile_channels, "x", kernel.tokens, ", warps ", warp_columns, "x",
                stage_depth(), ", split ", split, blocks_per_multiprocessor == 2 ? ", half SM" : "",
                paired ? ", paired" : "");
}

std::vector<KernelTactic> list_kernel_tactics(const GpuProperties& gpu, const PackedLayout& layout,
                                              std::span<const LoadedKernel> kernels, bool batch_invariant) {
  std::vector<KernelTactic> tactics;
  const auto add_with_pair = [&](KernelTactic tactic) {
    if (fits(tactic, layout)) tactics.push_back(tactic);
    tactic.paired = tactic.kernel.tokens >= least_paired_tokens && !tactic.adds_partial_sums();
    if (tactic.paired && fits(tactic, layout)) tactics.push_back(tactic);
  };
  for (const LoadedKernel& kernel : kernels) {
    for (int depth = 1; kernel.teams() % depth == 0; depth *= 2) {
      for (const int split : splits) {
        for (int blocks = 1; blocks <= kernel.blocks_per_multiprocessor; ++blocks) {
          add_with_pair({kernel, split, kernel.consumer_warps / depth, blocks, shared_budget(gpu, blocks),
                         batch_invariant && !kernel.has_fixed_tile});
        }
      }
    }
  }
  return tactics;
}

}  // namespace garfish::detail::gpu
