#pragma once

#include <chrono>
#include <functional>

// Every wait for another rank has a deadline, and can be interrupted.

namespace garfish::detail {

using Deadline = std::chrono::steady_clock::time_point;

inline constexpr std::chrono::milliseconds interrupt_interval(20);

Deadline deadline_after(double seconds);

/// Throws `ErrorCode::interrupted` if the application's check asks for that. Hold no lock while calling it.
void heed_interrupts();

/// Polls until `is_done` returns true, heeding interrupts. False if the deadline came first.
bool poll_until(Deadline deadline, const std::function<bool()>& is_done);

}  // namespace garfish::detail
