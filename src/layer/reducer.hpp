#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "backend/executor.hpp"

namespace garfish::detail {

/// One rank's term of a sum over ranks. The reducer decides where it is written, to suit the transport.
class Part : public Interface {
 public:
  /// Enqueues its rows from `first_row` on, as many as `to` has. That row is a multiple of 128.
  virtual void write(std::int64_t first_row, const Matrix& to) const = 0;
  [[nodiscard]] virtual bool can_push(const gpu::Exchange& exchange) const = 0;
  /// Enqueues all of it, to be stored in the inboxes of ranks.
  virtual void push(const gpu::Exchange& exchange) const = 0;
};

/// One rank's end of a transport. Its calls are already checked, and only `sum_nothing` has an empty y.
class Reducer : public Interface {
 public:
  /// Gives y the sum of all ranks' parts. If `dependent`, summing may start while the product is running.
  virtual void sum(const Part& part, const Matrix& y, bool dependent, Stream stream) = 0;
  virtual void all_reduce(const ConstMatrix& x, const Matrix& y, Stream stream) = 0;
  /// Checks that the other ranks' calls are empty too. Otherwise their sum would be matched with this rank's
  /// next call.
  virtual void sum_nothing(const Matrix& y, Stream stream) = 0;
  /// Waits for the work on `stream`. An interrupt makes the reducer fail, and so ends its waits on the GPU.
  virtual void wait(Stream stream) = 0;
  /// What went wrong in a call that has run. Any thread may ask.
  [[nodiscard]] virtual std::optional<std::string> fault() const = 0;
};

}  // namespace garfish::detail
