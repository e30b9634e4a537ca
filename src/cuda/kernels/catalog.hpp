#pragma once

#include <vector>

#include "cuda/kernels/params.hpp"
#include "garfish/matrix.hpp"

namespace garfish::detail::gpu {

inline constexpr int warpgroup_warps = 4;

enum class Instruction { mma, wgmma };

/// What a main loop is like. The kernel around it and the host both plan by these.
struct LoopTraits {
  Instruction instruction;
  DType activation_dtype;
  InputForm input;
  RecordKind records;
  int tokens;
  int consumer_warps;
  int team_warps;  ///< Consumer warps that multiply together, and so share an input tile.
  int warp_tiles;  ///< The most channel tiles that a consumer warp can take.
  /// The most that its registers allow. A second block can be of the next kernel.
  int blocks_per_multiprocessor;
  /// It multiplies all of its tokens and channel tiles, however few of them a patch has.
  bool has_fixed_tile;
  /// Without split-K, a block takes patch after patch, and stores each straight from its accumulators.
  bool is_persistent;
  bool moves_registers;  ///< From the warpgroup of the loaders to those of the consumers.
  int loader_warps = 2;
  /// A `FittedLoop` multiplies a patch with fewer tokens at a narrower width: from so many on, in these
  /// steps.
  int least_tokens = tokens;
  int token_step = tokens;
  bool has_token_rows = false;  ///< It is a `BlockScaledLoop`.
  bool rounds_to_fp8 = false;   ///< Its scaled weights, as `WeightType::int4_fast` allows.

  /// Whole teams are launched.
  [[nodiscard]] constexpr int threads() const {
    return (consumer_warps + round_up(loader_warps, team_warps)) * warp_lanes;
  }
  [[nodiscard]] constexpr int octets() const { return tokens / octet_tokens; }

  /// Of each thread. Registers are granted in eights.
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
  bool has_tma = false;  ///< And so clusters and dependent launch. Only linear layers ask.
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
