#pragma once

#include "backend/jobs.hpp"

namespace garfish::detail::gpu {

/// Enqueues a job on the current GPU.
void launch_job(const Job& job, Stream stream);

}  // namespace garfish::detail::gpu
