#include "garfish/router.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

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

/// In float64, for one token.
void append_choice(Chosen& chosen, std::span<const float> logits, int top_k, const RouterOptions& options) {
  std::vector<double> scores(logits.size());
  std::ranges::transform(logits, scores.begin(), [&](double logit) {
    return options.scoring == Scoring::softmax ? std::exp(logit) : 1 / (1 + std::exp(-logit));
  });
  const double total =
      options.scoring == Scoring::softmax ? std::accumulate(scores.begin(), scores.end(), 0.0) : 1;
  const std::vector<float> bias = options.choice_bias.data != nullptr ? values_of(options.choice_bias)
                                                                      : std::vector<float>(logits.size());
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int expert) { return scores[expert] / total + bias[expert]; });
  order.resize(top_k);
  double chosen_total = 0;
  for (const int expert : order) chosen_total += scores[expert];
  for (const int expert : order) {
    chosen.ids.push_back(static_cast<float>(expert));
    chosen.weights.push_back(
        static_cast<float>(scores[expert] / (options.renormalize ? chosen_total : total) * options.scale));
  }
}

TEST_P(Router, ChoosesAndWeighsAsTheReferenceDoes) {
  for (const auto& [experts, top_k, dtype] : {std::tuple{1, 1, DType::f32},
                                              {8, 2, DType::bf16},
                                              {128, 8, DType::bf16},
                                              {129, 3, DType::f16},
                                              {384, 8, DType::f32},
                                              {1024, 16, DType::f32}}) {
    const Tensor logits = Tensor::random(dtype, 7, experts, device());
    const Tensor bias = Tensor::random(DType::f32, 1, experts, device(), 2);
    const std::vector<float> values = values_of(logits.view());
    for (const RouterOptions& options :
         {RouterOptions{},
          {.renormalize = true},
          {.scoring = Scoring::sigmoid},
          {.scoring = Scoring::sigmoid, .renormalize = true, .scale = 2.5F, .choice_bias = bias.view()}}) {
      Chosen expected;
      for (std::size_t first = 0; first < values.size(); first += experts)
        append_choice(expected, std::span(values).subspan(first, experts), top_k, options);
      const Chosen chosen = choose(logits.view(), top_k, options);
      EXPECT_EQ(chosen.ids, expected.ids) << experts << " experts";
      EXPECT_THAT(chosen.weights, ::testing::Pointwise(::testing::FloatNear(1e-6F), expected.weights));
    }
  }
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
