#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>

#include "backend/interface.hpp"
#include "garfish/device.hpp"

namespace garfish::detail {

/// Enqueues call number `index` of a series to be timed.
using TimedCall = std::function<void(std::int64_t index, Stream stream)>;

/// How much time a measurement deserves: a candidate's among many, or a figure to report.
enum class Effort { quick, thorough };

/// The shortest graph replay in a thorough measurement on a GPU.
inline constexpr double shortest_replay_us = 1000;

/// A GPU's clocks sag under load, so each reported time starts from rest.
inline constexpr std::chrono::milliseconds rest_before_timing(80);

/// What a device reaches in practice.
struct DeviceRates {
  double bytes_per_us;
  double operations_per_us;
};

/// Times calls on a device.
class Timer : public Interface {
 public:
  /// Median microseconds per call, for calls that come back to the same weights every `period`.
  [[nodiscard]] virtual double time_us(const TimedCall& call, std::int64_t period, Effort effort) const = 0;
  /// The same for a series of `calls` that other ranks make too. Between two calls of `meet`, which waits for
  /// those ranks, it does nothing that could hold up their work on the same device.
  [[nodiscard]] virtual double time_together_us(const TimedCall& call, std::int64_t calls,
                                                const std::function<void()>& meet) const = 0;
  /// The rate of operations is that of 16-bit arithmetic. Empty where the rates are not known.
  [[nodiscard]] virtual std::optional<DeviceRates> rates() const { return std::nullopt; }
};

}  // namespace garfish::detail
