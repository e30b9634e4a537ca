#pragma once

#include <vector>

#include "cuda/kernels/params.hpp"
#include "garfish/matrix.hpp"

namespace garfish::detail::gpu {

enum class Family { decode, batch, expand };

/// One compiled kernel, as the host sees it.
struct Kernel {
  const void* function;
  Family family;
  DType activation_dtype;
  InputKind input = InputKind::wide;
  RecordKind records = fine_records;
  int threads = 0;
  int tokens = 0;
  int consumer_warps = 0;
  int warp_tiles = 0;  ///< The most channel tiles that a consumer warp can take.
  int blocks_per_multiprocessor = 1;
  /// What a kernel that moves registers between warps counts on being launched with.
  int least_registers = 0;
};

// Each is compiled once for each format, in a translation unit of its own.
template <class Format>
std::vector<Kernel> hopper_kernels();
template <class Format>
std::vector<Kernel> portable_kernels();
/// Only for `Int4` and `Fp8`.
template <class Format>
std::vector<Kernel> fp8_kernels();

}  // namespace garfish::detail::gpu
