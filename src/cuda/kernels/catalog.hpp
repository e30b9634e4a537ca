#pragma once

#include <vector>

#include "cuda/kernels/params.hpp"
#include "garfish/matrix.hpp"

namespace garfish::detail::gpu {

inline constexpr int warpgroup_warps = 4;

enum class Instruction { mma, wgmma };

/// The compile-time properties of a main loop. Both the kernel around it and the host's planning use them.
struct LoopTraits {
  Instruction instruction;
  DType activation_dtype;
  InputForm input;
  RecordKind records;
  int tokens;
  int consumer_warps;
  /// The size of a team, the consumer warps that multiply together: 1 for `mma`, and a warpgroup for `wgmma`.
  int team_warps;
  int warp_tiles;  ///< The most channel tiles that a consumer warp can take.
  /// As many blocks as have room for their registers. The second may belong to the next kernel.
  int blocks_per_multiprocessor;
  /// Whether it always multiplies a full tile of tokens and channels, even when a patch is smaller.
  bool has_fixed_tile;
  /// Whether a block computes patch after patch, storing each straight from its accumulators. With split-K it
  /// computes only one.
  bool is_persistent;
  bool moves_registers;  ///< Whether `setmaxnreg` moves registers from the loaders to the consumers.
  int loader_warps = 2;
  /// A `FittedLoop` multiplies a patch of few tokens at a narrower width. The widths start at `least_tokens`,
  /// and grow by `token_step`.
  int least_tokens = tokens;
  int token_step = tokens;
  bool has_token_rows = false;  ///< Whether it is a `BlockScaledLoop`.
  /// Whether it rounds the scaled weights to e4m3, as `WeightType::int4_fast` allows.
  bool rounds_weights = false;

  /// The loader warps are rounded up to whole teams.
  [[nodiscard]] constexpr int threads() const {
    return (consumer_warps + round_up(loader_warps, team_warps)) * warp_lanes;
  }
  [[nodiscard]] constexpr int octets() const { return tokens / octet_tokens; }

  /// Registers for each thread at launch. They are allocated in multiples of 8.
  [[nodiscard]] constexpr int launch_registers() const {
    return 65536 / (threads() * blocks_per_multiprocessor) / 8 * 8;
  }
  [[nodiscard]] constexpr int consumer_registers() const {
    constexpr int least_loader_registers = 32;
    return (launch_registers() + (launch_registers() - least_loader_registers) / warpgroups()) / 8 * 8;
  }
  [[nodiscard]] constexpr int loader_registers() const {
    return launch_registers() - (consumer_registers() - launch_registers()) * warpgroups();
  }
  [[nodiscard]] constexpr int warpgroups() const { return consumer_warps / warpgroup_warps; }
  [[nodiscard]] constexpr int teams() const { return consumer_warps / team_warps; }
};

/// One compiled instance of `product_kernel` or `routed_kernel`, as the host sees it.
struct Kernel : LoopTraits {
  const void* function;
  /// Whether it loads by TMA, and so can also use clusters and dependent launch (PDL). Only set for
  /// `product_kernel`.
  bool has_tma = false;
};

// Each is compiled once for each format, in a translation unit of its own.
template <class Format>
std::vector<Kernel> hopper_kernels();
template <class Format>
std::vector<Kernel> tma_kernels();
template <class Format>
std::vector<Kernel> portable_kernels();
template <class Format>
std::vector<Kernel> routed_hopper_kernels();
template <class Format>
std::vector<Kernel> routed_portable_kernels();
/// Only for `Int4` and `Fp8`.
template <class Format>
std::vector<Kernel> fp8_kernels();
/// The instance of `expand_kernel`, or null for `Dense`.
template <class Format>
const void* expand_kernel_of(DType activation_dtype);

}  // namespace garfish::detail::gpu
