#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backend/executor.hpp"
#include "garfish/linear.hpp"
#include "weights/dense.hpp"
#include "weights/float_quantizer.hpp"
#include "weights/judging.hpp"
#include "weights/layout.hpp"
#include "weights/packing.hpp"
#include "weights/raw_layout.hpp"
#include "weights/unpacking.hpp"

namespace garfish::detail {

/// Work that is written once for every device: `job(index)` for each index below `job.count()`, in any order.
using Job = std::variant<PackEpilogues, PackRecords, PackCodes, PackOrder, UnpackCodes, UnpackGroups, Convert,
                         Dequantize, FillRandom, LargestMagnitudes, QuantizeToFloats, RoundInputs,
                         ExpectOutputs, SummarizeErrors, ReorderCodes, UnswizzleScales>;

struct Quantization;

/// Enqueues call number `index` of a series to be timed.
using TimedCall = std::function<void(std::int64_t index, Stream stream)>;

/// The tactic of a dense layer on a GPU that takes cuBLASLt's own first choice for each call.
inline constexpr std::string_view heuristic_tactic = "cuBLASLt heuristic";

/// How much time a measurement deserves: a candidate's among many, or a figure to report.
enum class Effort { quick, thorough };

/// Of a thorough measurement on a GPU.
inline constexpr double shortest_replay_us = 1000;

/// What a device reaches in practice.
struct DeviceRates {
  double bytes_per_us;
  double operations_per_us;
};

/// All that the library asks of one device.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string description() const = 0;

  /// Uninitialized, and aligned to 256 bytes.
  [[nodiscard]] virtual std::shared_ptr<std::byte> allocate(std::size_t size) const = 0;
  /// In stream order. A GPU copies between any two devices.
  virtual void copy(void* to, const void* from, std::size_t size, Stream stream) const = 0;
  virtual void fill(void* to, std::uint8_t byte, std::size_t size, Stream stream) const = 0;
  virtual void synchronize(Stream stream) const = 0;

  /// In stream order, and capturable.
  virtual void run(const Job& job, Stream stream) const = 0;
  /// In stream order, and capturable.
  virtual void quantize(const Quantization& job, Stream stream) const = 0;

  /// The tactics that the cost model chooses among, ready for use; at least one.
  [[nodiscard]] virtual Executors executors(const PackedLayout& layout,
                                            const LinearOptions& options) const = 0;
  /// Enters tactics that are too many to list, or too slow to make for every layer, the most promising first.
  virtual void search(const PackedLayout& /*layout*/, const LinearOptions& /*options*/,
                      std::int64_t /*tokens*/, Contest& /*contest*/) const {}
  /// Makes a tactic of `search` again from its name. Null unless it is one that can run this many tokens.
  [[nodiscard]] virtual std::unique_ptr<const Executor> restore(const PackedLayout& /*layout*/,
                                                                const LinearOptions& /*options*/,
                                                                std::int64_t /*tokens*/,
                                                                const std::string& /*name*/) const {
    return nullptr;
  }
  /// All about the hardware, our kernels and the vendor's that can change which tactic is fastest.
  [[nodiscard]] virtual std::string tuning_environment() const = 0;

  /// Median microseconds per call, for calls that come back to the same weights every `period`.
  [[nodiscard]] virtual double time_us(const TimedCall& call, std::int64_t period, Effort effort) const = 0;
  /// The same for a series of `calls` that other ranks make too. Between two calls of `meet`, which waits for
  /// those ranks, it does nothing that could hold up their work on the same device.
  [[nodiscard]] virtual double time_together_us(const TimedCall& call, std::int64_t calls,
                                                const std::function<void()>& meet) const = 0;
  /// For 16-bit arithmetic.
  [[nodiscard]] virtual std::optional<DeviceRates> rates() const { return std::nullopt; }
};

}  // namespace garfish::detail
