#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "garfish/error.hpp"

namespace garfish::detail {

/// Joins text and integers. Formatting libraries stay out of shared headers, being slow to compile.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<class Part>(const Part& part) {
    if constexpr (std::integral<Part>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, concat(parts...));
}

/// Rejects a bad argument. The message is only built on failure, so pass its parts rather than a string.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(ErrorCode::invalid_argument, parts...);
}

/// Text from a user or a file as it may appear in a message: in quotes, escaped, and cut if very long.
std::string quoted(std::string_view text);

void warn(std::string_view message);

}  // namespace garfish::detail
