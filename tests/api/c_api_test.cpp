#include <gmock/gmock.h>

#include <cstddef>
#include <memory>
#include <thread>
#include <vector>

#include "api/c_calls.hpp"
#include "c/values.hpp"
#include "garfish/garfish.h"
#include "garfish/model.hpp"
#include "garfish/shard.hpp"
#include "support/allocations.hpp"
#include "support/environment.hpp"
#include "support/scratch.hpp"

namespace garfish::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

static_assert(same(ErrorCode::invalid_argument, GARFISH_ERROR_INVALID_ARGUMENT) &&
              same(ErrorCode::unsupported, GARFISH_ERROR_UNSUPPORTED) &&
              same(ErrorCode::unavailable, GARFISH_ERROR_UNAVAILABLE) &&
              same(ErrorCode::out_of_memory, GARFISH_ERROR_OUT_OF_MEMORY) &&
              same(ErrorCode::io, GARFISH_ERROR_IO) &&
              same(ErrorCode::invalid_file, GARFISH_ERROR_INVALID_FILE) &&
              same(ErrorCode::device, GARFISH_ERROR_DEVICE) &&
              same(ErrorCode::internal, GARFISH_ERROR_INTERNAL) &&
              same(ErrorCode::communication, GARFISH_ERROR_COMMUNICATION) &&
              same(ErrorCode::interrupted, GARFISH_ERROR_INTERRUPTED));
static_assert(same(DType::f32, GARFISH_DTYPE_F32) && same(DType::f16, GARFISH_DTYPE_F16) &&
              same(DType::bf16, GARFISH_DTYPE_BF16) && same(DType::uint8, GARFISH_DTYPE_UINT8) &&
              same(DType::int8, GARFISH_DTYPE_INT8) && same(DType::uint4, GARFISH_DTYPE_UINT4) &&
              same(DType::int4, GARFISH_DTYPE_INT4) && same(DType::e4m3, GARFISH_DTYPE_E4M3) &&
              same(DType::e2m1, GARFISH_DTYPE_E2M1) && same(DType::e8m0, GARFISH_DTYPE_E8M0) &&
              same(DType::int32, GARFISH_DTYPE_INT32) && same(DType::int64, GARFISH_DTYPE_INT64));
static_assert(same(WeightType::int4, GARFISH_WEIGHT_INT4) && same(WeightType::int8, GARFISH_WEIGHT_INT8) &&
              same(WeightType::f32, GARFISH_WEIGHT_F32) && same(WeightType::f16, GARFISH_WEIGHT_F16) &&
              same(WeightType::int4_fast, GARFISH_WEIGHT_INT4_FAST) &&
              same(WeightType::bf16, GARFISH_WEIGHT_BF16) && same(WeightType::tf32, GARFISH_WEIGHT_TF32) &&
              same(WeightType::fp8, GARFISH_WEIGHT_FP8) && same(WeightType::nvfp4, GARFISH_WEIGHT_NVFP4) &&
              same(WeightType::mxfp4, GARFISH_WEIGHT_MXFP4));
static_assert(same(InputRounding::none, GARFISH_ROUNDING_NONE) &&
              same(InputRounding::fp8_static, GARFISH_ROUNDING_FP8_STATIC) &&
              same(InputRounding::fp8_per_token, GARFISH_ROUNDING_FP8_PER_TOKEN) &&
              same(InputRounding::fp8_per_group, GARFISH_ROUNDING_FP8_PER_GROUP) &&
              same(InputRounding::nvfp4, GARFISH_ROUNDING_NVFP4) &&
              same(InputRounding::fp8_per_group_pow2, GARFISH_ROUNDING_FP8_PER_GROUP_POW2));
static_assert(same(Activation::none, GARFISH_ACTIVATION_NONE) &&
              same(Activation::silu, GARFISH_ACTIVATION_SILU) &&
              same(Activation::gelu, GARFISH_ACTIVATION_GELU) &&
              same(Activation::gelu_tanh, GARFISH_ACTIVATION_GELU_TANH) &&
              same(Activation::relu, GARFISH_ACTIVATION_RELU) &&
              same(Activation::relu2, GARFISH_ACTIVATION_RELU2));
static_assert(same(Axis::outputs, GARFISH_AXIS_OUTPUTS) && same(Axis::inputs, GARFISH_AXIS_INPUTS));
static_assert(same(ZeroKind::symmetric, GARFISH_ZERO_SYMMETRIC) &&
              same(ZeroKind::point, GARFISH_ZERO_POINT) && same(ZeroKind::offset, GARFISH_ZERO_OFFSET) &&
              same(Scheme::whole_row, GARFISH_GROUP_WHOLE_ROW));
static_assert(same(QuantizeMethod::absmax, GARFISH_METHOD_ABSMAX) &&
              same(QuantizeMethod::minmax, GARFISH_METHOD_MINMAX) &&
              same(QuantizeMethod::search, GARFISH_METHOD_SEARCH));

constexpr std::int64_t outputs = 3;
constexpr std::int64_t inputs = 32;

/// Works on small integers, so that every result is exact.
class CApi : public CDeviceTest {
 protected:
  std::vector<float> values_of(const garfish_weights* weights) {
    const garfish_matrix dense = blank(GARFISH_DTYPE_F32, outputs, inputs);
    succeeds(garfish_dequantize(weights, &dense, nullptr));
    return download(dense);
  }

  /// Every weight is (5 - 3) * scale, every pre-scale is 0.5, and the bias is 1, 2, 3.
  std::shared_ptr<garfish_weights> weights_with_scale(float scale) {
    const std::vector<std::uint8_t> codes(outputs * inputs, 5);
    const std::vector<std::uint8_t> zeros(outputs * 2, 3);
    const std::vector<float> scales(outputs * 2, scale);
    const std::vector<float> pre_scale(inputs, 0.5F);
    const std::vector<float> bias{1, 2, 3};
    garfish_weights_parts parts{};
    parts.scheme = detail::to_c(Scheme{WeightType::int8, 16, ZeroKind::point});
    parts.codes = copy_of(codes, GARFISH_DTYPE_UINT8, outputs);
    parts.scales = copy_of(scales, GARFISH_DTYPE_F32, outputs);
    parts.zeros = copy_of(zeros, GARFISH_DTYPE_UINT8, outputs);
    parts.pre_scale = copy_of(pre_scale, GARFISH_DTYPE_F32, 1);
    parts.bias = copy_of(bias, GARFISH_DTYPE_F32, 1);
    return own(garfish_weights_destroy, garfish_weights_create, &parts);
  }

  static std::shared_ptr<garfish_linear> layer_of(const garfish_weights* weights,
                                                  const garfish_linear_options* options = nullptr) {
    return own(garfish_linear_destroy, garfish_linear_create, weights, GARFISH_DTYPE_F16, here(), options);
  }

  /// The outputs for one row of ones. Checks that the call allocates nothing.
  std::vector<float> forward(const garfish_linear* layer, const garfish_forward_options* options = nullptr) {
    return forward(layer, upload(std::vector<float>(inputs, 1), GARFISH_DTYPE_F16, 1), options);
  }

  std::vector<float> forward(const garfish_linear* layer, const garfish_matrix& x,
                             const garfish_forward_options* options) {
    const garfish_matrix y = blank(GARFISH_DTYPE_F16, 1, outputs);
    std::size_t size = 0;
    succeeds(garfish_linear_workspace_size(layer, 1, &size));
    void* workspace = allocate(size);
    const std::int64_t allocations = allocation_count();
    succeeds(garfish_linear_forward(layer, &x, &y, workspace, size, nullptr, options));
    EXPECT_EQ(allocation_count(), allocations);
    succeeds(garfish_synchronize(here(), nullptr));
    return download(y);
  }
};

GARFISH_ON_EACH_DEVICE(CApi);

TEST_P(CApi, RunsALayerWithEveryPart) {
  garfish_linear_options options{};
  options.no_dependent_launch = options.portable = true;
  garfish_forward_options doubled{};
  doubled.alpha = 2;
  doubled.has_alpha = true;
  constexpr garfish_forward_options zeros{};
  const auto weights = weights_with_scale(1);
  EXPECT_THAT(forward(layer_of(weights.get()).get()), ElementsAre(33, 34, 35));
  EXPECT_THAT(forward(layer_of(weights.get(), &options).get(), &doubled), ElementsAre(65, 66, 67));
  EXPECT_THAT(forward(layer_of(weights.get()).get(), &zeros), ElementsAre(33, 34, 35));
}

TEST_P(CApi, RunsFp8WithOneScaleOnRoundedInput) {
  constexpr std::uint8_t e4m3_two = 0x40;
  garfish_weights_parts parts{};
  parts.scheme.weight_type = GARFISH_WEIGHT_FP8;
  parts.scheme.input_rounding = GARFISH_ROUNDING_FP8_PER_TOKEN;
  parts.scheme.group_outputs = GARFISH_GROUP_ALL_OUTPUTS;
  parts.codes = copy_of(std::vector(outputs * inputs, e4m3_two), GARFISH_DTYPE_E4M3, outputs);
  parts.scales = upload({0.25F}, GARFISH_DTYPE_F32, 1);
  parts.channel_scale = upload({1, 2, 3}, GARFISH_DTYPE_F32, 1);
  const auto layer = layer_of(own(garfish_weights_destroy, garfish_weights_create, &parts).get());

  const garfish_matrix x = copy_of(std::vector(inputs, e4m3_two), GARFISH_DTYPE_E4M3, 1);
  const garfish_matrix input_scales = upload({0.5F}, GARFISH_DTYPE_F32, 1);
  garfish_forward_options options{};
  options.input_scales = &input_scales;
  options.device_alpha = static_cast<const float*>(upload({-2}, GARFISH_DTYPE_F32, 1).data);
  EXPECT_THAT(forward(layer.get(), x, &options), ElementsAre(-32, -64, -96));
}

TEST_P(CApi, SlicesAndFuses) {
  const auto slice_of = [&](float scale, std::int64_t begin, std::int64_t end) {
    return own(garfish_weights_destroy, garfish_weights_slice, weights_with_scale(scale).get(),
               GARFISH_AXIS_OUTPUTS, begin, end, nullptr);
  };
  const auto last = slice_of(1, 2, 3);
  const auto first = slice_of(-1, 0, 2);
  const std::vector<const garfish_weights*> layers{last.get(), first.get()};
  const auto fused =
      own(garfish_weights_destroy, garfish_weights_fuse, layers.data(), layers.size(), nullptr);
  EXPECT_THAT(forward(layer_of(fused.get()).get()), ElementsAre(35, -31, -30));
}

TEST_P(CApi, AppliesAGateWithItsLimitAndOffset) {
  const auto gate = weights_with_scale(1);
  const auto up = weights_with_scale(-1);
  const std::vector<const garfish_weights*> layers{gate.get(), up.get()};
  bool can_fuse = false;
  succeeds(garfish_weights_can_fuse(layers.data(), layers.size(), nullptr, &can_fuse));
  EXPECT_TRUE(can_fuse);

  const garfish_gate formula{.activation = GARFISH_ACTIVATION_RELU, .limit = 34, .slope = 0, .up_offset = 1};
  const auto both =
      own(garfish_weights_destroy, garfish_weights_gated, gate.get(), up.get(), &formula, nullptr);
  EXPECT_THAT(forward(layer_of(both.get()).get()), ElementsAre(33 * -30, 34 * -29, 34 * -28));
}

TEST_P(CApi, AppliesNormsResidualsAndAnActivation) {
  const auto row_of = [&](float value, std::int64_t columns) {
    return upload(std::vector<float>(columns, value), GARFISH_DTYPE_F16, 1);
  };
  const garfish_matrix sum = row_of(3, inputs);
  const garfish_matrix residual = upload({-77, -96, -125}, GARFISH_DTYPE_F16, 1);
  const garfish_matrix normed = row_of(0, outputs);
  const garfish_norm norm{.weight = row_of(-0.75F, inputs), .epsilon = 0, .weight_offset = 1};
  const garfish_norm next_norm{.weight = row_of(2, outputs), .epsilon = 48, .weight_offset = 0};
  garfish_forward_options options{};
  options.norm = &norm;
  options.input_residual = options.input_sum = &sum;
  options.activation = GARFISH_ACTIVATION_RELU2;
  options.residual = &residual;
  options.next_norm = &next_norm;
  options.normed = &normed;

  // The norm makes each input 0.25, so the outputs are the squares of 9, 10 and 11.
  EXPECT_THAT(forward(layer_of(weights_with_scale(1).get()).get(), &options), ElementsAre(4, 4, -4));
  EXPECT_THAT(download(sum), Each(4));
  EXPECT_THAT(download(normed), ElementsAre(1, 1, -1));

  const garfish_matrix x = row_of(-8, inputs);
  succeeds(garfish_rms_norm(&x, &norm, &x, nullptr, &sum, &sum));
  EXPECT_THAT(download(sum), Each(-4));
  EXPECT_THAT(download(x), Each(-0.25F));
}

TEST_P(CApi, RebindsACloneWithoutAllocating) {
  const auto first = weights_with_scale(1);
  const auto second = weights_with_scale(-1);
  garfish_layer_spec spec{};
  std::size_t size = 0;
  succeeds(garfish_layer_spec_of(first.get(), GARFISH_DTYPE_F16, &spec));
  succeeds(garfish_packed_size(&spec, &size));
  void* one = allocate(size);
  void* other = allocate(size);
  const auto layer =
      own(garfish_linear_destroy, garfish_linear_create_over, &spec, one, size, here(), nullptr);
  const auto clone = own(garfish_linear_destroy, garfish_linear_clone, layer.get());
  succeeds(garfish_pack(first.get(), GARFISH_DTYPE_F16, one, size, here(), nullptr));
  succeeds(garfish_pack(second.get(), GARFISH_DTYPE_F16, other, size, here(), nullptr));
  succeeds(garfish_synchronize(here(), nullptr));

  const std::int64_t allocations = allocation_count();
  succeeds(garfish_linear_rebind(clone.get(), other, size));
  succeeds(garfish_linear_settle(clone.get()));
  EXPECT_EQ(allocation_count(), allocations);

  EXPECT_EQ(garfish_linear_rebind(layer.get(), other, size - 1), GARFISH_ERROR_INVALID_ARGUMENT);
  EXPECT_THAT(forward(layer.get()), ElementsAre(33, 34, 35));
  EXPECT_THAT(forward(clone.get()), ElementsAre(-31, -30, -29));
}

TEST_P(CApi, UnpacksWhatItPacked) {
  const auto layer = layer_of(weights_with_scale(0.25F).get());
  garfish_layer_spec spec{};
  succeeds(garfish_linear_get_spec(layer.get(), &spec));
  const Scheme scheme{WeightType::int8, 16, ZeroKind::point};
  EXPECT_EQ(detail::from_c(spec), (LayerSpec{scheme, outputs, inputs, DType::f16, DType::f32, true, true}));

  const auto unpacked = own(garfish_weights_destroy, garfish_linear_weights, layer.get(), nullptr);
  EXPECT_THAT(values_of(unpacked.get()), Each(0.5F));

  const auto on_host = own(garfish_weights_destroy, garfish_weights_to, unpacked.get(), host, nullptr);
  garfish_weights_parts parts{};
  succeeds(garfish_weights_get_parts(on_host.get(), &parts));
  ASSERT_EQ(parts.bias.device.type, GARFISH_DEVICE_CPU);
  EXPECT_EQ(static_cast<const float*>(parts.bias.data)[2], 3);
  EXPECT_EQ(static_cast<const std::uint8_t*>(parts.zeros.data)[0], 3);
}

TEST_P(CApi, QuantizesATransposedMatrix) {
  // Output n holds the 16 multiples of 2^n from zero up, which four bits with an offset hold exactly.
  std::vector<float> by_output(outputs * inputs);
  std::vector<float> by_input(outputs * inputs);
  for (std::int64_t n = 0; n < outputs; ++n) {
    for (std::int64_t k = 0; k < inputs; ++k) {
      by_output[n * inputs + k] = by_input[k * outputs + n] = static_cast<float>((k % 16) << n);
    }
  }
  garfish_matrix dense = upload(by_input, GARFISH_DTYPE_BF16, inputs);
  std::swap(dense.rows, dense.columns);
  std::swap(dense.row_stride, dense.column_stride);
  const garfish_scheme scheme = detail::to_c(Scheme{WeightType::int4, 32, ZeroKind::offset});
  const auto weights =
      own(garfish_weights_destroy, garfish_quantize, &dense, &scheme, GARFISH_METHOD_MINMAX, nullptr);
  EXPECT_EQ(values_of(weights.get()), by_output);
}

using CApiCheckpoint = ScratchTest;

TEST_F(CApiCheckpoint, GivesWeightsThatOutliveIt) {
  const std::filesystem::path folder = path();
  write_sample_model(folder / "dense", {.hidden_size = 64, .blocks = 1});
  quantize_model(folder / "dense", folder / "quantized");
  garfish_checkpoint* missing = nullptr;
  expect_failure(garfish_checkpoint_open((folder / "absent").c_str(), nullptr, &missing), GARFISH_ERROR_IO,
                 "absent");

  auto checkpoint =
      own(garfish_checkpoint_destroy, garfish_checkpoint_open, (folder / "quantized").c_str(), nullptr);
  std::size_t count = 0;
  const char* name = nullptr;
  succeeds(garfish_checkpoint_layer_count(checkpoint.get(), &count));
  EXPECT_EQ(count, 7);
  expect_failure(garfish_checkpoint_layer_name(checkpoint.get(), count, &name),
                 GARFISH_ERROR_INVALID_ARGUMENT, "no layer 7");
  succeeds(garfish_checkpoint_layer_name(checkpoint.get(), 0, &name));
  EXPECT_STREQ(name, "model.layers.0.mlp.down_proj");
  const auto weights = own(garfish_weights_destroy, garfish_checkpoint_weights, checkpoint.get(), name);
  checkpoint.reset();
  std::filesystem::remove_all(folder);

  const auto layer =
      own(garfish_linear_destroy, garfish_linear_create, weights.get(), GARFISH_DTYPE_BF16, host, nullptr);
  garfish_layer_spec spec{};
  succeeds(garfish_linear_get_spec(layer.get(), &spec));
  EXPECT_EQ(spec.outputs, 64);
}

TEST_F(CApiCheckpoint, ChangesSchemesOnRequest) {
  write_sample_model(path("dense"), {.hidden_size = 64, .blocks = 1});
  QuantizeModelOptions options;
  options.scheme = Scheme::parse("w4a8");
  quantize_model(path("dense"), path("w4a8"), options);
  const auto scheme_after = [&](const garfish_checkpoint_options& how) {
    const auto checkpoint =
        own(garfish_checkpoint_destroy, garfish_checkpoint_open, path("w4a8").c_str(), &how);
    const auto weights = own(garfish_weights_destroy, garfish_checkpoint_weights, checkpoint.get(),
                             "model.layers.0.mlp.up_proj");
    garfish_weights_parts parts{};
    succeeds(garfish_weights_get_parts(weights.get(), &parts));
    return parts.scheme;
  };
  EXPECT_EQ(scheme_after({}).input_rounding, GARFISH_ROUNDING_FP8_PER_TOKEN);
  EXPECT_EQ(scheme_after({.weight_only = true, .fast_w4a8 = false}).input_rounding, GARFISH_ROUNDING_NONE);
  EXPECT_EQ(scheme_after({}).weight_type, GARFISH_WEIGHT_INT4);
  EXPECT_EQ(scheme_after({.weight_only = false, .fast_w4a8 = true}).weight_type, GARFISH_WEIGHT_INT4_FAST);
}

TEST(CApiValues, KeepEveryMemberOfASpec) {
  for (const std::int32_t group_outputs : {1, 128, Scheme::all_outputs}) {
    const Scheme scheme{WeightType::fp8, 128, ZeroKind::symmetric, InputRounding::fp8_static, group_outputs};
    const LayerSpec spec{scheme,
                         3,
                         5,
                         DType::f16,
                         DType::f32,
                         true,
                         false,
                         true,
                         DType::bf16,
                         7,
                         Gate{Activation::silu, 7, 1.702F, 1}};
    EXPECT_EQ(detail::from_c(detail::to_c(spec)), spec);
  }
  EXPECT_EQ(detail::from_c(garfish_scheme{}).group_outputs, 1);
}

TEST(CApiErrors, NameTheCause) {
  std::size_t size = 0;
  garfish_layer_spec spec{};
  expect_failure(garfish_packed_size(nullptr, &size), GARFISH_ERROR_INVALID_ARGUMENT, "'spec' is null");
  expect_failure(garfish_buffer_create(1, host, nullptr), GARFISH_ERROR_INVALID_ARGUMENT, "handle is null");
  expect_failure(garfish_synchronize({7, 0}, nullptr), GARFISH_ERROR_INVALID_ARGUMENT, "device type 7");
  expect_failure(garfish_synchronize({GARFISH_DEVICE_CUDA, 999}, nullptr), GARFISH_ERROR_UNAVAILABLE, "999");
  spec.scheme.group_size = 48;
  expect_failure(garfish_packed_size(&spec, &size), GARFISH_ERROR_UNSUPPORTED, "group size 48");
  spec.scheme.weight_type = 99;
  expect_failure(garfish_packed_size(&spec, &size), GARFISH_ERROR_INVALID_ARGUMENT, "weight type 99");

  const garfish_weights_parts empty{};
  garfish_weights* weights = nullptr;
  expect_failure(garfish_weights_create(&empty, &weights), GARFISH_ERROR_INVALID_ARGUMENT, "0 outputs");
}

TEST(CApiErrors, LeaveANullHandle) {
  const auto earlier = own(garfish_buffer_destroy, garfish_buffer_create, 1, host);
  garfish_buffer* buffer = earlier.get();
  EXPECT_EQ(garfish_buffer_create(std::size_t{1} << 62, host, &buffer), GARFISH_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(buffer, nullptr);
  EXPECT_EQ(garfish_buffer_data(buffer), nullptr);
  garfish_buffer_destroy(buffer);
}

TEST(CApiErrors, BelongToTheirThread) {
  garfish_linear_settle(nullptr);
  std::thread([] {
    EXPECT_STREQ(garfish_last_error(), "");
    expect_failure(garfish_preferred_device(nullptr), GARFISH_ERROR_INVALID_ARGUMENT, "'device'");
  }).join();
  EXPECT_THAT(garfish_last_error(), HasSubstr("'layer'"));
}

TEST(CApiTuning, StopsWhenAskedAndHandsItsResultsOnAsBytes) {
  const std::vector<float> values(std::size_t{64} * 512);
  garfish_weights_parts parts{};
  parts.scheme.weight_type = GARFISH_WEIGHT_F32;
  parts.codes = garfish_matrix_of(values.data(), GARFISH_DTYPE_F32, 64, 512, host);
  const auto weights = own(garfish_weights_destroy, garfish_weights_create, &parts);
  garfish_layer_spec spec{};
  succeeds(garfish_layer_spec_of(weights.get(), GARFISH_DTYPE_F32, &spec));

  const auto cache = own(garfish_cache_destroy, garfish_cache_open, nullptr);
  garfish_linear_options layer_options{};
  layer_options.cache = cache.get();
  garfish_tune_options options{};
  options.budget_seconds = 1000;
  options.progress = [](std::int64_t tokens, std::size_t, std::size_t, void*) { return tokens <= 2; };
  bool complete = true;
  succeeds(garfish_tune(&spec, host, &layer_options, &options, &complete));
  EXPECT_FALSE(complete);

  const auto bytes = own(garfish_buffer_destroy, garfish_cache_to_bytes, cache.get());
  const auto copy = own(garfish_cache_destroy, garfish_cache_from_bytes, garfish_buffer_data(bytes.get()),
                        garfish_buffer_size(bytes.get()));
  layer_options.cache = copy.get();
  const auto layer = own(garfish_linear_destroy, garfish_linear_create, weights.get(), GARFISH_DTYPE_F32,
                         host, &layer_options);
  for (const std::int64_t tokens : {2, 3}) {
    bool is_tuned = false;
    succeeds(garfish_linear_is_tuned(layer.get(), tokens, &is_tuned));
    EXPECT_EQ(is_tuned, tokens == 2);
  }
}

TEST(CApiSettings, RouteWarnings) {
  std::string heard;
  const auto listen = [](const char* message, void* text) { *static_cast<std::string*>(text) += message; };
  succeeds(garfish_set_warning_handler(listen, &heard));
  detail::warn(std::string_view("first, and no more").substr(0, 5));
  succeeds(garfish_set_warning_handler(nullptr, nullptr));
  detail::warn("second");
  EXPECT_EQ(heard, "first");
}

TEST(CApiSettings, MatchTheLibrary) {
  EXPECT_STREQ(garfish_version(), version());
  garfish_device preferred{-1, -1};
  succeeds(garfish_preferred_device(&preferred));
  EXPECT_EQ(detail::from_c(preferred), Device::preferred());
  succeeds(garfish_set_cpu_threads(3));
  EXPECT_EQ(cpu_threads(), 3);
  succeeds(garfish_set_cpu_threads(0));
}

}  // namespace
}  // namespace garfish::testing
