#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "garfish/error.hpp"

namespace garfish::tensorrt {

inline void append(std::string& message, std::string_view text) {
  // Names come from models and engines, and must not put control characters in a log.
  for (const char letter : text) message += letter >= ' ' && letter <= '~' ? letter : '?';
}

inline void append(std::string& message, std::int64_t number) {
  message += std::to_string(number);
}

inline void append(std::string& message, std::span<const std::int64_t> shape) {
  message += '[';
  for (const std::int64_t& extent : shape)
    message += (&extent == shape.data() ? "" : ", ") + std::to_string(extent);
  message += ']';
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::string message;
  (append(message, parts), ...);
  throw Error(ErrorCode::invalid_argument, message);
}

/// Costs nothing but the test while the condition holds.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) refuse(parts...);
}

}  // namespace garfish::tensorrt
