#include <algorithm>
#include <array>

#include "api/c_calls.hpp"
#include "garfish/shard.hpp"
#include "support/allocations.hpp"

namespace garfish::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatEq;

static_assert(same(ExpertAxis::experts, GARFISH_EXPERT_AXIS_EXPERTS) &&
              same(ExpertAxis::intermediate, GARFISH_EXPERT_AXIS_INTERMEDIATE) &&
              same(Scoring::softmax, GARFISH_SCORING_SOFTMAX) &&
              same(Scoring::sigmoid, GARFISH_SCORING_SIGMOID) && same(max_experts, GARFISH_MAX_EXPERTS) &&
              same(max_top_k, GARFISH_MAX_TOP_K));

constexpr std::int64_t hidden = 2;
constexpr std::int64_t intermediate = 4;
constexpr std::int64_t tokens = 2;
constexpr garfish_mixture mixture{3, 2, GARFISH_ACTIVATION_RELU2, false, 0, 0};

/// Every weight of expert e's up projection is e + 1, and the rows of every down projection are 1 and 2. So a
/// token of ones gets 16 * (e + 1)^2 and twice that.
class CExperts : public CDeviceTest {
 protected:
  /// Makes two new handles.
  static bool read(std::int32_t index, garfish_expert* expert, void* context) {
    auto& self = *static_cast<CExperts*>(context);
    garfish_weights_parts up{};
    up.scheme.weight_type = GARFISH_WEIGHT_F16;
    garfish_weights_parts down = up;
    const std::vector<float> values(intermediate * hidden, static_cast<float>(index + 1));
    up.codes = self.upload(values, GARFISH_DTYPE_F16, intermediate);
    down.codes = self.upload({1, 1, 1, 1, 2, 2, 2, 2}, GARFISH_DTYPE_F16, hidden);
    return garfish_weights_create(&up, &expert->up) == GARFISH_OK &&
           garfish_weights_create(&down, &expert->down) == GARFISH_OK;
  }

  static void destroy(const garfish_expert& expert) {
    garfish_weights_destroy(expert.up);
    garfish_weights_destroy(expert.down);
  }

  std::shared_ptr<garfish_expert_weights> weights() {
    return own(garfish_expert_weights_destroy, garfish_expert_weights_create_from_reader, &mixture, &read,
               this);
  }

  static std::shared_ptr<garfish_experts> layer_of(const garfish_expert_weights* weights,
                                                   const garfish_linear_options* options = nullptr) {
    return own(garfish_experts_destroy, garfish_experts_create, weights, GARFISH_DTYPE_F16, here(), options);
  }

  /// Two tokens of ones. The first gets 16 * (9 + 1/2) = 152, and the second, with one route, 16 * 4 * 2 =
  /// 128.
  struct Call {
    garfish_matrix x;
    garfish_routing routing;
    garfish_matrix y;
    std::size_t workspace_size = 0;
    void* workspace = nullptr;
  };

  Call call_of(const garfish_experts* layer) {
    Call call{upload({1, 1, 1, 1}, GARFISH_DTYPE_F16, tokens),
              {copy_of(std::vector<std::int64_t>{2, 0, -1, 1}, GARFISH_DTYPE_INT64, tokens),
               upload({1, 0.5F, 7, 2}, GARFISH_DTYPE_F32, tokens)},
              blank(GARFISH_DTYPE_F16, tokens, hidden)};
    succeeds(garfish_experts_workspace_size(layer, tokens, &call.workspace_size));
    call.workspace = allocate(call.workspace_size);
    return call;
  }

  /// Checks that the call allocates nothing.
  std::vector<float> forward(const garfish_experts* layer,
                             const garfish_experts_forward_options* options = nullptr) {
    const Call call = call_of(layer);
    const std::int64_t allocations = allocation_count();
    succeeds(garfish_experts_forward(layer, &call.x, &call.routing, &call.y, call.workspace,
                                     call.workspace_size, nullptr, options));
    EXPECT_EQ(allocation_count(), allocations);
    return download(call.y);
  }
};

GARFISH_ON_EACH_DEVICE(CExperts);

TEST_P(CExperts, MixesExpertsThatAreReadOrUnpacked) {
  const auto layer = layer_of(weights().get());
  EXPECT_THAT(forward(layer.get()), ElementsAre(152, 304, 128, 256));

  std::array<garfish_expert, mixture.experts> reversed{};
  for (std::int32_t index = 0; index < mixture.experts; ++index)
    succeeds(garfish_experts_expert(layer.get(), mixture.experts - 1 - index, nullptr, &reversed.at(index)));
  const auto held =
      own(garfish_expert_weights_destroy, garfish_expert_weights_create, &mixture, reversed.data());
  std::ranges::for_each(reversed, destroy);
  EXPECT_THAT(forward(layer_of(held.get()).get()), ElementsAre(88, 176, 128, 256));
}

TEST_P(CExperts, AddsAResidualAndNormalizes) {
  const garfish_matrix residual = upload({-148, -308, -126, -254}, GARFISH_DTYPE_F16, tokens);
  const garfish_norm norm{upload({3, 5}, GARFISH_DTYPE_F16, 1), 1e-9F, 0};
  const garfish_matrix normed = blank(GARFISH_DTYPE_F16, tokens, hidden);
  const garfish_experts_forward_options options{&residual, &norm, &normed};
  EXPECT_THAT(forward(layer_of(weights().get()).get(), &options), ElementsAre(4, -4, 2, 2));
  EXPECT_THAT(download(normed), ElementsAre(3, -5, 3, 5));
}

TEST_P(CExperts, RunsOverBuffersThatArePackedOneExpertAtATime) {
  const auto source = weights();
  garfish_experts_spec spec{};
  std::size_t size = 0;
  succeeds(garfish_experts_spec_of(source.get(), GARFISH_DTYPE_F16, &spec));
  succeeds(garfish_experts_packed_size(&spec, &size));
  void* in_order = allocate(size);
  void* reversed = allocate(size);
  const auto layer =
      own(garfish_experts_destroy, garfish_experts_create_over, &spec, in_order, size, here(), nullptr);
  for (std::int32_t index = 0; index < mixture.experts; ++index) {
    garfish_expert expert{};
    succeeds(garfish_expert_weights_read(source.get(), index, &expert));
    succeeds(garfish_pack_expert(&expert, &spec, index, in_order, size, here(), nullptr));
    succeeds(
        garfish_pack_expert(&expert, &spec, mixture.experts - 1 - index, reversed, size, here(), nullptr));
    destroy(expert);
  }
  const auto clone = own(garfish_experts_destroy, garfish_experts_clone, layer.get());
  const std::int64_t allocations = allocation_count();
  succeeds(garfish_experts_rebind(clone.get(), reversed, size));
  EXPECT_EQ(allocation_count(), allocations);
  EXPECT_THAT(forward(layer.get()), ElementsAre(152, 304, 128, 256));
  EXPECT_THAT(forward(clone.get()), ElementsAre(88, 176, 128, 256));

  garfish_experts_spec kept{};
  succeeds(garfish_experts_get_spec(clone.get(), &kept));
  EXPECT_EQ(detail::from_c(kept), detail::from_c(spec));
}

TEST_P(CExperts, ShardsAndSumsOverOneRank) {
  const auto shard = own(garfish_expert_weights_destroy, garfish_expert_weights_shard, weights().get(),
                         GARFISH_EXPERT_AXIS_EXPERTS, 1, 2);
  garfish_mixture held{};
  succeeds(garfish_expert_weights_get_mixture(shard.get(), &held));
  EXPECT_EQ(detail::from_c(held), (Mixture{2, 2, Activation::relu2, false, 1, 3}));

  const auto group = own(garfish_group_destroy, garfish_group_create, 0, 1, nullptr, nullptr);
  const auto communicator = own(garfish_communicator_destroy, garfish_communicator_create, group.get(),
                                here(), tokens, hidden, nullptr);
  const auto layer = layer_of(shard.get());
  const Call call = call_of(layer.get());
  succeeds(garfish_communicator_forward_experts(communicator.get(), layer.get(), &call.x, &call.routing,
                                                &call.y, call.workspace, call.workspace_size, nullptr,
                                                nullptr));
  EXPECT_THAT(download(call.y), ElementsAre(144, 288, 128, 256));
}

TEST_P(CExperts, UsesWhatTuningFound) {
  const auto cache = own(garfish_cache_destroy, garfish_cache_open, nullptr);
  garfish_linear_options layer_options{};
  layer_options.cache = cache.get();
  garfish_tune_options options{};
  options.max_tokens = 1;
  options.budget_seconds = 1000;
  garfish_experts_spec spec{};
  succeeds(garfish_experts_spec_of(weights().get(), GARFISH_DTYPE_F16, &spec));
  bool complete = false;
  succeeds(garfish_tune_experts(&spec, here(), &layer_options, &options, &complete));
  EXPECT_TRUE(complete);
  const auto layer = layer_of(weights().get(), &layer_options);
  for (const std::int64_t rows : {1, 1000}) {
    bool is_tuned = false;
    succeeds(garfish_experts_is_tuned(layer.get(), rows, &is_tuned));
    EXPECT_EQ(is_tuned, rows == 1);
  }
}

TEST_P(CExperts, ChoosesExperts) {
  const garfish_matrix logits = upload({0, 0, 0, 0}, GARFISH_DTYPE_BF16, 1);
  const garfish_routing routing{blank(GARFISH_DTYPE_INT32, 1, 2), blank(GARFISH_DTYPE_F32, 1, 2)};
  const auto ids = [&] {
    std::array<std::int32_t, 2> values{};
    succeeds(garfish_copy(values.data(), host, routing.ids.data, here(), sizeof(values), nullptr));
    return values;
  };
  constexpr garfish_router_options zeros{};
  succeeds(garfish_choose_experts(&logits, &routing, nullptr, &zeros));
  EXPECT_THAT(ids(), ElementsAre(0, 1));
  EXPECT_THAT(download(routing.weights), ElementsAre(FloatEq(0.25F), FloatEq(0.25F)));

  const garfish_matrix bias = upload({0, 1, 0, 2}, GARFISH_DTYPE_F32, 1);
  const garfish_router_options options{GARFISH_SCORING_SIGMOID, false, 3, &bias};
  succeeds(garfish_choose_experts(&logits, &routing, nullptr, &options));
  EXPECT_THAT(ids(), ElementsAre(3, 1));
  EXPECT_THAT(download(routing.weights), ElementsAre(FloatEq(1.5F), FloatEq(1.5F)));
}

TEST_P(CExperts, FailsWithTheCauseAndNullHandles) {
  const auto half_read = [](std::int32_t index, garfish_expert* expert, void* context) {
    return read(index, expert, context) && index == 0;
  };
  const auto failing = own(garfish_expert_weights_destroy, garfish_expert_weights_create_from_reader,
                           &mixture, +half_read, this);
  garfish_experts* layer = nullptr;
  expect_failure(garfish_experts_create(failing.get(), GARFISH_DTYPE_F16, here(), nullptr, &layer),
                 GARFISH_ERROR_IO, "the reader failed to give expert 1");

  garfish_expert first{};
  succeeds(garfish_expert_weights_read(failing.get(), 0, &first));
  std::array<garfish_expert, mixture.experts> experts{first, first, first};
  expect_failure(garfish_expert_weights_read(failing.get(), 3, &experts.back()),
                 GARFISH_ERROR_INVALID_ARGUMENT, "no expert 3 among 3");
  garfish_expert_weights* held = nullptr;
  expect_failure(garfish_expert_weights_create(&mixture, experts.data(), &held),
                 GARFISH_ERROR_INVALID_ARGUMENT, "up or down projection is null");
  constexpr garfish_mixture empty{};
  expect_failure(garfish_expert_weights_create(&empty, experts.data(), &held), GARFISH_ERROR_INVALID_ARGUMENT,
                 "has 0 experts");
  destroy(first);
}

TEST(CExpertsCheckpoint, GivesExpertsThatOutliveIt) {
  const auto folder = outside_data("experts/gptoss-mxfp4");
  if (!folder) GTEST_SKIP() << "GARFISH_TEST_DATA has no experts";
  auto checkpoint = own(garfish_checkpoint_destroy, garfish_checkpoint_open, folder->c_str(), nullptr);
  std::size_t count = 0;
  const char* name = nullptr;
  succeeds(garfish_checkpoint_expert_layer_count(checkpoint.get(), &count));
  expect_failure(garfish_checkpoint_expert_layer_name(checkpoint.get(), count, &name),
                 GARFISH_ERROR_INVALID_ARGUMENT, "there is no layer");
  succeeds(garfish_checkpoint_expert_layer_name(checkpoint.get(), 0, &name));
  EXPECT_STREQ(name, "model.layers.0.mlp.experts");
  const auto weights =
      own(garfish_expert_weights_destroy, garfish_checkpoint_experts, checkpoint.get(), name);
  checkpoint.reset();
  garfish_experts_spec spec{};
  succeeds(garfish_experts_spec_of(weights.get(), GARFISH_DTYPE_BF16, &spec));
  EXPECT_EQ(spec.mixture.top_k, 4);
  EXPECT_EQ(spec.up.gate.limit, 7);
}

}  // namespace
}  // namespace garfish::testing
