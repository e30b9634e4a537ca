#include <limits>

#include "quantizer/float_quantizer.hpp"
#include "support/environment.hpp"
#include "weights/dense_sample.hpp"
#include "weights/view.hpp"

namespace garfish::testing {
namespace {

using detail::WeightsView;

constexpr std::array methods{QuantizeMethod::absmax, QuantizeMethod::search};
const Scheme nvfp4 = Scheme::parse("nvfp4a16");
const Scheme mxfp4 = Scheme::parse("mxfp4a16");

constexpr Scheme fp8(std::int32_t group_outputs, std::int32_t group_size) {
  return {.weight_type = WeightType::fp8, .group_size = group_size, .group_outputs = group_outputs};
}

const std::array fp8_schemes{fp8(1, Scheme::whole_row), fp8(Scheme::all_outputs, Scheme::whole_row),
                             fp8(128, 128), fp8(1, 128), fp8(5, 256)};

std::vector<Scheme> float_schemes() {
  std::vector<Scheme> schemes(fp8_schemes.begin(), fp8_schemes.end());
  schemes.insert(schemes.end(), {nvfp4, mxfp4});
  return schemes;
}

double step_at(const WeightsView& weights, std::int64_t output, std::int64_t input) {
  return double{weights.scale(output, weights.group_of(input))} * weights.channel_scale_of(output);
}

double value_at(const WeightsView& weights, std::int64_t output, std::int64_t input) {
  return weights.level(output, input, 0) * step_at(weights, output, input);
}

/// Tries every code, with the scale that the weight was given.
void expect_nearest_codes(const DenseSample& dense, const WeightsView& weights) {
  const DType dtype = weights.codes.dtype;
  for (std::int64_t output = 0; output < weights.outputs(); ++output) {
    for (std::int64_t input = 0; input < weights.inputs(); ++input) {
      const double weight = dense.at(output, input);
      double least = std::numeric_limits<double>::infinity();
      for (int code = 0; code < 1 << bit_width(dtype); ++code) {
        const double value = detail::load_float(&code, dtype, 0) * step_at(weights, output, input);
        least = std::fmin(least, std::fabs(value - weight));
      }
      // The quotient is rounded to f32 first.
      ASSERT_LE(std::fabs(value_at(weights, output, input) - weight), least + 0x1p-22 * std::fabs(weight))
          << describe(weights.scheme, dense.matrix().dtype) << " at " << output << ", " << input;
    }
  }
}

TEST(QuantizeFloats, GivesEachWeightItsNearestCode) {
  for (const DType dtype : float_types) {
    const DenseSample dense = awkward_sample(dtype, 139);
    for (const Scheme& scheme : float_schemes()) {
      const Weights weights = quantize(dense.matrix(), scheme, QuantizeMethod::search);
      detail::check_group_values(WeightsView(weights));
      expect_nearest_codes(dense, WeightsView(weights));
    }
  }
}

TEST(QuantizeFloats, PutsTheLargestWeightOfEachBlockOnTheLargestFp8) {
  const DenseSample dense(DType::f32, 140, 300);
  for (const Scheme& scheme : fp8_schemes) {
    const Weights weights = quantize(dense.matrix(), scheme, QuantizeMethod::absmax);
    const WeightsView view(weights);
    std::vector<float> largest(weights.scales.rows * view.groups());
    for (std::int64_t output = 0; output < view.outputs(); ++output) {
      for (std::int64_t input = 0; input < view.inputs(); ++input) {
        float& block = largest[(scheme.scale_rows(output + 1) - 1) * view.groups() + view.group_of(input)];
        block = std::max(block, std::fabs(dense.at(output, input)));
      }
    }
    for (std::int64_t block = 0; block < std::ssize(largest); ++block)
      ASSERT_EQ(detail::load<float>(weights.scales.data, block), largest[block] / 448) << block;
  }
}

TEST(QuantizeFloats, ChoosesFp4ScalesAsDocumented) {
  const DenseSample dense(DType::f32, 4, 32, Arrangement::rows, 0);
  const std::array largest{6.0F * 448 * 4, -6.99F, 7.0F, 0.0F};
  for (int output = 0; output < 4; ++output) dense.set(output, 3, largest[output]);
  const auto steps = [&](const Scheme& scheme) {
    const Weights weights = quantize(dense.matrix(), scheme, QuantizeMethod::absmax);
    const WeightsView view(weights);
    return std::vector{step_at(view, 0, 0), step_at(view, 1, 0), step_at(view, 2, 0), step_at(view, 3, 0),
                       double{view.channel_scale_of(3)}};
  };
  EXPECT_THAT(steps(nvfp4), ::testing::ElementsAre(448 * 4, 1.125, 1.125, 0, 4));
  EXPECT_THAT(steps(mxfp4), ::testing::ElementsAre(2048, 1, 2, 0x1p-127, 1));
}

TEST(QuantizeFloats, SearchLosesInNoGroupAndWinsOverall) {
  const DenseSample dense(DType::bf16, 24, 256);
  for (const Scheme& scheme : {nvfp4, mxfp4}) {
    const auto errors = [&](QuantizeMethod method) {
      const Weights weights = quantize(dense.matrix(), scheme, method);
      const WeightsView view(weights);
      std::vector<double> sums(view.outputs() * view.groups());
      for (std::int64_t output = 0; output < view.outputs(); ++output) {
        for (std::int64_t input = 0; input < view.inputs(); ++input) {
          sums[output * view.groups() + view.group_of(input)] +=
              std::pow(value_at(view, output, input) - dense.at(output, input), 2);
        }
      }
      return sums;
    };
    const std::vector<double> searched = errors(QuantizeMethod::search);
    const std::vector<double> usual = errors(QuantizeMethod::absmax);
    EXPECT_THAT(searched, ::testing::Pointwise(::testing::Le(), usual));
    EXPECT_NE(searched, usual);
  }
}

class QuantizeFloatsAnywhere : public DeviceTest {};
GARFISH_ON_EACH_DEVICE(QuantizeFloatsAnywhere);

TEST_P(QuantizeFloatsAnywhere, GivesTheSameBytes) {
  const auto bytes = [](const Weights& weights) {
    const float global_scale = WeightsView(weights.to(Device::cpu())).channel_scale_of(0);
    return std::pair(bytes_of(weights), global_scale);
  };
  const auto compare = [&](const DenseSample& row_major, DenseSample arranged) {
    const ConstMatrix other = arranged.on(device());
    for (const Scheme& scheme : float_schemes()) {
      for (const QuantizeMethod method : methods) {
        EXPECT_TRUE(bytes(quantize(other, scheme, method)) ==
                    bytes(quantize(row_major.matrix(), scheme, method)))
            << describe(scheme, other.dtype) << ", method " << static_cast<int>(method);
      }
    }
  };
  for (const DType dtype : float_types)
    compare(awkward_sample(dtype, 301), awkward_sample(dtype, 301, Arrangement::scattered));
  compare({DType::bf16, 140, 272}, {DType::bf16, 140, 272, Arrangement::columns});
}

TEST_P(QuantizeFloatsAnywhere, NamesTheFirstWeightThatIsNotFinite) {
  for (const float fault :
       {-std::numeric_limits<float>::infinity(), std::numeric_limits<float>::quiet_NaN()}) {
    DenseSample dense(DType::bf16, 20, 400, Arrangement::padded_columns);
    dense.set(5, 275, fault);
    dense.set(6, 0, fault);
    for (const Scheme& scheme : float_schemes()) {
      EXPECT_THAT([&] { quantize(dense.on(device()), scheme, QuantizeMethod::absmax); },
                  throws_error("output 5, input 275 is not finite"));
    }
  }
}

TEST_P(QuantizeFloatsAnywhere, SampleWeightsHaveTheirSpec) {
  for (const char* name : {"w4a8", "fp8", "nvfp4", "mxfp4a16"}) {
    for (const bool has_extras : {false, true}) {
      LayerSpec spec{Scheme::parse(name), 24, 200, DType::f16};
      spec.scale_dtype = spec.scheme.scale_dtype(DType::f32);
      spec.has_pre_scale = spec.has_bias = spec.has_channel_scale = has_extras;
      spec.pre_scale_dtype = has_extras ? DType::bf16 : DType::f32;
      spec.order_length = has_extras ? 270 : 0;
      const Weights weights = sample_weights(spec, device()).to(Device::cpu());
      EXPECT_EQ(LayerSpec::of(weights, DType::f16), spec) << name;
      detail::check_group_values(WeightsView(weights));
    }
  }
}

}  // namespace
}  // namespace garfish::testing
