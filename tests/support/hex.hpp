#pragma once

#include <string>

namespace garfish::testing {

/// The bytes that pairs of hexadecimal digits spell.
inline std::string from_hex(const std::string& hex) {
  std::string bytes;
  for (std::size_t index = 0; index < hex.size(); index += 2) {
    bytes += static_cast<char>(std::stoi(hex.substr(index, 2), nullptr, 16));
  }
  return bytes;
}

}  // namespace garfish::testing
