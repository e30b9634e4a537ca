#pragma once

#include <cstdint>

#include "backend/backend.hpp"

namespace garfish::detail::gpu {

/// Captures at least a millisecond of back-to-back calls in a graph, a whole number of periods, and gives the
/// median replay's microseconds per call on the current GPU.
double time_in_graph(const TimedCall& call, std::int64_t period);

}  // namespace garfish::detail::gpu
