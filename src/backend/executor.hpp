#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/interface.hpp"
#include "formats/input_rounding.hpp"
#include "garfish/matrix.hpp"

namespace garfish::detail {

namespace gpu {
struct Exchange;  // Opaque to all but the GPU's executors.
}

/// One call of `Linear::forward`, already checked: shapes, types and devices fit, there is at least one
/// token, y's rows are contiguous, and the workspace is aligned to `workspace_alignment` and as large as
/// asked for.
struct Call {
  const std::byte* packed;
  ConstMatrix x;
  GivenScales given_scales = {};  ///< Where x comes rounded.
  Matrix y;
  float alpha;
  const float* device_alpha = nullptr;  ///< Where this is given, `alpha` is 1.
  std::byte* workspace;
  Stream stream;
  bool dependent_launch;
  bool settled;  ///< No earlier work on the stream writes to `packed`.
  /// Where this is given, the result goes to the inboxes of ranks, and y only gives its shape.
  const gpu::Exchange* exchange = nullptr;
};

inline constexpr std::size_t workspace_alignment = 256;

/// A tactic made ready for one packed layout on one device. It can run any number of tokens.
class Executor : public Interface {
 public:
  /// Unique among a layer's executors. The tuning cache stores it.
  [[nodiscard]] virtual std::string name() const = 0;
  /// The cost model. It ranks a layer's executors, and paces the tuner. Should it fall with more tokens, the
  /// executor may be passed over where it would have won.
  [[nodiscard]] virtual double estimated_us(std::int64_t tokens) const = 0;
  /// Never less for more tokens.
  [[nodiscard]] virtual std::size_t workspace_size(std::int64_t tokens) const = 0;
  /// What a call with these very operands uses of that.
  [[nodiscard]] virtual std::size_t workspace_used(const ConstMatrix& x, const ConstMatrix& /*y*/) const {
    return workspace_size(x.rows);
  }
  /// Executors of a layer that name the same order give a row the same bits, in any batch and at any place in
  /// it. Empty if this one cannot promise that even alone.
  [[nodiscard]] virtual std::string summation_order() const { return {}; }
  /// Whether a call may have this exchange.
  [[nodiscard]] virtual bool can_push(const gpu::Exchange& /*exchange*/) const { return false; }
  /// Our code in it does not allocate, lock or wait for the device.
  virtual void run(const Call& call) const = 0;
};

using Executors = std::vector<std::unique_ptr<const Executor>>;

/// Where a back end enters the tactics that it searches for.
class Contest : public Interface {
 public:
  /// Whether there is time for another.
  [[nodiscard]] virtual bool is_open() const = 0;
  /// Its microseconds for a call, or nothing if it failed.
  virtual std::optional<double> enter(std::unique_ptr<const Executor> executor) = 0;
};

}  // namespace garfish::detail
