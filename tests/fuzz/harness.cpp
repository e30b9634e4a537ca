#include "harness.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string>

#include "garfish/device.hpp"
#include "garfish/error.hpp"

namespace garfish::fuzzing {
namespace {

/// A seed that is refused leads the fuzzer nowhere, so the tests ask that none is.
bool must_accept() {
  static const bool is_set = std::getenv("GARFISH_FUZZ_MUST_ACCEPT") != nullptr;
  return is_set;
}

void check_message(std::string_view message) {
  const auto is_control = [](unsigned char byte) { return byte < ' '; };
  expect(!message.empty() && std::ranges::none_of(message, is_control),
         "a message is one line of text: " + std::string(message));
}

void check_complaint(std::string_view message) {
  check_message(message);
  expect(!must_accept(), "the input is accepted: " + std::string(message));
}

struct TemporaryFolder {
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "garfish-fuzz-XXXXXX";
    expect(mkdtemp(name.data()) != nullptr, "a temporary folder can be made");
    path = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    remove_all(path, ignored);
  }

  std::filesystem::path path;
};

}  // namespace

void expect(bool holds, std::string_view claim) {
  if (holds) return;
  std::cerr << "Expected that " << claim << '\n';
  std::abort();
}

const std::filesystem::path& fresh_folder() {
  static const TemporaryFolder folder;
  for (const auto& entry : std::filesystem::directory_iterator(folder.path)) remove_all(entry);
  return folder.path;
}

// NOLINTBEGIN(readability-identifier-naming): the runtimes look these up by name.

/// Weights too large to be worth the time become `out_of_memory`. So large a `new` is a finding.
extern "C" const char* __asan_default_options() {
  return "max_allocation_size_mb=32:allocator_may_return_null=1";
}

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  set_cpu_threads(1);
  set_warning_handler(check_complaint);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0 && must_accept()) return 0;  // libFuzzer always tries this one.
  try {
    fuzz({reinterpret_cast<const char*>(data), size});
  } catch (const Error& error) {
    expect(error.code() != ErrorCode::internal, std::string("no error is internal: ") + error.what());
    check_complaint(error.what());
  }
  return 0;
}

// NOLINTEND(readability-identifier-naming)

}  // namespace garfish::fuzzing
