// GemmAllReduce over several ranks. On one GPU they need partitions, which only the library's insides make.

#include "parallel/ranks.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <mutex>
#include <string>

#include "tensorrt/all_reduce_layer.hpp"

namespace garfish::tensorrt::testing {
namespace {

using garfish::testing::Rank;

constexpr int ranks = 4;
constexpr std::int64_t most_tokens = AllReduceLayer::most_tokens;
constexpr std::array<std::int64_t, 2> token_counts{most_tokens, 3};

std::vector<float> expected_sum(OperandTypes types) {
  const AllReduceLayer first(types, Device::cpu(), {0});
  std::vector<float> sum = first.expected(most_tokens);
  for (int rank = 1; rank < ranks; ++rank) {
    const std::vector<float> part = AllReduceLayer(types, Device::cpu(), {0}, rank).expected(most_tokens);
    std::ranges::transform(sum, part, sum.begin(), std::plus());
  }
  return first.rounded(sum);
}

/// While one partition waits for another, that one must not copy or load kernels. So a plugin of the
/// builder's loads them, and a call that has no communicator yet packs the weights.
Context prepare(const AllReduceLayer& layer, const Communicator& communicator) {
  const Node& node = layer.node;
  const auto built = create(gemm_all_reduce, node.fields, node.device);
  const auto most = node.shapes_for(most_tokens);
  built->configure(views_of(node.shapes_for(1)), views_of(most));
  const std::size_t workspace_size = built->workspace_size(views_of(most));
  Context timed(node, *built, workspace_size);
  for (const std::int64_t tokens : token_counts) static_cast<void>(layer.result(timed, tokens));

  // Ranks on one device take turns in its place in the registry.
  static std::mutex registering;
  const std::scoped_lock lock(registering);
  const auto loaded = restore(gemm_all_reduce, built->save().fields(), node.device);
  Context early(node, *loaded, workspace_size);
  EXPECT_THAT(error_of([&] { static_cast<void>(layer.result(early, 1)); }),
              ::testing::HasSubstr("no communicator"));
  const Registration registration({2, 7, 5, 4}, communicator);
  return {node, *loaded, workspace_size};
}

class TensorRtRanks : public garfish::testing::DeviceTest {};
GARFISH_ON_EACH_DEVICE(TensorRtRanks);

TEST_P(TensorRtRanks, LayersOfEveryTypeShareOneCommunicator) {
  const std::vector<std::int32_t> group{7, 2, 4, 5};
  std::vector<std::vector<float>> sums(all_reduce_types.size());
  std::ranges::transform(all_reduce_types, sums.begin(), expected_sum);
  garfish::testing::on_ranks(device(), ranks, [&](const Rank& rank) {
    const Communicator communicator = rank.connect(most_tokens, AllReduceLayer::outputs);
    std::deque<AllReduceLayer> layers;
    std::deque<Context> contexts;
    for (const OperandTypes types : all_reduce_types) {
      layers.emplace_back(types, rank.device(), group, rank.index()).node.set("constant_weights", 1);
      contexts.push_back(prepare(layers.back(), communicator));
    }
    for (const std::int64_t tokens : token_counts) {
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

TEST_P(TensorRtRanks, ACallMayHaveNoRowsOnAllRanksButNotOnOne) {
  for (const OperandTypes types : {all_reduce_types.front(), all_reduce_types.back()}) {
    garfish::testing::on_ranks(device(), ranks, [&](const Rank& rank) {
      const Communicator communicator = rank.connect(most_tokens, AllReduceLayer::outputs);
      AllReduceLayer layer(types, rank.device(), {7, 2, 4, 5}, rank.index());
      layer.node.set("constant_weights", 1);
      Context context = prepare(layer, communicator);
      const auto error_with = [&](std::int64_t tokens) {
        std::string error;
        layer.bind(context, tokens);
        rank.together([&](Stream stream) {
          error = error_of([&] {
            context.enqueue(stream);
            synchronize(rank.device(), stream);
            communicator.check();
          });
        });
        return error;
      };
      EXPECT_EQ(error_with(0), "no error");
      EXPECT_THAT(error_with(rank.index() == 1 ? 0 : token_counts.back()), ::testing::HasSubstr("[0, 136]"));
    });
  }
}

}  // namespace
}  // namespace garfish::tensorrt::testing
