#include "support/environment.hpp"

#include <cstdlib>
#include <string_view>

#include "garfish/error.hpp"

namespace garfish::testing {

namespace {

/// Whatever the user has tuned must not change what the tests run.
[[maybe_unused]] const int hides_the_users_cache = setenv("GARFISH_CACHE", "/dev/null/tuning.json", 1);

}  // namespace

void need_gpu() {
  try {
    static_cast<void>(Device::cuda().description());
  } catch (const Error& error) {
    const char* required = std::getenv("GARFISH_REQUIRE_GPU");
    if (required != nullptr && std::string_view(required) == "1") FAIL() << error.what();
    GTEST_SKIP() << error.what();
  }
}

std::optional<std::filesystem::path> outside_data(const std::string& relative_path) {
  const char* folder = std::getenv("GARFISH_TEST_DATA");
  if (folder == nullptr) return std::nullopt;
  std::filesystem::path path = std::filesystem::path(folder) / relative_path;
  if (!std::filesystem::exists(path)) return std::nullopt;
  return path;
}

}  // namespace garfish::testing
