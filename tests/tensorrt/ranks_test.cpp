// GemmAllReduce over several ranks. On one GPU they need partitions, which only the library's insides make.

#include "parallel/ranks.hpp"

#include <algorithm>
#include <deque>
#include <functional>
#include <mutex>

#include "tensorrt/all_reduce_layer.hpp"

namespace garfish::tensorrt::testing {
namespace {

using garfish::testing::Rank;

constexpr int ranks = 3;
constexpr std::int64_t most_tokens = AllReduceLayer::most_tokens;

std::vector<float> expected_sum(OperandTypes types) {
  const AllReduceLayer first(types, Device::cpu(), {0});
  std::vector<float> sum = first.expected(most_tokens);
  for (int rank = 1; rank < ranks; ++rank) {
    const std::vector<float> part = AllReduceLayer(types, Device::cpu(), {0}, rank).expected(most_tokens);
    std::ranges::transform(sum, part, sum.begin(), std::plus());
  }
  return first.rounded(sum);
}

/// Ranks that are threads on one device take turns in its place in the registry.
Context attach(const Node& node, const Communicator& communicator) {
  static std::mutex registering;
  const Engine engine = build(node, {most_tokens});
  const std::scoped_lock lock(registering);
  const Registration registration({2, 7, 4}, communicator);
  return {node, engine};
}

class TensorRtRanks : public garfish::testing::DeviceTest {};
GARFISH_ON_EACH_DEVICE(TensorRtRanks);

TEST_P(TensorRtRanks, LayersOfEveryTypeShareOneCommunicator) {
  const std::vector<std::int32_t> group{7, 2, 4};
  std::vector<std::vector<float>> sums(all_reduce_types.size());
  std::ranges::transform(all_reduce_types, sums.begin(), expected_sum);
  garfish::testing::on_ranks(device(), ranks, [&](const Rank& rank) {
    const Communicator communicator = rank.connect(most_tokens, AllReduceLayer::outputs);
    std::deque<AllReduceLayer> layers;
    std::deque<Context> contexts;
    for (const OperandTypes types : all_reduce_types) {
      Node& node = layers.emplace_back(types, rank.device(), group, rank.index()).node;
      contexts.push_back(attach(node.set("constant_weights", rank.index() / 2), communicator));
    }
    for (const std::int64_t tokens : {most_tokens, std::int64_t{3}}) {
      for (std::size_t index = 0; index < layers.size(); ++index) layers[index].bind(contexts[index], tokens);
      rank.together([&](Stream stream) {
        for (Context& context : contexts) context.enqueue(stream);
      });
      communicator.check();
      for (std::size_t index = 0; index < layers.size(); ++index) {
        const std::vector expected(sums[index].begin(),
                                   sums[index].begin() + tokens * AllReduceLayer::outputs);
        EXPECT_EQ(floats_of(layers[index].d(tokens)), expected)
            << "layer " << index << ", " << tokens << " tokens";
      }
    }
  });
}

}  // namespace
}  // namespace garfish::tensorrt::testing
