#include "support/environment.hpp"

#include <gmock/gmock.h>

#include <cstdlib>
#include <string_view>

#include "garfish/error.hpp"

namespace garfish::testing {

namespace {

/// Whatever the user has tuned must not change what the tests run.
[[maybe_unused]] const int hides_the_users_cache = setenv("GARFISH_CACHE", "/dev/null/tuning.json", 1);

/// Fails a test that was skipped, unless a regular expression matches its reason.
class SkipChecker : public ::testing::EmptyTestEventListener {
 public:
  explicit SkipChecker(const char* excuses) : is_excused_(::testing::ContainsRegex(excuses)) {}

  void OnTestEnd(const ::testing::TestInfo& test) override {
    const ::testing::TestResult& result = *test.result();
    for (int index = 0; result.Skipped() && index < result.total_part_count(); ++index) {
      const ::testing::TestPartResult& part = result.GetTestPartResult(index);
      if (part.skipped() && !is_excused_.Matches(part.message()))
        ADD_FAILURE() << "This test should have run. " << part.message();
    }
  }

 private:
  ::testing::Matcher<std::string> is_excused_;
};

/// Listeners hear of a test's end in reverse order. The checker must hear before GoogleTest's printer, whose
/// verdict CTest reads, so it is added only once the command line has chosen that printer.
class ChecksSkips : public ::testing::Environment {
 public:
  void SetUp() override {
    const char* excuses = std::getenv("GARFISH_EXCUSED_SKIPS");
    if (excuses != nullptr && *excuses != '\0')
      ::testing::UnitTest::GetInstance()->listeners().Append(new SkipChecker(excuses));
  }
};

[[maybe_unused]] const auto* const checks_skips = ::testing::AddGlobalTestEnvironment(new ChecksSkips);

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
