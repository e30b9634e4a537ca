#pragma once

#include <string>
#include <utility>
#include <vector>

#include "garfish/error.hpp"

namespace garfish::testing {

/// Collects the library's warnings for as long as it lives.
class Warnings {
 public:
  Warnings() {
    set_warning_handler([this](std::string_view message) { messages_.emplace_back(message); });
  }
  Warnings(const Warnings&) = delete;
  Warnings& operator=(const Warnings&) = delete;
  ~Warnings() { set_warning_handler({}); }

  /// Those since the last call.
  std::vector<std::string> take() { return std::exchange(messages_, {}); }

 private:
  std::vector<std::string> messages_;
};

}  // namespace garfish::testing
