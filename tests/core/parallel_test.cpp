#include "core/parallel.hpp"

#include <gmock/gmock.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "garfish/device.hpp"
#include "garfish/error.hpp"

namespace garfish::detail {
namespace {

class ParallelFor : public ::testing::Test {
 protected:
  void SetUp() override { set_cpu_threads(4); }
  void TearDown() override { set_cpu_threads(0); }
};

bool covers_once(std::int64_t count, std::int64_t grain) {
  std::vector<int> visits(count);
  parallel_for(count, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t index = begin; index < end; ++index) visits[index] += begin % grain == 0 ? 1 : 2;
  });
  return visits == std::vector(count, 1);
}

/// Each range waits until `expected` threads have one, so the count does not depend on the scheduler.
std::size_t count_threads(std::size_t expected) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 20s;
  std::mutex mutex;
  std::set<std::thread::id> threads;
  const auto join = [&] {
    const std::scoped_lock lock(mutex);
    threads.insert(std::this_thread::get_id());
    return threads.size();
  };
  parallel_for(1000, 1, [&](std::int64_t, std::int64_t) {
    do {
      std::this_thread::sleep_for(100us);
    } while (join() < expected && std::chrono::steady_clock::now() < deadline);
  });
  return threads.size();
}

TEST_F(ParallelFor, CoversEveryIndexOnce) {
  for (const std::int64_t count : {0, 1, 2, 7, 64, 1001, 100'000}) {
    for (const std::int64_t grain : {1, 3, 64, 5000})
      EXPECT_TRUE(covers_once(count, grain)) << count << " by " << grain;
  }
}

TEST_F(ParallelFor, UsesAsManyThreadsAsAskedFor) {
  for (const int threads : {4, 1, 6, 2}) {
    set_cpu_threads(threads);
    EXPECT_EQ(cpu_threads(), threads);
    EXPECT_EQ(count_threads(threads), threads);
  }
}

TEST_F(ParallelFor, WakesThreadsThatHaveGoneToSleep) {
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  EXPECT_EQ(count_threads(4), 4);
}

TEST_F(ParallelFor, CanBeNested) {
  std::atomic<int> successes = 0;
  parallel_for(50, 1, [&](std::int64_t begin, std::int64_t end) {
    for (; begin < end; ++begin) successes += covers_once(100, 1) ? 1 : 0;
  });
  EXPECT_EQ(successes, 50);
}

TEST_F(ParallelFor, ServesConcurrentCallersWhileItIsResized) {
  std::atomic<int> successes = 0;
  std::vector<std::thread> callers(3);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int round = 0; round < 500; ++round) successes += covers_once(200, 1) ? 1 : 0;
    });
  }
  for (int round = 0; round < 200; ++round) set_cpu_threads(1 + round % 5);
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(successes, 1500);
}

TEST_F(ParallelFor, WorksInAChildForkedWhileThePoolIsBusy) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer cannot start threads in a forked child";
#endif
  std::atomic<bool> stop = false;
  std::thread busy([&] {
    while (!stop) covers_once(1000, 1);
  });
  for (int round = 0; round < 5; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      const bool works_alone = covers_once(1000, 1);
      start_cpu_threads();
      _exit(works_alone && count_threads(4) == 4 ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  stop = true;
  busy.join();
}

TEST_F(ParallelFor, RoundsToNearestWhateverTheCallerDoes) {
  std::atomic<int> other_modes = 0;
  std::fesetround(FE_UPWARD);
  set_cpu_threads(8);
  parallel_for(1000, 1,
               [&](std::int64_t, std::int64_t) { other_modes += std::fegetround() == FE_TONEAREST ? 0 : 1; });
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(other_modes, 0);
}

TEST(CpuThreads, FollowTheAffinityByDefault) {
  std::thread([] {
    cpu_set_t one_core{};
    CPU_SET(sched_getcpu(), &one_core);
    ASSERT_EQ(sched_setaffinity(0, sizeof one_core, &one_core), 0);
    EXPECT_EQ(cpu_threads(), 1);
  }).join();
}

TEST(CpuThreads, RefuseAnAbsurdCount) {
  EXPECT_THROW(set_cpu_threads(-1), Error);
  EXPECT_THROW(set_cpu_threads(1'000'000), Error);
  EXPECT_GE(cpu_threads(), 1);
}

}  // namespace
}  // namespace garfish::detail
