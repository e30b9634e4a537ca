#include "support/layers.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "core/random.hpp"
#include "devices/backends.hpp"
#include "diagnostics/output_check.hpp"
#include "quantizer/float_quantizer.hpp"

namespace garfish::testing {
namespace {

/// Every byte is random, which is much quicker than choosing each code.
Tensor random_codes(const LayerSpec& spec, std::uint64_t seed) {
  Tensor codes(spec.scheme.dtype(), spec.outputs, spec.inputs);
  const Buffer& buffer = codes.buffer();
  for (std::size_t byte = 0; byte < buffer.size(); byte += 8) {
    const std::uint64_t bits = detail::random_bits(seed, static_cast<std::int64_t>(byte));
    std::memcpy(buffer.data() + byte, &bits, std::min(sizeof bits, buffer.size() - byte));
  }
  if (spec.scheme.dtype() == DType::e4m3) {
    for (const std::byte nan : {std::byte{0x7F}, std::byte{0xFF}})
      std::ranges::replace(buffer.bytes(), nan, nan & std::byte{0x80});
  }
  return codes;
}

/// Shuffled, with the padding among the inputs.
Tensor random_order(const LayerSpec& spec, std::uint64_t seed) {
  std::vector<float> order(spec.order_length, -1);
  std::iota(order.begin(), order.begin() + spec.inputs, 0.0F);
  std::shuffle(order.begin(), order.end(), std::mt19937_64(seed));
  return {DType::int32, 1, spec.order_length, [&](auto, auto position) { return order[position]; }};
}

ValueAt normal(float mean, float deviation, std::uint64_t seed) {
  return [=](std::int64_t row, std::int64_t column) {
    return mean + deviation * detail::random_normal(seed, row << 24 | column);
  };
}

ValueAt random_scales(const Scheme& scheme, std::uint64_t seed) {
  if (scheme.dtype() != DType::e2m1)
    return normal(0, scheme.weight_bits() == 4 ? 0.2F / 16 : 0.2F / 256, seed);
  // These reach the subnormals of e4m3.
  return [exponent = normal(-4, 2, seed)](auto row, auto group) { return std::exp2(exponent(row, group)); };
}

}  // namespace

void set_part(Weights& weights, ConstMatrix Weights::* part, const Tensor& tensor) {
  weights.*part = tensor.view();
  weights.owners.push_back(tensor.buffer().owner());
}

Weights random_weights(const LayerSpec& spec, std::uint64_t seed) {
  if (spec.scheme.is_dense()) return sample_weights(spec, Device::cpu());
  const std::int64_t groups = spec.scheme.group_count(std::max(spec.inputs, spec.order_length));
  const int code_count = 1 << spec.scheme.weight_bits();
  const ValueAt any_code = [=](std::int64_t row, std::int64_t column) {
    return static_cast<float>(detail::random_bits(seed + 100, row << 24 | column) % code_count);
  };
  Weights weights;
  weights.scheme = spec.scheme;
  set_part(weights, &Weights::codes, random_codes(spec, seed));
  set_part(weights, &Weights::scales,
           {spec.scale_dtype, spec.scheme.scale_rows(spec.outputs), groups,
            random_scales(spec.scheme, seed + 200)});
  if (spec.scheme.zero_kind == ZeroKind::point) {
    set_part(weights, &Weights::zeros, {DType::uint8, spec.outputs, groups, any_code});
  } else if (spec.scheme.zero_kind == ZeroKind::offset) {
    set_part(weights, &Weights::zeros,
             {spec.scale_dtype, spec.outputs, groups, normal(0, 0.05F, seed + 300)});
  }
  if (spec.has_pre_scale) {
    set_part(weights, &Weights::pre_scale,
             {spec.pre_scale_dtype, 1, spec.inputs, normal(1, 0.3F, seed + 400)});
  }
  if (spec.has_bias) {
    set_part(weights, &Weights::bias, {spec.activation_dtype, 1, spec.outputs, normal(0, 1, seed + 500)});
  }
  if (spec.has_channel_scale)
    set_part(weights, &Weights::channel_scale, {DType::f32, 1, spec.outputs, normal(0, 2, seed + 600)});
  if (spec.order_length > 0) set_part(weights, &Weights::input_order, random_order(spec, seed + 700));
  // A few Gaussian activations saturate with this.
  if (detail::uses_input_scale(spec.scheme.input_rounding)) weights.input_scale = 0.007F;
  weights.gate = spec.gate;
  return weights;
}

Weights weights_of(const Scheme& scheme, std::int64_t outputs, std::int64_t inputs, const ValueAt& level_at,
                   const ValueAt& scale_at) {
  Weights weights;
  weights.scheme = scheme;
  const DType signed_integer = scheme.weight_bits() == 4 ? DType::int4 : DType::int8;
  set_part(weights, &Weights::codes,
           {detail::has_integer_codes(scheme) ? signed_integer : scheme.dtype(), outputs, inputs, level_at});
  set_part(
      weights, &Weights::scales,
      {scheme.scale_dtype(DType::f32), scheme.scale_rows(outputs), scheme.group_count(inputs), scale_at});
  return weights;
}

std::vector<LayerSpec> all_schemes(std::int64_t outputs, std::int64_t inputs,
                                   const std::vector<int>& group_sizes) {
  std::vector<LayerSpec> specs;
  for (const WeightType type : {WeightType::int4, WeightType::int8}) {
    for (const DType dtype : {DType::f16, DType::bf16}) {
      for (const ZeroKind zero : {ZeroKind::symmetric, ZeroKind::point, ZeroKind::offset}) {
        for (const int group_size : group_sizes)
          specs.push_back({{type, group_size, zero}, outputs, inputs, dtype, dtype});
      }
    }
  }
  return specs;
}

std::vector<LayerSpec> float_schemes(std::int64_t outputs, std::int64_t inputs) {
  using enum InputRounding;
  constexpr ZeroKind symmetric = ZeroKind::symmetric;
  constexpr std::int32_t row = Scheme::whole_row;
  const Scheme schemes[] = {{WeightType::int4, 128, symmetric, fp8_per_token},
                            {WeightType::int4, 128, ZeroKind::point, fp8_static},
                            {WeightType::int4, 256, symmetric, fp8_per_group},
                            {WeightType::int4, 32, ZeroKind::offset, fp8_per_token},
                            {WeightType::int4_fast, 128, symmetric, fp8_per_token},
                            {WeightType::int4_fast, 256, ZeroKind::point, fp8_static},
                            {WeightType::fp8, row, symmetric, fp8_static, Scheme::all_outputs},
                            {WeightType::fp8, row, symmetric, fp8_per_token},
                            {WeightType::fp8, 128, symmetric, fp8_per_group, 128},
                            {WeightType::fp8, 128, symmetric, fp8_per_group_pow2, 128},
                            {WeightType::fp8, row},
                            {WeightType::fp8, 128, symmetric, none, 128},
                            Scheme::parse("nvfp4a16"),
                            Scheme::parse("nvfp4"),
                            Scheme::parse("mxfp4a16")};
  std::vector<LayerSpec> specs;
  for (const Scheme& scheme : schemes) {
    for (const DType dtype : {DType::f16, DType::bf16}) {
      const DType scale_dtype = detail::has_integer_codes(scheme) ? DType::f16 : DType::f32;
      specs.push_back({scheme, outputs, inputs, dtype, scheme.scale_dtype(scale_dtype)});
    }
  }
  return specs;
}

std::vector<LayerSpec> dense_schemes(std::int64_t outputs, std::int64_t inputs) {
  std::vector<LayerSpec> specs;
  for (const char* name : {"f32", "tf32", "f16", "bf16"}) {
    const Scheme scheme = Scheme::parse(name);
    specs.push_back({scheme, outputs, inputs, scheme.dtype(), scheme.dtype()});
  }
  return specs;
}

std::vector<Linear> all_tactics(const Weights& weights, DType activation_dtype, Device device) {
  std::vector<Linear> layers;
  for (const bool portable : {false, true}) {
    const Linear layer(weights, activation_dtype, device, {.portable = portable});
    for (const Tactic& tactic : layer.tactics(1)) layers.push_back(layer.with_tactic(tactic));
  }
  return layers;
}

void run(const Linear& layer, const ConstMatrix& x, const Matrix& y, const ForwardOptions& options) {
  // Allocating on a GPU takes far longer than a small call, so the memory is kept from one to the next.
  static thread_local Buffer memory;
  const std::size_t size = layer.workspace_size(x.rows);
  if (memory.device() != layer.device() || memory.size() < size) memory = Buffer(size, layer.device());
  if (size > 0) detail::backend_of(layer.device()).memory().fill(memory.data(), 0xFF, size, nullptr);
  layer.forward(x, y, memory.bytes().first(size), nullptr, options);
  synchronize(layer.device());
}

std::vector<float> outputs_of(const Linear& layer, const ConstMatrix& x, float alpha) {
  const Tensor y(layer.spec().activation_dtype, x.rows, layer.spec().y_columns(), layer.device());
  run(layer, x, y.view(), {.alpha = alpha});
  return values_of(y.view());
}

::testing::AssertionResult passed(const Verification& verification) {
  return ::testing::AssertionResult(verification.passed)
         << "the worst error is " << verification.worst_error << " of its bound, and the relative error is "
         << verification.relative_error;
}

::testing::AssertionResult is_norm_of(const ConstMatrix& normed, const ConstMatrix& rows,
                                      const RmsNorm& norm) {
  const std::vector<float> actual = values_of(normed);
  const std::vector<float> values = values_of(rows);
  const std::vector<float> weights = values_of(norm.weight);
  const double unit = detail::unit_roundoff(rows.dtype) + 0x1p-19;
  const double smallest_normal = rows.dtype == DType::f16 ? 0x1p-14 : 0x1p-126;
  for (std::size_t first = 0; first < values.size(); first += weights.size()) {
    double squares = 0;
    for (const double value : std::span(values).subspan(first, weights.size())) squares += value * value;
    const double root = std::sqrt(squares / static_cast<double>(weights.size()) + norm.epsilon);
    for (std::size_t column = 0; column < weights.size(); ++column) {
      const double exact = values[first + column] / root * (double{weights[column]} + norm.weight_offset);
      if (std::abs(actual[first + column] - exact) <= unit * (std::abs(exact) + smallest_normal)) continue;
      return ::testing::AssertionFailure()
             << "normed element " << first + column << " is " << actual[first + column] << ", not " << exact;
    }
  }
  return ::testing::AssertionSuccess();
}

std::vector<float> sums_of(const ConstMatrix& one, const ConstMatrix& other) {
  std::vector<float> sums = values_of(one);
  std::ranges::transform(sums, values_of(other), sums.begin(), [&](float first, float second) {
    return detail::round_to(one.dtype, first + second);
  });
  return sums;
}

void expect_every_output(const Weights& weights, const Tensor& x, float expected, float alpha) {
  for (const Linear& layer : all_tactics(weights, x.view().dtype, x.view().device)) {
    ASSERT_THAT(outputs_of(layer, x.view(), alpha), ::testing::Each(expected))
        << layer.spec().description() << ", " << layer.tactic(1).name();
  }
}

::testing::AssertionResult are_identical(const std::vector<float>& values,
                                         const std::vector<float>& expected) {
  const auto are_same = [](float one, float other) {
    return std::isnan(one) ? std::isnan(other) : one == other && std::signbit(one) == std::signbit(other);
  };
  if (values.size() != expected.size()) return ::testing::AssertionFailure() << "the sizes differ";
  const auto [value, wanted] = std::ranges::mismatch(values, expected, are_same);
  if (value == values.end()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "element " << value - values.begin() << " is " << *value << ", not " << *wanted;
}

void expect_all_tactics_right(const Weights& weights, DType activation_dtype, Device device,
                              const std::vector<std::int64_t>& token_counts, float alpha) {
  const Weights local = weights.to(device);
  const std::vector<Linear> layers = all_tactics(local, activation_dtype, device);
  for (const std::int64_t tokens : token_counts) {
    const Tensor x = Tensor::random(activation_dtype, tokens, weights.inputs(), device);
    const Tensor y(activation_dtype, tokens, layers.front().spec().y_columns(), device);
    const detail::OutputCheck check(local, x.view(), alpha, every_output);
    for (const Linear& layer : layers) {
      poison(y.buffer());
      run(layer, x.view(), y.view(), {.alpha = alpha});
      ASSERT_TRUE(passed(check(y.view())))
          << layer.spec().description() << ", " << tokens << " rows, " << layer.tactic(1).name();
    }
  }
}

}  // namespace garfish::testing
