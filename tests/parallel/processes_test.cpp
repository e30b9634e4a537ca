// Ranks as two processes, which are this program again.

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <optional>

#include "garfish/shard.hpp"
#include "parallel/ranks.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"
#include "support/scratch.hpp"

#if GARFISH_WITH_CUDA
#include "cuda/streams.hpp"
#endif

namespace garfish::testing {
namespace {

// NOLINTNEXTLINE(misc-multiple-inheritance): GoogleTest has no other way to give a fixture parameters.
class Processes : public ScratchTest, public ::testing::WithParamInterface<Transport> {
 protected:
  void SetUp() override {
    if (GetParam() != Transport::all_gather) need_gpu();
    if (IsSkipped() || HasFailure()) return;
    if (GetParam() == Transport::nccl && !components().back().available)
      GTEST_SKIP() << components().back().detail;
    if (own_rank() == nullptr) ScratchTest::SetUp();
  }

  /// Rank 1 is to end by killing itself.
  void on_processes(const std::function<void(const Rank&)>& body) const {
    if (own_rank() != nullptr) {
      alarm(100);
      const Group group = Group::in_directory(std::getenv("GARFISH_TEST_FOLDER"), std::stoi(own_rank()), 2);
      body(Rank(group, group, GetParam() == Transport::all_gather ? Device::cpu() : Device::cuda()));
      return;
    }
    std::array<int, 2> statuses{};
    const std::array children{spawn(0), spawn(1)};
    for (const int rank : {0, 1}) waitpid(children[rank], &statuses[rank], 0);
    EXPECT_EQ(statuses[0], 0);
    EXPECT_TRUE(WIFSIGNALED(statuses[1]) && WTERMSIG(statuses[1]) == SIGKILL) << statuses[1];
  }

 private:
  static const char* own_rank() { return std::getenv("GARFISH_TEST_RANK"); }

  [[nodiscard]] pid_t spawn(int rank) const {
    const auto* test = ::testing::UnitTest::GetInstance()->current_test_info();
    // NCCL takes two ranks on one GPU only if they seem to be on two nodes. These stay on the loopback.
    std::vector<std::string> words{
        "env",
        "GARFISH_TEST_RANK=" + std::to_string(rank),
        "GARFISH_TEST_FOLDER=" + path().native(),
        "NCCL_HOSTID=rank-" + std::to_string(rank),
        "NCCL_SOCKET_IFNAME=lo",
        "NCCL_IB_DISABLE=1",
        "NCCL_NET_PLUGIN=none",
        "NCCL_RAS_ENABLE=0",
        std::filesystem::read_symlink("/proc/self/exe"),
        "--gtest_brief=1",
        detail::concat("--gtest_filter=", test->test_suite_name(), ".", test->name())};
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    pid_t child = 0;
    if (posix_spawnp(&child, "env", nullptr, nullptr, arguments.data(), environ) != 0)
      throw std::runtime_error("cannot start a rank");
    return child;
  }
};

INSTANTIATE_TEST_SUITE_P(, Processes,
                         ::testing::Values(Transport::all_gather, Transport::peer_memory, Transport::nccl),
                         [](const auto& instance) -> std::string {
                           if (instance.param == Transport::all_gather) return "Cpu";
                           return instance.param == Transport::peer_memory ? "GpuIpc" : "GpuNcclLong";
                         });

/// On a GPU, through a graph: the host then never sees the call that fails.
std::function<void(Stream)> recorded([[maybe_unused]] Device device,
                                     const std::function<void(Stream)>& enqueue) {
#if GARFISH_WITH_CUDA
  if (device.is_cuda())
    return [graph = std::make_shared<Graph>(enqueue)](Stream stream) { graph->launch(stream); };
#endif
  return enqueue;
}

/// With two ranks, NCCL too rounds only once.
void expect_sums(const Rank& rank, const Communicator& communicator, const ShardCall& call) {
  const std::int64_t tokens = call.trial.x().rows;
  const Tensor fused(DType::bf16, tokens, 64, rank.device());
  const Tensor strided(DType::bf16, tokens, 3 * 64, rank.device());
  const auto enqueue = [&](Stream stream) {
    call.enqueue(communicator, strided.columns(0, 64), stream);
    convert(call.trial.y(), strided.columns(64, 64), stream);
    communicator.all_reduce(strided.columns(64, 64), strided.columns(128, 64), stream);
  };
  rank.together([&](Stream stream) { call.enqueue(communicator, fused.view(), stream); });
  rank.together(recorded(rank.device(), enqueue));
  communicator.check();
  for (const Matrix& y : {fused.view(), strided.columns(0, 64), strided.columns(128, 64)})
    EXPECT_TRUE(are_identical(values_of(y), call.expected)) << tokens << " rows";
}

void outlive_other_rank(const Rank& rank, const Communicator& communicator, const ShardCall& call) {
  const Tensor y(DType::bf16, call.trial.x().rows, 64, constant(1), rank.device());
  const auto enqueue =
      recorded(rank.device(), [&](Stream stream) { call.enqueue(communicator, y.view(), stream); });
  rank.together(enqueue);
  if (rank.index() == 1) std::raise(::testing::Test::HasFailure() ? SIGTERM : SIGKILL);
  EXPECT_THAT(
      [&] {
        for (int replay = 0; replay < 3; ++replay) enqueue(nullptr);
        synchronize(rank.device());
        communicator.check();
      },
      refuses(ErrorCode::communication, ""));
  EXPECT_TRUE(is_all_nan(y.view()));
  EXPECT_THAT([&] { call.enqueue(communicator, y.view(), nullptr); },
              refuses(ErrorCode::communication, "the communicator has failed"));
}

/// Ranks end their communicators in turn, each while the other is still using its own.
void expect_memory_back([[maybe_unused]] const Rank& rank) {
#if GARFISH_WITH_CUDA
  const auto free_bytes = [&] {
    std::size_t free = 0;
    std::size_t total = 0;
    rank.together([](Stream /*stream*/) {});
    detail::gpu::check(cudaMemGetInfo(&free, &total), "query the GPU");
    rank.wait_for_all();
    return static_cast<std::int64_t>(free);
  };
  constexpr std::int64_t mailbox_bytes = std::int64_t{256} << 20;
  static_cast<void>(rank.connect(1, 64));
  const std::int64_t before = free_bytes();
  for (const int first : {0, 1}) {
    std::optional communicator(rank.connect(4096, 8192));
    if (rank.index() == first) communicator.reset();
    rank.wait_for_all();
  }
  static_cast<void>(rank.connect(1, 64));
  EXPECT_LT(before - free_bytes(), mailbox_bytes / 2);
#endif
}

/// NCCL launches from another thread, whose default stream is not this one's. It also ends in good order
/// here.
void expect_sum_on_own_default_stream([[maybe_unused]] const Rank& rank,
                                      [[maybe_unused]] const CommunicatorOptions& options) {
#if GARFISH_WITH_CUDA
  const Communicator communicator = rank.connect(64, 64, options);
  const Tensor x = Tensor::random(DType::bf16, 64, 64, rank.device());
  const Tensor y(DType::bf16, 64, 64, rank.device());
  const std::vector<float> expected = rank.sum_of(x.view());
  communicator.all_reduce(x.view(), y.view(), cudaStreamPerThread);
  convert(y.view(), x.view(), cudaStreamPerThread);
  communicator.wait(cudaStreamPerThread);
  EXPECT_TRUE(are_identical(values_of(x.view()), expected));
#endif
}

TEST_P(Processes, SumAndOutliveOneThatIsKilled) {
  on_processes([](const Rank& rank) {
    const Weights part =
        shard(random_weights({Scheme::parse("w4a8"), 64, 512}), Axis::inputs, rank.index(), 2);
    const Linear layer(part, DType::bf16, rank.device());
    const bool peer_memory = GetParam() != Transport::nccl || rank.index() == 0;
    if (GetParam() == Transport::peer_memory) expect_memory_back(rank);
    if (GetParam() == Transport::nccl) expect_sum_on_own_default_stream(rank, {.peer_memory = peer_memory});
    {
      const Communicator communicator = rank.connect(
          1100, 64,
          {.timeout_seconds = GetParam() == Transport::peer_memory ? 1.0 : 3.0, .peer_memory = peer_memory});
      ASSERT_EQ(communicator.transport(), GetParam()) << communicator.description();
      if (GetParam() == Transport::nccl) {
        EXPECT_EQ(communicator.description(), "NCCL; not peer memory: on rank 1, it is switched off");
      }
      for (const std::int64_t tokens : {1, 1100})
        expect_sums(rank, communicator, {rank, part, layer, tokens, true});
      outlive_other_rank(rank, communicator, {rank, part, layer, 8});
    }
    EXPECT_TRUE(passed(verify(layer, part, 8)));
  });
}

}  // namespace
}  // namespace garfish::testing
