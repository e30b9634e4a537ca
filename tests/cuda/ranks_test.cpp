// Ranks on partitions of a GPU: graphs, and the choice of a transport.

#include "parallel/ranks.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <mutex>
#include <numeric>
#include <random>
#include <thread>

#include "garfish/shard.hpp"
#include "parallel/placement.hpp"
#include "streams.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"
#include "support/scratch.hpp"

namespace garfish::testing {
namespace {

using detail::gpu::check;

class GpuRanks : public GpuTest {};

constexpr std::int64_t outputs = 272;
constexpr std::int64_t most_tokens = 66;

/// No other thread may allocate or wait for a stream while one captures.
Graph capture(const Rank& rank, const std::function<void(Stream)>& enqueue) {
  static std::mutex capturing;
  std::optional<Graph> graph;
  rank.together([&](Stream /*stream*/) {
    {
      const std::scoped_lock lock(capturing);
      const detail::gpu::DeviceScope scope(rank.device().index());
      graph.emplace(enqueue);
    }
    rank.wait_for_all();
  });
  return std::move(*graph);
}

/// Graphs of one or two calls, of several types and sizes, each with outputs of its own.
class Replays {
 public:
  Replays(const Rank& rank, const std::vector<LayerSpec>& specs, const std::vector<Weights>& wholes)
      : rank_(rank),
        communicator_(rank.connect(most_tokens, outputs, {.timeout_seconds = 5})),
        results_(poisoned_buffer(specs.size() * outputs * 2 * 128, rank.device())) {
    for (std::size_t index = 0; index < specs.size(); ++index) {
      const Weights part = shard(wholes[index], Axis::inputs, rank.index(), communicator_.ranks());
      const Linear layer(part, specs[index].activation_dtype, rank.device());
      for (const std::int64_t tokens : {std::int64_t{1}, std::int64_t{4}, std::int64_t{17}, most_tokens})
        add_graph(calls_.emplace_back(rank, part, layer, tokens), tokens == 4 || tokens == 17);
    }
  }

  /// All ranks take the graphs in one random order, and each dawdles at random.
  void run(int replays) const {
    std::mt19937 shared(1);
    std::mt19937 own(2 + rank_.index());
    std::vector<std::size_t> order(graphs_.size());
    std::iota(order.begin(), order.end(), 0);
    std::vector<std::uint16_t> results(expected_.size());
    const std::size_t size = results.size() * sizeof(results[0]);
    const Tensor ballast(DType::bf16, 1, 1 << 16, rank_.device());
    int wrong_rounds = 0;
    rank_.together([&](Stream stream) {
      for (int done = 0; done < replays; done += static_cast<int>(order.size())) {
        std::ranges::shuffle(order, shared);
        check(cudaMemsetAsync(results_.data(), 0xFF, size, stream), "poison");
        for (const std::size_t index : order) {
          if (own() % 4 == 0)
            fill_random(ballast.columns(0, 1 + static_cast<int>(own() % (1 << 16))), 1, 1, stream);
          if (own() % 256 == 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
          graphs_[index].launch(stream);
        }
        synchronize(rank_.device(), stream);
        copy(results.data(), Device::cpu(), results_.data(), rank_.device(), size, stream);
        wrong_rounds += std::memcmp(results.data(), expected_.data(), size) != 0 ? 1 : 0;
      }
    });
    communicator_.check();
    EXPECT_EQ(wrong_rounds, 0) << "rank " << rank_.index() << " of " << communicator_.ranks();
  }

 private:
  Matrix add_result(const ShardCall& call) {
    Matrix y = call.trial.y();
    y.data = results_.data() + expected_.size() * sizeof(expected_[0]);
    for (const float value : call.expected) detail::store_float(&expected_.emplace_back(), y.dtype, 0, value);
    return y;
  }

  void add_graph(const ShardCall& call, bool with_plain_sum) {
    const Matrix fused = add_result(call);
    const Matrix plain = with_plain_sum ? add_result(call) : Matrix();
    graphs_.push_back(capture(rank_, [&](Stream stream) {
      if (with_plain_sum) communicator_.all_reduce(call.trial.y(), plain, stream);
      call.enqueue(communicator_, fused, stream);
    }));
  }

  const Rank& rank_;
  Communicator communicator_;
  Buffer results_;
  std::vector<std::uint16_t> expected_;
  std::deque<ShardCall> calls_;
  std::vector<Graph> graphs_;
};

void expect_right_replays(int ranks, const std::vector<LayerSpec>& specs, int replays) {
  std::vector<Weights> wholes(specs.size());
  std::ranges::transform(specs, wholes.begin(), [](const LayerSpec& spec) { return random_weights(spec); });
  on_ranks(Device::cuda(), ranks, [&](const Rank& rank) { Replays(rank, specs, wholes).run(replays); });
}

TEST_F(GpuRanks, GraphsReplayWithSkewBetweenRanks) {
  for (const int ranks : {2, 8}) expect_right_replays(ranks, {{{}, outputs, 1024}}, 1000);
}

/// So many calls also take the epoch in a signature all the way round.
TEST_F(GpuRanks, LongAHundredThousandReplaysOfEachCountOfRanks) {
  for (const int ranks : {2, 4, 8}) expect_right_replays(ranks, operand_types(outputs, 1024), 100'000);
}

/// Each block of the product has many patches, and the few blocks that sum have enough to draw tickets for.
TEST_F(GpuRanks, AProductOfManyRoundsIsSummedWhileItRuns) {
  constexpr std::int64_t tokens = 1100;
  const Weights whole = random_weights({{}, 2064, 512});
  on_ranks(Device::cuda(), 4, [&](const Rank& rank) {
    const Communicator communicator =
        rank.connect(tokens, whole.outputs(), {.timeout_seconds = 0.5, .multiprocessors = 8});
    const Weights part = shard(whole, Axis::inputs, rank.index(), 4);
    const ShardCall call(rank, part, {part, DType::bf16, rank.device()}, tokens);
    const Tensor y(DType::bf16, 2 * tokens, whole.outputs(), rank.device());
    const auto enqueue = [&](Stream stream) {
      for (const int half : {0, 1}) call.enqueue(communicator, row_block(y, half, tokens), stream);
    };
    rank.together(enqueue);
    for (const int half : {0, 1})
      EXPECT_TRUE(are_identical(values_of(row_block(y, half, tokens)), call.expected));

    const Graph graph = capture(rank, enqueue);
    rank.together([&](Stream stream) {
      if (rank.index() != 2) graph.launch(stream);
    });
    EXPECT_EQ(is_all_nan(y.view()), rank.index() != 2);
  });
}

/// A product that waited on every multiprocessor for the sum before it would keep the other rank from
/// running.
TEST_F(GpuRanks, RanksCanShareAContext) {
  const Weights whole = random_weights({{}, 4096, 1024});
  const std::vector<Group> groups = Group::of_threads(2);
  detail::Placement(Device::cpu(), 2).run([&](const Group& side, Device /*device*/) {
    const Rank rank(groups[side.rank], side, Device::cuda());
    const Communicator communicator = rank.connect(130, whole.outputs(), {.timeout_seconds = 2});
    const Weights part = shard(whole, Axis::inputs, rank.index(), 2);
    for (const std::int64_t tokens : {1, 130}) {
      const ShardCall call(rank, part, {part, DType::bf16, rank.device()}, tokens);
      const Tensor y(DType::bf16, tokens, whole.outputs(), rank.device());
      rank.together([&](Stream stream) {
        std::this_thread::sleep_for(std::chrono::milliseconds(20 * rank.index()));
        for (int repeat = 0; repeat < 8; ++repeat) call.enqueue(communicator, y.view(), stream);
      });
      communicator.check();
      EXPECT_TRUE(are_identical(values_of(y.view()), call.expected));
    }
  });
}

/// PyTorch's expandable segments are such memory. It has no IPC handle, so no peer could reach it.
TEST_F(GpuRanks, GraphsSumInMemoryThatTheCallerMapped) {
  const Weights whole = random_weights({{}, 4096, 256});
  on_ranks(Device::cuda(), 2, [&](const Rank& rank) {
    const Communicator communicator = rank.connect(8, 4096);
    const Weights part = shard(whole, Axis::inputs, rank.index(), 2);
    const ShardCall call(rank, part, {part, DType::bf16, rank.device()}, 8);
    const MappedPage fused_page(rank.device());
    const MappedPage plain_page(rank.device());
    const Matrix fused(fused_page.data(), DType::bf16, {8, 4096}, rank.device());
    const Matrix plain(plain_page.data(), DType::bf16, {8, 4096}, rank.device());
    const Graph graph = capture(rank, [&](Stream stream) {
      call.enqueue(communicator, fused, stream);
      call.layer.forward(call.trial.x(), plain, call.workspace.bytes(), stream, call.options);
      communicator.all_reduce(plain, plain, stream);
    });
    for (int replay = 0; replay < 2; ++replay) rank.together([&](Stream stream) { graph.launch(stream); });
    EXPECT_TRUE(are_identical(values_of(fused), call.expected));
    EXPECT_TRUE(are_identical(values_of(plain), call.expected));
  });
}

/// Its later calls do not wait, so they would overwrite what the other rank has yet to read.
TEST_F(GpuRanks, ARankThatHasFailedSendsNoMore) {
  on_ranks(Device::cuda(), 2, [](const Rank& rank) {
    const Communicator communicator = rank.connect(8, 64, {.timeout_seconds = 0.2});
    const Weights part = shard(random_weights({{}, 64, 512}), Axis::inputs, rank.index(), 2);
    const ShardCall call(rank, part, {part, DType::bf16, rank.device()}, 8);
    const Tensor y(DType::bf16, 8, 64, constant(1), rank.device());
    const Graph graph = capture(rank, [&](Stream stream) { call.enqueue(communicator, y.view(), stream); });
    const auto replay_on = [&](int index) {
      rank.together([&](Stream stream) {
        if (rank.index() == index) graph.launch(stream);
      });
    };
    replay_on(0);
    fill_random(call.trial.x(), 1, rank.index() == 0 ? 2 : 1);
    for (const int index : {0, 0, 1}) replay_on(index);
    if (rank.index() == 1) {
      EXPECT_TRUE(are_identical(values_of(y.view()), call.expected));
    }
    replay_on(1);
    EXPECT_TRUE(is_all_nan(y.view()));
    EXPECT_THAT([&] { communicator.check(); },
                refuses(ErrorCode::communication, "did not answer within 200 ms"));
  });
}

TEST_F(GpuRanks, AllFallBackIfOneHasNoMulticast) {
  on_ranks(Device::cuda(), 2, [](const Rank& rank) {
    const Buffer memory(6 * 8 * (64 + 32), rank.device());
    MulticastWindow window{memory.data(), memory.data(), memory.size()};
    const Communicator communicator =
        rank.connect(8, 64, {.multicast = rank.index() == 1 ? window : MulticastWindow{}});
    EXPECT_EQ(communicator.transport(), Transport::peer_memory);
    EXPECT_EQ(communicator.description(), "peer memory; not multicast: on rank 0, there is no window");
    window.size = 16;
    EXPECT_THAT([&] { return rank.connect(8, 64, {.multicast = window}); },
                refuses(ErrorCode::invalid_argument, "the multicast window has 16 bytes"));
  });
}

}  // namespace
}  // namespace garfish::testing
