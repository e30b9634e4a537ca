#include "garfish/checkpoint.hpp"

#include <array>
#include <vector>

#include "checkpoint/safetensors_writer.hpp"
#include "core/elements.hpp"
#include "garfish/model.hpp"
#include "support/scratch.hpp"

namespace garfish::testing {
namespace {

using ::testing::ElementsAre;

constexpr const char* down = "model.layers.0.mlp.down_proj";

std::vector<float> values_of(const Weights& weights) {
  std::vector<float> values(weights.outputs() * weights.inputs());
  dequantize(weights, Matrix(values.data(), DType::f32, {weights.outputs(), weights.inputs()}));
  return values;
}

using Checkpoints = ScratchTest;

TEST_F(Checkpoints, WordsRunAlongRowsForCodesAndDownColumnsForZeros) {
  write("config.json",
        R"({"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized",
      "config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": -1, "symmetric": false}}}}})");
  const detail::File file = detail::File::unnamed(path(), "model");
  detail::SafetensorsWriter writer(file, {{"fc.weight_shape", "I64", {2}},
                                          {"fc.weight_packed", "I32", {2, 1}},
                                          {"fc.weight_scale", "F32", {2, 1}},
                                          {"fc.weight_zero_point", "I32", {1, 1}}});
  const auto store = [&](const char* name, const auto& values) {
    writer.write(name, std::as_bytes(std::span(values)));
  };
  store("fc.weight_shape", std::array<std::int64_t, 2>{2, 3});
  store("fc.weight_packed", std::array{0xFFFFF321U, 0x00000F80U});
  store("fc.weight_scale", std::array{0.5F, -2.0F});
  store("fc.weight_zero_point", std::array{0x91U});
  file.name_as(path("model.safetensors"));

  const Weights weights = Checkpoint::open(path()).weights("fc");  // It outlives the checkpoint.
  EXPECT_THAT(values_of(weights), ElementsAre(0, 0.5, 1, 18, 2, -12));
}

class QuantizedModels : public ScratchTest {
 protected:
  void SetUp() override {
    ScratchTest::SetUp();
    write_sample_model(path("model"), {.hidden_size = 64, .blocks = 1});
  }

  QuantizeModelOptions options;
};

TEST_F(QuantizedModels, HoldWhatTheQuantizerGives) {
  const Tensor dense = TensorFile::open(path("model/model.safetensors")).read(std::string(down) + ".weight");
  options.if_exists = IfExists::replace;
  for (const WeightType type : {WeightType::int4, WeightType::int8}) {
    for (const ZeroKind zeros : {ZeroKind::symmetric, ZeroKind::point}) {
      for (const std::int32_t group : {16, 128, Scheme::whole_row}) {
        options.scheme = {type, group, zeros};
        quantize_model(path("model"), path("output"), options);
        const Weights weights = Checkpoint::open(path("output")).weights(down);
        EXPECT_EQ(weights.scheme, options.scheme);
        EXPECT_EQ(values_of(weights), values_of(quantize(dense.matrix, options.scheme, options.method)));
      }
    }
  }
}

TEST_F(QuantizedModels, KeepSkippedLayersAsDenseOnes) {
  options.skip = {"self_attn", "[gu]*_proj"};
  const ModelReport report = quantize_model(path("model"), path("output"), options);
  const Checkpoint checkpoint = Checkpoint::open(path("output"));
  EXPECT_THAT(checkpoint.layers(), ElementsAre(down));
  EXPECT_THAT(checkpoint.dense_layers(),
              ::testing::AllOf(::testing::SizeIs(7), ::testing::Contains("lm_head")));
  EXPECT_THAT(checkpoint.tensors().read("lm_head.weight").shape, ElementsAre(1024, 64));
  EXPECT_EQ(checkpoint.weights("lm_head").scheme, Scheme::parse("bf16"));

  const std::string bytes = read("output/model.safetensors");
  EXPECT_EQ(report.bytes_after, std::ssize(bytes) - 8 - detail::load<std::int64_t>(bytes.data()));
}

TEST_F(QuantizedModels, OpenWhileStillDenseAndGiveTheirConfig) {
  write("model/config.json",
        R"({"hidden_size": 64, "act": "silu", "tied": false, "window": null, "rope": {"factor": 8.5}})");
  const Checkpoint checkpoint = Checkpoint::open(path("model"));
  EXPECT_THAT(checkpoint.layers(), ElementsAre());
  EXPECT_EQ(checkpoint.weights(down).scheme, Scheme::parse("bf16"));

  const ModelConfig config = checkpoint.config();
  EXPECT_EQ(config.integer("hidden_size"), 64);
  EXPECT_EQ(config.number("hidden_size"), 64);
  EXPECT_EQ(config.number("rope.factor"), 8.5);
  EXPECT_EQ(config.string("act"), "silu");
  EXPECT_FALSE(config.boolean("tied"));
  EXPECT_TRUE(config.contains("tied"));
  for (const char* absent : {"window", "window.size", "heads", "rope.type"})
    EXPECT_FALSE(config.contains(absent));
  EXPECT_THAT([&] { (void)config.integer("rope.factor"); }, refuses(ErrorCode::invalid_file, "rope.factor"));
  EXPECT_THAT([&] { (void)config.integer("heads"); }, refuses(ErrorCode::invalid_file, "config.json"));
}

TEST_F(QuantizedModels, CanBeAbandonedFromTheProgressCallback) {
  std::vector<std::size_t> steps;
  options.progress = [&](std::string_view /*layer*/, std::size_t done, std::size_t total) {
    EXPECT_EQ(total, 7);
    EXPECT_THAT(listing(), ElementsAre("model"));
    steps.push_back(done);
    if (done == 2) throw std::logic_error("enough");
  };
  EXPECT_THROW(quantize_model(path("model"), path("output"), options), std::logic_error);
  EXPECT_THAT(steps, ElementsAre(0, 1, 2));
  EXPECT_THAT(listing(), ElementsAre("model"));
}

TEST_F(QuantizedModels, SpareAFolderThatAppearsMeanwhile) {
  options.progress = [&](auto...) {
    create_directory(path("output"));
    write("output/config.json", "someone else's");
  };
  EXPECT_THAT([&] { quantize_model(path("model"), path("output"), options); },
              refuses(ErrorCode::io, "exists already"));
  EXPECT_EQ(read("output/config.json"), "someone else's");
  EXPECT_THAT(listing(), ElementsAre("model", "output"));
}

TEST_F(QuantizedModels, CannotHaveRealOffsets) {
  options.scheme.zero_kind = ZeroKind::offset;
  EXPECT_THAT([&] { quantize_model(path("model"), path("output"), options); },
              refuses(ErrorCode::unsupported, "offsets"));
}

}  // namespace
}  // namespace garfish::testing
