#pragma once

#include <cstdint>

#include "backend/timer.hpp"

namespace garfish::detail::gpu {

/// Captures whole periods of back-to-back calls in a graph, and gives the median replay's microseconds per
/// call on the current GPU. A quick graph is one period long, and a thorough one at least a millisecond.
double time_in_graph(const TimedCall& call, std::int64_t period, Effort effort);

/// `Timer::time_together_us` for the current GPU.
double time_together_in_graph(const TimedCall& call, std::int64_t calls, const std::function<void()>& meet);

}  // namespace garfish::detail::gpu
