#pragma once

#include "cuda/runtime.hpp"
#include "weights/packing.hpp"

namespace garfish::detail::gpu {

/// `Jobs::pack_in_one_pass` on the current GPU.
[[nodiscard]] bool launch_packing(const GpuProperties& gpu, const PackingTask& task, bool chained,
                                  Stream stream);

}  // namespace garfish::detail::gpu
