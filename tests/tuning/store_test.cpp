#include "tuning/store.hpp"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <random>
#include <thread>

#include "support/scratch.hpp"
#include "support/warnings.hpp"
#include "tuning/cache_file.hpp"
#include "tuning/cache_format.hpp"

namespace garfish::detail {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

const TuningKey some_key{"problem", "environment"};
const Choices some_choices{{1, {1, "one", 1500, 2000}}, {16, {9, "sixteen", 3000, 0}}};

/// Every later version must read this.
constexpr std::string_view version_1_sample =
    R"({"format": "garfish-tuning", "version": 1, "entries": [
 {"checksum": 2272504598, "problem": "problem", "environment": "environment", "ranges": [
  {"first": 1, "last": 1, "tactic": "one", "ns": 1500, "untuned_ns": 2000},
  {"first": 9, "last": 16, "tactic": "sixteen", "ns": 3000, "untuned_ns": 0}]}]}
)";

Choices find_in(const TuningStore& store, const TuningKey& key = some_key) {
  return store.find(key.problem, [&] { return key.environment; });
}

pid_t start_process(const std::function<void()>& work) {
  const pid_t process = fork();
  if (process != 0) return process;
  work();
  _exit(0);
}

int status_of(pid_t process) {
  int status = -1;
  waitpid(process, &status, 0);
  return status;
}

class Store : public testing::ScratchTest {
 protected:
  [[nodiscard]] Path file() const { return path("cache.json"); }

  testing::Warnings warnings;
};

TEST_F(Store, ReadsAndWritesVersion1) {
  EXPECT_EQ(find_in(TuningStore::of(TuningCache::from_bytes(version_1_sample))), some_choices);
  TuningStore(path("new/folder/cache.json")).record(some_key, some_choices);
  EXPECT_EQ(read("new/folder/cache.json"), version_1_sample);
  EXPECT_THAT(warnings.take(), IsEmpty());
}

TEST_F(Store, AnyEntriesSurviveBytes) {
  std::mt19937 random(11);
  const auto text = [&] {
    std::string result = "é";
    for (auto length = random() % 12; length > 0; --length) result += static_cast<char>(random() % 128);
    return result;
  };
  for (int round = 0; round < 50; ++round) {
    CacheEntries entries;
    for (auto count = random() % 20; count > 0; --count) {
      const auto last = static_cast<std::int64_t>(1 + random() % 65536);
      entries[{text(), std::to_string(random() % 2)}][last] = {1 + last / 2, text(), last * 1'000'000'007,
                                                               last % 3};
    }
    ASSERT_EQ(parse_cache(format_cache(entries), "bytes"), entries);
  }
}

TEST_F(Store, NoCutOrChangedByteGivesAnotherChoice) {
  const auto expect_whole_or_warning = [&](const std::string& bytes) {
    const CacheEntries entries = TuningStore::of(TuningCache::from_bytes(bytes)).entries();
    const CacheEntries whole{{some_key, some_choices}};
    ASSERT_EQ(entries, warnings.take().empty() ? whole : CacheEntries()) << bytes;
  };
  for (std::size_t place = 0; place < version_1_sample.size(); ++place) {
    std::string bytes(version_1_sample);
    expect_whole_or_warning(bytes.substr(0, place));
    for (const int bit : {1, 2, 32, 128}) {
      bytes[place] = static_cast<char>(version_1_sample[place] ^ bit);
      expect_whole_or_warning(bytes);
    }
  }
}

TEST_F(Store, ADamagedEntryCostsOnlyItself) {
  std::string bytes =
      format_cache({{{"other", "environment"}, {{2, {2, "two", 1, 1}}}}, {some_key, some_choices}});
  bytes.replace(bytes.find("two"), 3, "too");
  const TuningCache cache = TuningCache::from_bytes(bytes);
  EXPECT_EQ(cache.to_bytes(), version_1_sample);
  EXPECT_THAT(warnings.take(), ElementsAre(HasSubstr("does not match its checksum")));
}

TEST_F(Store, ADamagedFileIsReportedAndReplaced) {
  for (const std::string& damaged : {std::string(version_1_sample.substr(0, 150)),
                                     std::string(version_1_sample.substr(0, 5)), std::string()}) {
    write("cache.json", damaged);
    TuningStore(file()).record(some_key, some_choices);
    EXPECT_THAT(warnings.take(), ElementsAre(HasSubstr("ignoring the tuning cache")));
    EXPECT_EQ(read("cache.json"), version_1_sample);
  }
}

TEST_F(Store, AnyOtherFileIsLeftAlone) {
  const std::pair<std::string, std::string> files[] = {
      {"my notes", "is not a tuning cache"},
      {R"({"hidden_size": 64})", "is not a tuning cache"},
      {R"({"format": "garfish-tuning", "version": "2.0"})", "is not a tuning cache"},
      {R"({"format": "garfish-tuning", "version": 2, "entr)", "is not a tuning cache"},
      {R"({"tool": "garfish-tuning", // a comment)", "is not a tuning cache"},
      {std::string(300, '\0'), "is not a tuning cache"},
      {R"({"format": "garfish-tuning", "version": 2})", "is in version 2"},
      {std::string(max_cache_bytes + 1, '\0'), "longer than the limit"}};
  for (const auto& [contents, reason] : files) {
    write("cache.json", contents);
    TuningStore store(file());
    store.record(some_key, some_choices);
    EXPECT_EQ(find_in(store), some_choices);
    EXPECT_TRUE(read("cache.json") == contents);
    EXPECT_THAT(listing(), ElementsAre("cache.json"));
    EXPECT_THAT(warnings.take(), ElementsAre(HasSubstr(reason), HasSubstr("tuning is not saved")));
  }
}

TEST_F(Store, AFileThatCannotBeWrittenCostsAWarning) {
  write("read-only.json", format_cache({}));
  permissions(path("read-only.json"), std::filesystem::perms::owner_read);
  ASSERT_EQ(mkfifo(path("pipe").c_str(), 0600), 0);
  for (const Path& unusable : {path("read-only.json"), path("read-only.json/cache.json"), path("pipe")}) {
    TuningStore store(unusable);
    EXPECT_FALSE(store.record(some_key, some_choices));
    EXPECT_EQ(find_in(store), some_choices);
    EXPECT_THAT(warnings.take(), ::testing::Contains(HasSubstr("tuning is not saved"))) << unusable;
  }
  EXPECT_EQ(read("read-only.json"), format_cache({}));
}

TEST_F(Store, WhatIsOnlyInMemoryIsNotCalledSaved) {
  write("cache.json", format_cache({}));
  permissions(file(), std::filesystem::perms::owner_read);
  TuningStore store(file());
  EXPECT_FALSE(store.record(some_key, some_choices));
  EXPECT_FALSE(store.record(some_key, {}));
  permissions(file(), std::filesystem::perms::owner_all);
  EXPECT_TRUE(store.record(some_key, {}));
  EXPECT_EQ(read_cache_file(file()), (CacheEntries{{some_key, some_choices}}));
}

TEST_F(Store, EntriesForOtherHardwareAreReportedOnceAndKept) {
  write("cache.json", version_1_sample);
  const TuningKey here{some_key.problem, "another GPU"};
  TuningStore store(file());
  EXPECT_THAT(find_in(store, here), IsEmpty());
  EXPECT_THAT(find_in(store, here), IsEmpty());
  EXPECT_THAT(warnings.take(), ElementsAre("ignoring tuning for 'environment', since this is 'another GPU'"));
  store.record(here, some_choices);
  EXPECT_EQ(read_cache_file(file()), (CacheEntries{{here, some_choices}, {some_key, some_choices}}));
}

TEST_F(Store, AFolderHoldsTheCache) {
  TuningStore(path("new/")).record(some_key, some_choices);
  EXPECT_EQ(find_in(TuningStore(path("new"))), some_choices);
  EXPECT_EQ(read("new/tuning.json"), version_1_sample);
}

TEST_F(Store, WritesGoThroughALinkAndKeepTheMode) {
  create_symlink(file(), path("link"));
  write("cache.json", format_cache({}));
  permissions(file(), std::filesystem::perms{0640});
  TuningStore(path("link")).record(some_key, some_choices);
  EXPECT_EQ(status(file()).permissions(), std::filesystem::perms{0640});
  EXPECT_EQ(read("cache.json"), version_1_sample);
}

TEST_F(Store, EightProcessesWritingAtOnceLoseNothing) {
  constexpr int rounds = 10;
  std::vector<pid_t> processes;
  processes.reserve(8);
  for (int writer = 0; writer < 8; ++writer) {
    processes.push_back(start_process([&] {
      TuningStore store(file());
      for (int round = 0; round < rounds; ++round) {
        store.record({concat(writer, " ", round), "environment"}, some_choices);
        store.record(some_key, {{1 + writer * rounds + round, {1, "shared", 1, 1}}});
      }
    }));
  }
  for (const pid_t process : processes) EXPECT_EQ(status_of(process), 0);
  const CacheEntries entries = read_cache_file(file());
  EXPECT_EQ(entries.size(), 8U * rounds + 1);
  EXPECT_EQ(entries.at(some_key).size(), 8U * rounds);
}

TEST_F(Store, AWriterKilledInTheMiddleOfItsBytesLeavesTheOldFile) {
  write("cache.json", version_1_sample);
  const int status = status_of(start_process([&] {
    const rlimit hundred_bytes{100, 100};
    setrlimit(RLIMIT_FSIZE, &hundred_bytes);
    std::signal(SIGXFSZ, [](int) { std::raise(SIGKILL); });
    TuningStore(file()).record({"lost", "environment"}, some_choices);
  }));
  ASSERT_EQ(WTERMSIG(status), SIGKILL);
  EXPECT_EQ(read("cache.json"), version_1_sample);
  EXPECT_THAT(listing(), ElementsAre("cache.json", "cache.json.lock"));
  TuningStore(file()).record({"next", "environment"}, some_choices);
  EXPECT_EQ(read_cache_file(file()).size(), 2U);
}

TEST_F(Store, AWriterKilledAtAnyMomentLeavesAWholeFile) {
  write("cache.json", version_1_sample);
  for (int round = 0; round < 20; ++round) {
    const pid_t writer = start_process([&] {
      TuningStore store(file());
      for (int index = 0;; ++index) store.record({concat(index), "environment"}, some_choices);
    });
    std::this_thread::sleep_for(std::chrono::microseconds(700 * round));
    kill(writer, SIGKILL);
    status_of(writer);
    ASSERT_EQ(find_in(TuningStore(file())), some_choices);
  }
  EXPECT_THAT(warnings.take(), IsEmpty());
}

}  // namespace
}  // namespace garfish::detail
