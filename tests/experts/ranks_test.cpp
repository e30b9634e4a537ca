// Experts that are divided among ranks, and summed over them.

#include "parallel/ranks.hpp"

#include "experts/mixtures.hpp"
#include "garfish/shard.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"
#include "support/scratch.hpp"

namespace garfish::testing {
namespace {

class ExpertsOnRanks : public DeviceTest {
 protected:
  const ExpertsSpec spec =
      experts_like({.scheme = {}, .has_bias = true}, {.experts = 6, .top_k = 2}, 1050, 200);
  const ExpertWeights whole = held_experts(spec);
};
GARFISH_ON_EACH_DEVICE(ExpertsOnRanks);

/// Every rank calls this.
std::vector<float> summed_outputs(const Rank& rank, const Communicator& communicator, const Experts& layer,
                                  const RoutedCall& call, const ExpertsForwardOptions& options = {}) {
  const Matrix& x = call.x.view();
  const Tensor y(x.dtype, x.rows, x.columns, rank.device());
  const Buffer workspace = poisoned_buffer(layer.workspace_size(x.rows), rank.device());
  rank.together([&](Stream stream) {
    communicator.forward(layer, x, call.routing(), y.view(), workspace.bytes(), stream, options);
  });
  communicator.check();
  return values_of(y.view());
}

TEST_P(ExpertsOnRanks, SumToTheVeryBitsOfTheirParts) {
  for (const int ranks : {2, 4}) {
    on_ranks(device(), ranks, [&](const Rank& rank) {
      const Communicator communicator = rank.connect(70, 1050);
      for (const ExpertAxis axis : {ExpertAxis::experts, ExpertAxis::intermediate}) {
        const Experts layer(shard(whole, axis, rank.index(), ranks), DType::bf16, rank.device());
        for (const std::int64_t tokens : {1, 70, 0}) {
          const RoutedCall call(spec, random_ids(tokens, 2, 6), rank.device());
          const Tensor part(DType::bf16, tokens, 1050, rank.device());
          call.run(layer, part.view());
          const std::vector<float> expected = rank.sum_of(part.view());
          EXPECT_TRUE(are_identical(summed_outputs(rank, communicator, layer, call), expected))
              << tokens << " rows, rank " << rank.index() << " of " << ranks;
        }
      }
    });
  }
}

TEST_P(ExpertsOnRanks, AddASharedExpertOnce) {
  for (const int ranks : {1, 2, 4}) {
    on_ranks(device(), ranks, [&](const Rank& rank) {
      const Communicator communicator = rank.connect(3, 1050);
      const Experts layer(shard(whole, ExpertAxis::experts, rank.index(), ranks), DType::bf16, rank.device());
      const RoutedCall call(spec, Ids(3, {-1, -1}), rank.device());
      const Tensor shared(DType::bf16, 3, 1050, constant(1), rank.device());
      EXPECT_THAT(summed_outputs(rank, communicator, layer, call, {.residual = shared.view()}),
                  ::testing::Each(1));
    });
  }
}

TEST_P(ExpertsOnRanks, RefuseABiasThatWouldCountTwice) {
  on_ranks(device(), 2, [&](const Rank& rank) {
    const Communicator communicator = rank.connect(1, 1050);
    if (rank.index() == 1) {
      const Experts layer(whole, DType::bf16, rank.device());
      const RoutedCall call(spec, {{0, 1}}, rank.device());
      EXPECT_THAT([&] { communicator.forward(layer, call.x.view(), call.routing(), call.x.view(), {}); },
                  refuses(ErrorCode::invalid_argument, "only rank 0 may"));
    }
    rank.wait_for_all();
  });
}

}  // namespace
}  // namespace garfish::testing
