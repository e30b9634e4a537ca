#include "garfish/shard.hpp"

#include <gmock/gmock.h>

#include <random>
#include <set>

#include "devices/backends.hpp"
#include "diagnostics/output_check.hpp"
#include "quantizer/float_quantizer.hpp"
#include "support/environment.hpp"
#include "support/layers.hpp"
#include "support/scratch.hpp"
#include "weights/fields.hpp"

namespace garfish::testing {
namespace {

using detail::Interval;
using Cuts = std::vector<std::int64_t>;

constexpr DType dtype = DType::bf16;
constexpr std::int64_t tokens = 3;
constexpr Scheme block_fp8{WeightType::fp8, 128, ZeroKind::symmetric, InputRounding::fp8_per_group, 128};

Tensor dequantized(const Weights& weights) {
  const Tensor values(DType::f32, weights.outputs(), weights.inputs(), weights.device());
  dequantize(weights, values.view());
  return values;
}

/// The reference's, in float64.
std::vector<double> exact_outputs(const Weights& weights, ConstMatrix x) {
  Weights on_host = weights.to(Device::cpu());
  on_host.scheme.weight_type = detail::stored_type(weights.scheme.weight_type);
  const detail::WeightsView view(on_host);
  const Buffer memory = detail::move_to(x, Device::cpu(), nullptr);
  std::vector<detail::RoundedInput> storage(x.rows * view.positions());
  detail::RoundedInput* rounded =
      view.scheme.input_rounding != InputRounding::none ? storage.data() : nullptr;
  if (rounded != nullptr)
    detail::backend_of(x.device).jobs().run(detail::RoundInputs{view, x, {}, rounded}, nullptr);
  std::vector<detail::Expectation> expected(x.rows * view.outputs());
  const detail::OutputSample all{std::ssize(expected), 1};
  detail::backend_of(x.device).jobs().run(
      detail::ExpectOutputs{view, x, rounded, dtype, dtype, 1, {}, all, expected.data()}, nullptr);
  std::vector<double> outputs(expected.size());
  std::ranges::transform(expected, outputs.begin(), &detail::Expectation::value);
  return outputs;
}

/// Whether a row's rounding depends on the other inputs that it comes with.
bool has_dynamic_scales(const Scheme& scheme) {
  return scheme.input_rounding != InputRounding::none && scheme.input_rounding != InputRounding::fp8_static;
}

LayerSpec random_spec(std::mt19937& random) {
  const auto any = [&]<class Value>(std::initializer_list<Value> values) {
    return values.begin()[random() % values.size()];
  };
  Scheme scheme = Scheme::parse(any({"w4a16", "w4a16", "w8a16", "w4a8", "w4a8-fast", "fp8", "fp8a16", "nvfp4",
                                     "nvfp4a16", "mxfp4a16", "bf16"}));
  if (detail::has_integer_codes(scheme)) {
    scheme.group_size = any({16, 32, 64, 128, 256, Scheme::whole_row});
    scheme.zero_kind = any({ZeroKind::symmetric, ZeroKind::point, ZeroKind::offset});
  } else if (scheme.weight_type == WeightType::fp8) {
    scheme.group_size = any({128, 256, Scheme::whole_row});
    scheme.group_outputs = any({1, 16, 128, Scheme::all_outputs});
  }
  if (detail::rounds_to_fp8(scheme.input_rounding))
    scheme.input_rounding =
        any({InputRounding::fp8_static, InputRounding::fp8_per_token, InputRounding::fp8_per_group});

  const auto up_to = [&](int most) { return static_cast<std::int64_t>(1 + random() % most); };
  LayerSpec spec{scheme, up_to(160), up_to(600), dtype, scheme.scale_dtype(any({DType::f32, dtype}))};
  spec.has_pre_scale = any({false, true});
  spec.has_bias = any({false, true});
  spec.has_channel_scale = !scheme.is_dense() && any({false, true});
  if (!scheme.is_dense() && any({false, true})) spec.order_length = spec.inputs + any({0, 0, 37});
  return spec;
}

/// From 0 to `size`. Half of the others fall on multiples of 16, where some groups end.
Cuts random_cuts(std::int64_t size, std::mt19937& random) {
  std::set<std::int64_t> cuts{0, size};
  for (auto count = 1 + random() % 3; count > 0; --count) {
    const std::int64_t step = random() % 2 == 0 ? 1 : 16;
    cuts.insert(static_cast<std::int64_t>(random()) % size / step * step);
  }
  return {cuts.begin(), cuts.end()};
}

std::vector<Weights> slices(const Weights& whole, Axis axis, const Cuts& cuts) {
  std::vector<Weights> parts;
  for (std::size_t cut = 1; cut < cuts.size(); ++cut)
    parts.push_back(slice(whole, axis, cuts[cut - 1], cuts[cut]));
  return parts;
}

std::vector<Weights> shards(const Weights& whole, Axis axis, int ranks) {
  std::vector<Weights> parts;
  parts.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) parts.push_back(shard(whole, axis, rank, ranks));
  return parts;
}

class Shards : public DeviceTest {
 protected:
  static void expect_side_by_side(const std::vector<Weights>& parts, const Weights& whole) {
    const Tensor x = Tensor::random(dtype, tokens, whole.inputs(), device());
    const Tensor y(dtype, tokens, whole.outputs(), device());
    std::vector<float> values;
    std::int64_t first = 0;
    for (const Weights& part : parts) {
      std::ranges::copy(values_of(dequantized(part).view()), std::back_inserter(values));
      run(Linear(part, dtype, device()), x.view(), y.columns(first, part.outputs()));
      first += part.outputs();
    }
    EXPECT_TRUE(values == values_of(dequantized(whole).view()));
    EXPECT_TRUE(passed(detail::OutputCheck(whole, x.view(), 1, every_output)(y.view())));
  }

  /// Each part is checked against its own reference, and those must add up to the whole's.
  static void expect_sum(const std::vector<Weights>& parts, const Weights& whole) {
    const Tensor x = Tensor::random(dtype, tokens, whole.inputs(), device());
    const Tensor values = dequantized(whole);
    const Tensor y(dtype, tokens, whole.outputs(), device());
    std::vector<double> sums(tokens * whole.outputs());
    std::int64_t first = 0;
    for (const Weights& part : parts) {
      EXPECT_TRUE(values_of(dequantized(part).view()) == values_of(values.columns(first, part.inputs())));
      const Matrix own_x = x.columns(first, part.inputs());
      run(Linear(part, dtype, device()), own_x, y.view());
      EXPECT_TRUE(passed(detail::OutputCheck(part, own_x, 1, every_output)(y.view())));
      std::ranges::transform(sums, exact_outputs(part, own_x), sums.begin(), std::plus());
      first += part.inputs();
    }
    ASSERT_EQ(first, whole.inputs());
    if (has_dynamic_scales(whole.scheme)) return;
    EXPECT_THAT(sums, ::testing::Pointwise(::testing::DoubleNear(1e-12), exact_outputs(whole, x.view())));
  }

  static Weights sample(const Scheme& scheme, std::int64_t outputs, std::int64_t inputs,
                        std::int64_t order_length = 0) {
    return sample_weights({.scheme = scheme,
                           .outputs = outputs,
                           .inputs = inputs,
                           .scale_dtype = scheme.scale_dtype(dtype),
                           .has_bias = true,
                           .order_length = order_length},
                          device());
  }

  /// A GPU takes longer to make a layer than to run it.
  static int case_count() { return device().is_cuda() ? 20 : 150; }
};
GARFISH_ON_EACH_DEVICE(Shards);

TEST_P(Shards, AlongOutputsLieSideBySideAndFuseToTheWhole) {
  for (int seed = 0; seed < case_count(); ++seed) {
    std::mt19937 random(seed);
    const LayerSpec spec = random_spec(random);
    SCOPED_TRACE(spec.description() + ", seed " + std::to_string(seed));
    const Weights whole = sample_weights(spec, device());
    const std::vector<Weights> parts = slices(whole, Axis::outputs, random_cuts(spec.outputs, random));
    expect_side_by_side(parts, whole);
    expect_side_by_side({fuse(parts)}, whole);
  }
}

TEST_P(Shards, AlongInputsAddUpAlsoWhenCutAgain) {
  for (int seed = 0; seed < case_count(); ++seed) {
    std::mt19937 random(seed);
    const LayerSpec spec = random_spec(random);
    SCOPED_TRACE(spec.description() + ", seed " + std::to_string(seed));
    const Weights whole = sample_weights(spec, device());
    std::vector<Weights> parts = slices(whole, Axis::inputs, random_cuts(spec.inputs, random));
    const Weights last = parts.back();
    parts.pop_back();
    std::ranges::copy(shards(last, Axis::inputs, last.inputs() > 1 ? 2 : 1), std::back_inserter(parts));
    expect_sum(parts, whole);
  }
}

TEST_P(Shards, CutAGroupAndCountTheBiasOnce) {
  for (const auto& [inputs, ranks] : {std::pair(384, 2), {29568, 2}, {29568, 4}, {29568, 8}}) {
    const Weights whole = sample({.zero_kind = ZeroKind::point}, 16, inputs);
    const std::vector<Weights> parts = shards(whole, Axis::inputs, ranks);
    expect_sum(parts, whole);
    EXPECT_EQ(parts[1].scheme, whole.scheme);
    EXPECT_EQ(std::ranges::count_if(parts, [](const Weights& part) { return part.bias.data != nullptr; }), 1);
  }
}

TEST_P(Shards, CutABlockOfFp8) {
  const Weights whole = sample(block_fp8, 384, 384);
  expect_side_by_side(shards(whole, Axis::outputs, 2), whole);
  expect_sum(shards(whole, Axis::inputs, 2), whole);
  EXPECT_EQ(shard(whole, Axis::outputs, 1, 2).scheme.group_outputs, 1);
  EXPECT_EQ(fuse(shards(whole, Axis::outputs, 3)).scheme, block_fp8);
}

TEST_P(Shards, OfActOrderAddUpWithLittlePadding) {
  const Weights small = sample({.group_size = 32}, 48, 512, 512);
  expect_sum(shards(small, Axis::inputs, 4), small);
  EXPECT_LT(shard(sample({}, 16, 4096, 4096), Axis::inputs, 1, 2).input_order.columns, 2048 * 13 / 10);
}

TEST_P(Shards, OnTheEdgesOfGroupsAreViews) {
  const Weights whole = sample({.zero_kind = ZeroKind::point}, 32, 512);
  for (const Axis axis : {Axis::outputs, Axis::inputs}) {
    const Weights part = shard(whole, axis, 1, 2);
    EXPECT_EQ(part.owners, whole.owners);
    EXPECT_EQ(part.input_order.data, nullptr);
  }
}

TEST_P(Shards, KeepSignedCodesThatLieByInput) {
  const auto level_at = [](std::int64_t input, std::int64_t output) {
    return static_cast<float>((input * 5 + output * 3) % 16 - 8);
  };
  Weights whole = random_weights({{.group_size = 32}, 7, 70, dtype});
  set_part(whole, &Weights::codes, {DType::int4, 70, 7, level_at});
  whole.codes = whole.codes.transposed();
  whole = whole.to(device());
  expect_sum(slices(whole, Axis::inputs, {0, 33, 70}), whole);
  expect_side_by_side({fuse(slices(whole, Axis::outputs, {0, 3, 7}))}, whole);
}

TEST_P(Shards, FuseWhateverTheirTensorScalesAre) {
  constexpr Scheme per_tensor{
      WeightType::fp8, Scheme::whole_row, {}, InputRounding::fp8_static, Scheme::all_outputs};
  for (const Scheme& scheme : {per_tensor, Scheme::parse("nvfp4")}) {
    std::vector<Weights> layers;
    for (const auto& [outputs, scale] : {std::pair(64, 1.0F), {24, 0.01F}, {24, 100.0F}}) {
      Weights& layer = layers.emplace_back(sample(scheme, outputs, 256));
      const auto constant = [value = scale](std::int64_t, std::int64_t) { return value; };
      if (scheme == per_tensor) {
        set_part(layer, &Weights::scales, {scale == 1 ? DType::f16 : DType::f32, 1, 1, constant, device()});
      } else if (scale != 1) {
        set_part(layer, &Weights::channel_scale, {DType::f32, 1, outputs, constant, device()});
      }
    }
    layers[1].bias = {};
    const Weights fused = fuse(layers);
    expect_side_by_side(layers, fused);
    expect_side_by_side({fused}, fused);
  }
}

TEST(Fusing, RefusesLayersThatTakeAnotherInput) {
  const Scheme scheme{.input_rounding = InputRounding::fp8_static};
  const LayerSpec spec{
      .scheme = scheme, .outputs = 8, .inputs = 256, .has_pre_scale = true, .order_length = 256};
  const Weights first = sample_weights(spec, Device::cpu());
  const auto expect_refusal = [&](const char* words, const std::function<void(Weights&)>& change) {
    std::vector layers{first, first, first};
    change(layers[2]);
    EXPECT_THAT([&] { fuse(layers); },
                refuses(ErrorCode::invalid_argument, std::string("layers 0 and 2, since their ") + words));
  };
  expect_refusal("input orders", [](Weights& layer) { layer.input_order = {}; });
  expect_refusal("pre-scales", [](Weights& layer) { layer.pre_scale = {}; });
  expect_refusal("pre-scales", [](Weights& layer) { layer.pre_scale.column_stride = 0; });
  expect_refusal("input scales", [](Weights& layer) { layer.input_scale *= 2; });
  expect_refusal("roundings", [](Weights& layer) { layer.scheme.input_rounding = InputRounding::none; });
  expect_refusal("numbers of inputs", [](Weights& layer) { layer = shard(layer, Axis::inputs, 0, 2); });
  expect_refusal("weight types", [](Weights& layer) { layer = sample_weights({block_fp8, 8, 256}, {}); });
  expect_refusal("group sizes",
                 [](Weights& layer) { layer = sample_weights({{.group_size = 64}, 8, 256}, {}); });
  EXPECT_THAT([] { fuse({}); }, refuses(ErrorCode::invalid_argument, "no layers"));
}

TEST(Slicing, MovingAPartLeavesTheOtherPartsBehind) {
  const Weights whole = sample_weights({{}, 8, 2048}, Device::cpu());
  const ConstMatrix codes = shard(whole, Axis::inputs, 3, 8).codes;
  for (const ConstMatrix& part : {codes, codes.transposed()}) {
    ConstMatrix moved = part;
    const Buffer memory = detail::move_to(moved, Device::cpu(), nullptr);
    EXPECT_EQ(memory.size(), 8 * 256 / 2);
    EXPECT_EQ(values_of(moved), values_of(part));
  }
}

TEST(Slicing, RefusesWhatTheLayerLacks) {
  const Weights whole = sample_weights({{}, 8, 256}, Device::cpu());
  for (const Interval range : {Interval{-1, 4}, {4, 4}, {5, 4}, {4, 9}}) {
    EXPECT_THAT([&] { slice(whole, Axis::outputs, range.begin, range.end); },
                refuses(ErrorCode::invalid_argument, "the layer's 8 outputs"));
  }
  EXPECT_THAT([&] { shard(whole, Axis::outputs, 0, 9); },
              refuses(ErrorCode::invalid_argument, "among 9 ranks"));
  EXPECT_THAT([&] { shard(whole, Axis::inputs, 2, 2); }, refuses(ErrorCode::invalid_argument, "from 0 to 1"));
}

TEST(Fuse, GivesCodesInRowsWhateverTheyWere) {
  Weights by_columns = random_weights({{}, 64, 64});
  by_columns.codes = by_columns.codes.transposed();
  EXPECT_EQ(fuse(std::array{by_columns, by_columns}).codes.column_stride, 1);
}

}  // namespace
}  // namespace garfish::testing
