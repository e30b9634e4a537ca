#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "garfish/export.h"

namespace garfish {

enum class ErrorCode : std::int32_t {
  invalid_argument = 1,  ///< The call contradicts its documentation.
  unsupported = 2,       ///< Valid input that this version cannot handle.
  unavailable = 3,       ///< A device or library is missing from this machine or this build.
  out_of_memory = 4,
  io = 5,             ///< A file could not be read or written.
  invalid_file = 6,   ///< A file's contents are damaged or contradictory.
  device = 7,         ///< CUDA or cuBLASLt reported a failure.
  internal = 8,       ///< A defect in Garfish.
  communication = 9,  ///< Another rank did not answer in time, or made a different call.
  interrupted = 10,   ///< The check that `set_interrupt_check` took has ended a wait.
};

/// What every Garfish function throws. The message is one line that names the cause.
class GARFISH_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

/// `text` with its control characters escaped, so that a name from a file cannot steer a terminal.
GARFISH_API std::string printable(std::string_view text);

/// Routes warnings to `handler`, which any thread may call. Without one they are dropped.
GARFISH_API void set_warning_handler(std::function<void(std::string_view message)> handler);

/// A thread that waits for other ranks calls `check` many times a second. If that returns true, the wait
/// ends with `ErrorCode::interrupted`, and its group or communicator is of no further use.
GARFISH_API void set_interrupt_check(std::function<bool()> check);

}  // namespace garfish
