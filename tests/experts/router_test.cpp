#include "garfish/router.hpp"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <limits>
#include <numeric>
#include <set>

#include "api/random_problems.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"
#include "support/scratch.hpp"

namespace garfish::testing {
namespace {

using ::testing::ElementsAre;

struct Chosen {
  std::vector<float> ids;
  std::vector<float> weights;
};

class Router : public DeviceTest {
 protected:
  static Chosen choose(const ConstMatrix& logits, int top_k, const RouterOptions& options = {}) {
    const Tensor ids(DType::int32, logits.rows, top_k, device());
    const Tensor weights(DType::f32, top_k, logits.rows, device());
    choose_experts(logits, ids.view(), weights.view().transposed(), options);
    return {values_of(ids.view()), values_of(weights.view().transposed())};
  }

  static Tensor row_of(const std::vector<float>& values) {
    return {DType::f32, 1, std::ssize(values),
            [&](std::int64_t, std::int64_t column) { return values[column]; }, device()};
  }
};
GARFISH_ON_EACH_DEVICE(Router);

/// Checks one token's choice against float64. Experts whose merits f32 cannot tell apart may change places.
void expect_choice(std::span<const float> ids, std::span<const float> weights, std::span<const float> logits,
                   std::span<const float> bias, const RouterOptions& options) {
  const bool is_softmax = options.scoring == Scoring::softmax;
  std::vector<double> scores(logits.size());
  std::ranges::transform(logits, scores.begin(), [&](double logit) {
    return is_softmax ? std::exp(logit) : 1 / (1 + std::exp(-logit));
  });
  const double total = is_softmax ? std::accumulate(scores.begin(), scores.end(), 0.0) : 1;
  const auto merit = [&](int expert) {
    return bias.empty() ? logits[expert] : scores[expert] / total + bias[expert];
  };
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), merit);
  ASSERT_EQ(std::set(ids.begin(), ids.end()).size(), ids.size());
  double chosen_total = 0;
  for (const float id : ids) chosen_total += scores.at(static_cast<int>(id));
  for (std::size_t choice = 0; choice < ids.size(); ++choice) {
    const auto id = static_cast<int>(ids[choice]);
    const double gap = std::abs(merit(id) - merit(order[choice]));
    ASSERT_TRUE(id == order[choice] || (!bias.empty() && gap > 0 && gap < 1e-6))
        << "choice " << choice << " has " << id << ", not " << order[choice];
    ASSERT_NEAR(weights[choice], scores[id] / (options.renormalize ? chosen_total : total) * options.scale,
                1e-6);
  }
}

void expect_right(const Chosen& chosen, const ConstMatrix& logits, const RouterOptions& options) {
  const std::vector<float> values = values_of(logits);
  const auto bias =
      options.choice_bias.data != nullptr ? values_of(options.choice_bias) : std::vector<float>();
  for (std::int64_t token = 0; token < logits.rows && !::testing::Test::HasFailure(); ++token) {
    const auto row = [&](std::span<const float> matrix) {
      const std::size_t columns = matrix.size() / logits.rows;
      return matrix.subspan(token * columns, columns);
    };
    expect_choice(row(chosen.ids), row(chosen.weights), row(values), bias, options);
  }
}

TEST_P(Router, ChoosesAndWeighsAsTheReferenceDoes) {
  for (const auto& [experts, top_k, dtype] : {std::tuple{1, 1, DType::f32},
                                              {8, 2, DType::bf16},
                                              {128, 8, DType::bf16},
                                              {129, 3, DType::f16},
                                              {384, 8, DType::f32},
                                              {1024, 16, DType::f32}}) {
    SCOPED_TRACE(::testing::Message() << experts << " experts");
    const Tensor logits = Tensor::random(dtype, 7, experts, device());
    const Tensor bias = Tensor::random(DType::f32, 1, experts, device(), 2);
    for (const RouterOptions& options :
         {RouterOptions{},
          {.renormalize = true},
          {.scoring = Scoring::sigmoid},
          {.scoring = Scoring::sigmoid, .renormalize = true, .scale = 2.5F, .choice_bias = bias.view()}})
      expect_right(choose(logits.view(), top_k, options), logits.view(), options);
  }
}

class RandomRouters : public Router {};
GARFISH_ON_EACH_DEVICE(RandomRouters);

TEST_P(RandomRouters, AreRight) {
  const Seeds seeds = seeds_to_run(40);
  for (std::int64_t seed = seeds.first; seed < seeds.first + seeds.count; ++seed) {
    SCOPED_TRACE(::testing::Message() << "GARFISH_TEST_SEED=" << seed);
    Dice dice(seed);
    const auto random_floats = [&](std::int64_t rows, std::int64_t columns) {
      const DType dtype = dice.pick({DType::f32, DType::f16, DType::bf16});
      return Tensor::random(dtype, rows, columns, device(), dice.bits());
    };
    const std::int64_t experts = dice.size(8, 7);
    const std::int64_t tokens = dice.size(2, 5);
    const auto top_k = static_cast<int>(std::min(dice.size(2, 3), experts));
    const bool is_transposed = dice.one_in(4);
    const Tensor stored = is_transposed ? random_floats(experts, tokens) : random_floats(tokens, experts);
    const Matrix logits = is_transposed ? stored.view().transposed() : stored.view();
    const Tensor bias = random_floats(1, experts);
    const RouterOptions options{.scoring = dice.pick({Scoring::softmax, Scoring::sigmoid}),
                                .renormalize = dice.one_in(2),
                                .scale = dice.pick({1.0F, 2.5F}),
                                .choice_bias = dice.one_in(2) ? ConstMatrix(bias.view()) : ConstMatrix()};
    expect_right(choose(logits, top_k, options), logits, options);
    if (HasFailure()) return;
  }
  std::cout << seeds.count << " problems passed\n";
}

TEST_P(Router, GivesValidIdsForTiesAndExtremes) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  EXPECT_THAT(choose(row_of({-0.0F, 3, 0, 3}).view(), 3).ids, ElementsAre(1, 3, 0));
  const Chosen masked = choose(row_of({-infinity, 500, -infinity}).view(), 3);
  EXPECT_THAT(masked.ids, ElementsAre(1, 0, 2));
  EXPECT_THAT(masked.weights, ElementsAre(1, 0, 0));
  const Chosen spoiled = choose(row_of({1, std::nanf(""), 2}).view(), 2);
  EXPECT_THAT(spoiled.ids, ElementsAre(1, 2));
  EXPECT_THAT(spoiled.weights, ::testing::Each(::testing::IsNan()));
  const Chosen vanishing =
      choose(row_of({-300, -200}).view(), 2, {.scoring = Scoring::sigmoid, .renormalize = true});
  EXPECT_THAT(vanishing.ids, ElementsAre(1, 0));
  EXPECT_THAT(vanishing.weights, ElementsAre(0, 0));
}

TEST_P(Router, RefusesMoreThanThereAre) {
  EXPECT_THAT([] { return choose(row_of({1, 2}).view(), 3); },
              refuses(ErrorCode::invalid_argument, "from 1 to 2"));
  EXPECT_THAT([] { return choose(Tensor(DType::f32, 1, 1025, device()).view(), 1); },
              refuses(ErrorCode::invalid_argument, "logits for 1025 experts"));
}

}  // namespace
}  // namespace garfish::testing
