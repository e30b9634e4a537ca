#pragma once

#include <string>

#include "backend/dispatcher.hpp"
#include "backend/jobs.hpp"
#include "backend/memory.hpp"
#include "backend/tactics.hpp"
#include "backend/timer.hpp"

namespace garfish::detail {

/// All that the library asks of one device.
class Backend : public Interface {
 public:
  [[nodiscard]] virtual std::string description() const = 0;
  [[nodiscard]] virtual const Memory& memory() const = 0;
  [[nodiscard]] virtual const Jobs& jobs() const = 0;
  [[nodiscard]] virtual const Dispatcher& dispatcher() const = 0;
  [[nodiscard]] virtual const Tactics& tactics() const = 0;
  [[nodiscard]] virtual const Timer& timer() const = 0;
};

}  // namespace garfish::detail
