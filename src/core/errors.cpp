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

std::string detail::quoted(std::string_view text) {
  constexpr std::size_t longest = 400;
  constexpr std::string_view hex_digits = "0123456789abcdef";
  std::string result = "'";
  for (const char character : text.substr(0, longest)) {
    const auto byte = static_cast<unsigned char>(character);
    if (byte < 0x20 || byte == 0x7F) {
      result += {'\\', 'x', hex_digits[byte / 16], hex_digits[byte % 16]};
    } else {
      result += character;
    }
  }
  return result + (text.size() > longest ? "...'" : "'");
}

}  // namespace garfish
