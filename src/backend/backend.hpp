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
#include "weights/layout.hpp"
#include "weights/packing.hpp"
#include "weights/reference.hpp"
#include "weights/unpacking.hpp"

namespace garfish::detail {

/// Work that is written once for every device: `job(index)` for each index below `job.count()`, in any order.
using Job = std::variant<PackEpilogues, PackRecords, PackCodes, UnpackCodes, UnpackGroups, Convert,
                         Dequantize, FillRandom, ExpectOutputs, SummarizeErrors>;

struct Quantization;

using Executors = std::vector<std::unique_ptr<const Executor>>;

/// Enqueues call number `index` of a series to be timed.
using TimedCall = std::function<void(std::int64_t index, Stream stream)>;

/// Enqueues y = x * transpose(W) for row-major dense weights.
using DenseProduct = std::function<void(const void* weights, Stream stream)>;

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

  /// Every way to run such a layer here, ready for use; at least one.
  [[nodiscard]] virtual Executors executors(const PackedLayout& layout,
                                            const LinearOptions& options) const = 0;

  /// Median microseconds per call, for calls that come back to the same weights every `period`.
  [[nodiscard]] virtual double time_us(const TimedCall& call, std::int64_t period) const = 0;
  [[nodiscard]] virtual std::optional<DeviceRates> rates() const { return std::nullopt; }
  /// The baseline of benchmarks, for contiguous x and y. Empty where the device has no such library.
  [[nodiscard]] virtual DenseProduct vendor_product(const ConstMatrix& /*x*/, const Matrix& /*y*/) const {
    return {};
  }
};

}  // namespace garfish::detail
