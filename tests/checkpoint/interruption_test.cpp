// Wherever the disk fills up or the process is killed, quantizing a model loses nothing.
//
// The linker sends the library's calls that change files here, so that each in turn can be the one.

#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "garfish/model.hpp"
#include "support/scratch.hpp"

namespace {

struct Disk {
  /// As NFS does, it can neither link a file that has no name nor rename with flags.
  bool is_remote = false;
  /// So many calls succeed, and none after them. Negative if all do.
  int good_calls = -1;
  /// The first call that does not succeed ends the process.
  bool kills = false;

  bool takes_call() {
    if (good_calls > 0) {
      --good_calls;
      return true;
    }
    if (good_calls == 0 && kills) std::raise(SIGKILL);
    if (good_calls == 0) errno = ENOSPC;
    return good_calls < 0;
  }
};

thread_local Disk disk;

int refuse(int reason) {
  errno = reason;
  return -1;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {

decltype(pwrite) __real_pwrite;
decltype(fsync) __real_fsync;
decltype(mkdtemp) __real_mkdtemp;
decltype(linkat) __real_linkat;
decltype(rename) __real_rename;
decltype(renameat2) __real_renameat2;

ssize_t __wrap_pwrite(int file, const void* bytes, size_t size, off_t offset) {
  return disk.takes_call() ? __real_pwrite(file, bytes, size, offset) : -1;
}

int __wrap_fsync(int file) {
  return disk.takes_call() ? __real_fsync(file) : -1;
}

char* __wrap_mkdtemp(char* name) {
  return disk.takes_call() ? __real_mkdtemp(name) : nullptr;
}

int __wrap_linkat(int from_folder, const char* from, int to_folder, const char* to, int flags) {
  if (disk.is_remote) return refuse(ENOENT);
  return disk.takes_call() ? __real_linkat(from_folder, from, to_folder, to, flags) : -1;
}

int __wrap_rename(const char* from, const char* to) {
  return disk.takes_call() ? __real_rename(from, to) : -1;
}

int __wrap_renameat2(int from_folder, const char* from, int to_folder, const char* to, unsigned flags) {
  if (disk.is_remote) return refuse(EINVAL);
  return disk.takes_call() ? __real_renameat2(from_folder, from, to_folder, to, flags) : -1;
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace garfish::testing {
namespace {

using ::testing::HasSubstr;

using Contents = std::map<std::string, std::string>;

/// Replaces an earlier output by a new one. The parameter is `Disk::is_remote`.
// NOLINTNEXTLINE(misc-multiple-inheritance): GoogleTest has no other way to give a fixture parameters.
class Interruption : public ScratchTest, public ::testing::WithParamInterface<bool> {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    write_sample_model(path("model"), {.hidden_size = 64, .blocks = 1});
    model_ = contents_of("model");
    quantize();
    fresh_ = contents_of("work/output");
  }

  void TearDown() override {
    disk = {};
    EXPECT_TRUE(contents_of("model") == model_);
    ScratchTest::TearDown();
  }

  void restore_earlier_output() const {
    remove_all(path("work"));
    create_directories(path("work/output"));
    for (const auto& [name, bytes] : earlier_) write("work/output/" + name, bytes);
  }

  void quantize() const {
    QuantizeModelOptions options;
    options.skip = {"self_attn", "[gu]*_proj"};
    options.if_exists = IfExists::replace;
    quantize_model(path("model"), path("work/output"), options);
  }

  [[nodiscard]] bool is_replaced() const { return contents_of("work/output") == fresh_; }

  [[nodiscard]] bool is_untouched() const { return contents_of("work/output") == earlier_; }

  /// Each earlier file is still somewhere, unless the new output is complete. No mixture has a config.
  void expect_nothing_lost() const {
    const Contents present = contents_of("work/output");
    if (present == fresh_ || present == earlier_) return;
    EXPECT_FALSE(present.contains("config.json"));
    Contents missing = earlier_;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(path("work"))) {
      std::erase_if(missing, [&](const auto& file) {
        return entry.path().filename() == file.first && read(entry.path().native()) == file.second;
      });
    }
    EXPECT_THAT(missing, ::testing::IsEmpty());
  }

 private:
  [[nodiscard]] Contents contents_of(const std::filesystem::path& folder) const {
    Contents contents;
    if (!is_directory(path(folder.native()))) return contents;
    for (const auto& entry : std::filesystem::directory_iterator(path(folder.native()))) {
      if (!entry.is_directory()) contents[entry.path().filename()] = read(entry.path().native());
    }
    return contents;
  }

  Contents earlier_{{"config.json", "earlier settings"}, {"model.safetensors", "earlier weights"}};
  Contents model_;
  Contents fresh_;
};

INSTANTIATE_TEST_SUITE_P(, Interruption, ::testing::Bool(),
                         [](const auto& instance) { return instance.param ? "Remote" : "Local"; });

TEST_P(Interruption, ByAFullDiskIsAnErrorThatLosesNothing) {
  int calls = 0;
  for (bool has_failed = true; has_failed && !HasFailure(); ++calls) {
    SCOPED_TRACE(::testing::Message() << "after " << calls << " calls");
    restore_earlier_output();
    disk = {.is_remote = GetParam(), .good_calls = calls};
    try {
      quantize();
      has_failed = false;
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::io);
      EXPECT_THAT(error.what(), HasSubstr("No space left on device"));
      const std::vector<std::string> names = detail::list_folder(path("work/output"));
      if (is_untouched()) {
        EXPECT_THAT(names, ::testing::ElementsAre("config.json", "model.safetensors"));
      } else {
        EXPECT_THAT(error.what(), HasSubstr(names.front() + "/replaced"));
      }
    }
    EXPECT_EQ(is_replaced(), !has_failed);
    expect_nothing_lost();
  }
  EXPECT_GT(calls, 10);
}

TEST_P(Interruption, ByAKillLosesNothing) {
  int calls = 0;
  for (int status = -1; status != 0 && !HasFailure(); ++calls) {
    SCOPED_TRACE(::testing::Message() << "after " << calls << " calls");
    restore_earlier_output();
    const pid_t child = fork();
    ASSERT_NE(child, -1);
    if (child == 0) {
      set_cpu_threads(1);  // ThreadSanitizer cannot start threads in a forked child.
      disk = {.is_remote = GetParam(), .good_calls = calls, .kills = true};
      EXPECT_NO_THROW(quantize());
      _exit(HasFailure() ? 1 : 0);
    }
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_TRUE(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)) << status;
    expect_nothing_lost();
  }
  EXPECT_TRUE(is_replaced());
  EXPECT_GT(calls, 10);
}

}  // namespace
}  // namespace garfish::testing
