#include "core/errors.hpp"

#include <mutex>
#include <utility>

namespace garfish {
namespace {

struct WarningRoute {
  std::mutex mutex;
  std::function<void(std::string_view)> handler;
};

WarningRoute& warning_route() {
  static WarningRoute route;
  return route;
}

}  // namespace

void set_warning_handler(std::function<void(std::string_view)> handler) {
  WarningRoute& route = warning_route();
  const std::scoped_lock lock(route.mutex);
  route.handler = std::move(handler);
}

void detail::warn(std::string_view message) {
  WarningRoute& route = warning_route();
  std::unique_lock lock(route.mutex);
  const auto handler = route.handler;
  lock.unlock();  // The handler may call back into the library.
  if (handler) handler(message);
}

std::string printable(std::string_view text) {
  constexpr std::string_view hex_digits = "0123456789abcdef";
  std::string result;
  unsigned char previous = 0;
  for (const char character : text) {
    const auto byte = static_cast<unsigned char>(character);
    const std::string digits{hex_digits[byte / 16], hex_digits[byte % 16]};
    // UTF-8 spells Unicode's further control characters as C2 80 to C2 9F.
    if (std::exchange(previous, byte) == 0xC2 && byte >= 0x80 && byte < 0xA0) {
      result.pop_back();
      result += "\\u00" + digits;
    } else if (byte < 0x20 || byte == 0x7F) {
      result += "\\x" + digits;
    } else {
      result += character;
    }
  }
  return result;
}

std::string detail::quoted(std::string_view text) {
  constexpr std::size_t longest = 400;
  return concat("'", printable(text.substr(0, longest)), text.size() > longest ? "...'" : "'");
}

}  // namespace garfish
