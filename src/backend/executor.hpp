#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "garfish/matrix.hpp"

namespace garfish::detail {

/// One call of `Linear::forward`, already checked: shapes, types and devices fit, there is at least one
/// token, y's column stride is 1, and the workspace is aligned to `workspace_alignment` and as large as asked
/// for.
struct Call {
  const std::byte* packed;
  ConstMatrix x;
  Matrix y;
  float alpha;
  std::byte* workspace;
  Stream stream;
  bool dependent_launch;
  bool settled;  ///< No earlier work on the stream writes to `packed`.
};

inline constexpr std::size_t workspace_alignment = 256;

/// A tactic made ready for one packed layout on one device. It can run any number of tokens.
class Executor {
 public:
  Executor() = default;
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  virtual ~Executor() = default;

  /// Unique among a layer's executors.
  [[nodiscard]] virtual std::string name() const = 0;
  /// The cost model. Only comparisons among a layer's executors matter.
  [[nodiscard]] virtual double estimated_us(std::int64_t tokens) const = 0;
  /// Never less for more tokens.
  [[nodiscard]] virtual std::size_t workspace_size(std::int64_t tokens) const = 0;
  /// What a call with this very x uses of that.
  [[nodiscard]] virtual std::size_t workspace_used(const ConstMatrix& x) const {
    return workspace_size(x.rows);
  }
  /// Does not allocate, lock or wait for the device.
  virtual void run(const Call& call) const = 0;
};

}  // namespace garfish::detail
