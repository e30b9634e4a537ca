#pragma once

#include "backend/backend.hpp"

namespace garfish::detail::gpu {

/// Enqueues the one kernel that does the job on the current GPU.
void launch_quantization(const Quantization& job, Stream stream);

}  // namespace garfish::detail::gpu
