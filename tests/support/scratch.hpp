#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "files/file.hpp"
#include "garfish/error.hpp"

namespace garfish::testing {

/// A test with an empty folder of its own.
class ScratchTest : public ::testing::Test {
 protected:
  void SetUp() override {
    std::string name = std::filesystem::temp_directory_path() / "garfish-test-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder_ = name;
  }
  void TearDown() override { remove_all(folder_); }

  [[nodiscard]] std::filesystem::path path(std::string_view name = "") const { return folder_ / name; }
  [[nodiscard]] std::vector<std::string> listing() const { return detail::list_folder(folder_); }

  void write(std::string_view name, std::string_view bytes) const {
    std::ofstream(path(name), std::ios::binary) << bytes;
  }

  [[nodiscard]] std::string read(std::string_view name) const {
    const detail::File file = detail::File::open(path(name));
    return file.read(0, file.size());
  }

 private:
  std::filesystem::path folder_;
};

/// Matches a function that throws an error with this code, and this in its message.
inline auto refuses(ErrorCode code, const std::string& cause) {
  return ::testing::Throws<Error>(
      ::testing::AllOf(::testing::Property(&Error::code, code),
                       ::testing::Property(&Error::what, ::testing::HasSubstr(cause))));
}

}  // namespace garfish::testing
