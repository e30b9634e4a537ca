// What `Checkpoint` promises of experts. Their layouts, schemes and formulas are tested in tests/cli.

#include <numeric>

#include "garfish/checkpoint.hpp"
#include "support/scratch.hpp"
#include "support/tensor.hpp"

namespace garfish::testing {
namespace {

using ::testing::ElementsAre;

constexpr const char* module = "layers.0.mlp.experts";

/// Two experts with H = 2 and I = 1, whose stacks hold 0, 1, 2 and so on.
class StoredExperts : public ScratchTest {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    write("config.json", R"({"model_type": "gpt_oss", "num_local_experts": 2, "num_experts_per_tok": 1})");
    const std::vector<TensorSpec> tensors{{"layers.0.mlp.experts.gate_up_proj", DType::f32, {2, 2, 2}},
                                          {"layers.0.mlp.experts.down_proj", DType::f32, {2, 1, 2}},
                                          {"layers.0.mlp.router.weight", DType::f32, {2, 2}}};
    TensorFileWriter writer(path("model.safetensors"), tensors);
    std::vector<float> values(8);
    std::iota(values.begin(), values.end(), 0.0F);
    for (const TensorSpec& tensor : tensors)
      writer.write(tensor.name, ConstMatrix(values.data(), DType::f32, tensor.shape));
    writer.commit();
  }
};

TEST_F(StoredExperts, AreListedApartFromLinearLayers) {
  const Checkpoint checkpoint = Checkpoint::open(path());
  EXPECT_THAT(checkpoint.expert_layers(), ElementsAre(module));
  EXPECT_THAT(checkpoint.dense_layers(), ElementsAre("layers.0.mlp.router"));
  EXPECT_THAT([&] { return checkpoint.experts("layers.0.mlp"); },
              refuses(ErrorCode::invalid_argument, "its first is 'layers.0.mlp.experts'"));
  EXPECT_THAT([&] { return checkpoint.weights(module); },
              refuses(ErrorCode::invalid_argument, "no linear layer"));
}

TEST_F(StoredExperts, OutliveTheCheckpointAndEachOther) {
  const ExpertWeights weights = Checkpoint::open(path()).experts(module);
  EXPECT_EQ(weights.mixture, (Mixture{.experts = 2, .top_k = 1}));
  EXPECT_THAT(values_of(weights.expert(0).up.codes), ElementsAre(0, 2, 1, 3));
  const Expert last = Checkpoint::open(path()).experts(module).expert(1);
  EXPECT_THAT(values_of(last.up.codes), ElementsAre(4, 6, 5, 7));
  EXPECT_THAT(values_of(last.down.codes), ElementsAre(2, 3));
  EXPECT_EQ(last.up.gate, (Gate{.limit = 7, .slope = 1.702F, .up_offset = 1}));
}

TEST_F(StoredExperts, RefuseAnIndexThatTheyLack) {
  const ExpertWeights weights = Checkpoint::open(path()).experts(module);
  for (const std::int32_t index : {-1, 2})
    EXPECT_THAT([&] { return weights.expert(index); }, refuses(ErrorCode::invalid_argument, "expert"));
}

}  // namespace
}  // namespace garfish::testing
