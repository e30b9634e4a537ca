// What threads may share, on the CPU. These cases are written for ThreadSanitizer; without it they only see a
// race that changes a result.

#include <gmock/gmock.h>

#include <atomic>
#include <latch>
#include <thread>

#include "garfish/tuning.hpp"
#include "support/layers.hpp"
#include "support/scratch.hpp"
#include "tuning/store.hpp"

namespace garfish::testing {
namespace {

constexpr int thread_count = 4;

void on_each_thread(const std::function<void(int thread)>& work) {
  std::latch start(thread_count);
  std::array<std::jthread, thread_count> threads;
  for (int thread = 0; thread < thread_count; ++thread) {
    threads[thread] = std::jthread([&, thread] {
      start.arrive_and_wait();
      work(thread);
    });
  }
}

class Threads : public ScratchTest {
 public:
  Threads() { set_cpu_threads(3); }
  ~Threads() override {
    set_cpu_threads(0);
    set_warning_handler({});
  }
};

TEST_F(Threads, ShareALayerFromItsFirstCall) {
  for (const LayerSpec& spec :
       {LayerSpec{.scheme = {}, .outputs = 96, .inputs = 256, .has_pre_scale = true},
        float_schemes(96, 256).front(), float_schemes(96, 256).back(), dense_schemes(96, 256).back()}) {
    const Weights weights = random_weights(spec);
    const Linear layer(weights, spec.activation_dtype, Device::cpu());
    on_each_thread([&](int thread) {
      const std::int64_t tokens = 1 + 11 * thread;
      EXPECT_TRUE(passed(verify(layer, weights, tokens))) << spec.description();
      for (const Tactic& tactic : layer.tactics(tokens))
        EXPECT_TRUE(passed(verify(layer.with_tactic(tactic), layer.weights(), tokens))) << spec.description();
    });
  }
}

TEST_F(Threads, TuneIntoOneCacheAndMakeLayersFromIt) {
  const LinearOptions options{.cache = TuningCache::open(path("cache.json"))};
  const auto spec_of = [](int thread) {
    return LayerSpec{.scheme = {}, .outputs = 16 + 16 * (thread / 2), .inputs = 128};
  };
  const auto is_tuned = [&](int thread, const TuningCache& cache) {
    return Linear(random_weights(spec_of(thread)), DType::bf16, Device::cpu(), {.cache = cache}).is_tuned(1);
  };
  on_each_thread([&](int thread) {
    EXPECT_TRUE(tune(spec_of(thread), Device::cpu(), options, {.max_tokens = 1, .budget_seconds = 60}).saved);
    EXPECT_TRUE(is_tuned(thread, options.cache));
    EXPECT_TRUE(is_tuned(thread, TuningCache::from_bytes(options.cache.to_bytes())));
    EXPECT_TRUE(is_tuned(thread, TuningCache::open(path("cache.json"))));
  });
}

TEST_F(Threads, WriteOneFileThroughTwoCachesAndLoseNothing) {
  constexpr int rounds = 10;
  const std::array caches{TuningCache::open(path("cache.json")), TuningCache::open(path("cache.json"))};
  const detail::Choices choices{{1, {1, "tactic", 1, 1}}};
  on_each_thread([&](int thread) {
    detail::TuningStore& store = detail::TuningStore::of(caches[thread % 2]);
    for (int round = 0; round < rounds; ++round) {
      const std::string problem = detail::concat(thread, " ", round);
      EXPECT_TRUE(store.record({problem, "here"}, choices));
      EXPECT_EQ(store.find(problem, [] { return "here"; }), choices);
      EXPECT_THAT(store.find(problem, [] { return "elsewhere"; }), ::testing::IsEmpty());
    }
  });
  EXPECT_EQ(detail::TuningStore(path("cache.json")).entries().size(), thread_count * rounds);
}

TEST_F(Threads, FindTheSameCacheOfTheUsers) {
  std::array<const detail::TuningStore*, thread_count> stores{};
  on_each_thread([&](int thread) { stores[thread] = &detail::TuningStore::of({}); });
  EXPECT_THAT(stores, ::testing::Each(stores[0]));
}

TEST_F(Threads, WarnWhileTheHandlerIsReplaced) {
  constexpr int rounds = 50;
  std::atomic<int> warnings = 0;
  on_each_thread([&](int /*thread*/) {
    for (int round = 0; round < rounds; ++round) {
      set_warning_handler([&](std::string_view /*message*/) { ++warnings; });
      TuningCache::from_bytes("damaged");
    }
  });
  EXPECT_EQ(warnings, thread_count * rounds);
}

}  // namespace
}  // namespace garfish::testing
