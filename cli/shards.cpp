#include "shards.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "apply.hpp"
#include "garfish/diagnostics.hpp"

namespace garfish::cli {
namespace {

std::int64_t size_along(const Weights& weights, Axis axis) {
  return axis == Axis::outputs ? weights.outputs() : weights.inputs();
}

OwnedMatrix values_of(const Weights& weights) {
  OwnedMatrix values(weights.scheme.is_dense() ? weights.codes.dtype : DType::f32, weights.outputs(),
                     weights.inputs());
  dequantize(weights, values.view);
  return values;
}

std::vector<float> as_floats(const OwnedMatrix& y) {
  std::vector<float> values(y.view.rows * y.view.columns);
  convert(OwnedMatrix::copied(y.view, Device::cpu()).view,
          {values.data(), DType::f32, {y.view.rows, y.view.columns}});
  return values;
}

Weights weight_only(Weights weights) {
  if (weights.scheme.weight_type == WeightType::int4_fast) weights.scheme.weight_type = WeightType::int4;
  weights.scheme.input_rounding = InputRounding::none;
  return weights;
}

ExpertWeights weight_only(const ExpertWeights& weights) {
  return {weights.mixture, [read = weights.expert](std::int32_t index) {
            const Expert expert = read(index);
            return Expert{weight_only(expert.up), weight_only(expert.down)};
          }};
}

/// The square of what one rounding may do to a value. In f32 the additions do more than that.
double squared_noise(double value, DType dtype, std::int64_t inputs) {
  if (dtype == DType::f32) return std::pow(0x1p-24 * value, 2) * static_cast<double>(inputs);
  return std::pow(dtype == DType::f16 ? std::max(0x1p-11 * std::fabs(value), 0x1p-25) : 0x1p-8 * value, 2);
}

/// Outputs that should cancel, and the noise that rounding them explains.
class Balance {
 public:
  explicit Balance(std::int64_t size) : errors_(size) {}

  /// Each output is a sum of `inputs` products.
  void add(const OwnedMatrix& y, std::int64_t inputs, std::int64_t place, double sign) {
    for (const float output : as_floats(y)) {
      errors_.at(place++) += sign * output;
      noise_ += squared_noise(output, y.view.dtype, inputs);
    }
  }

  /// The factor of 4 is that by which `verify` judges noise.
  [[nodiscard]] bool is_even() const {
    return std::sqrt(std::inner_product(errors_.begin(), errors_.end(), errors_.begin(), 0.0)) <=
           4 * std::sqrt(noise_);
  }

 private:
  std::vector<double> errors_;
  double noise_ = 0;
};

}  // namespace

Shards::Shards(Weights whole, Axis axis, int ranks) : whole_(std::move(whole)), axis_(axis) {
  const auto count = static_cast<int>(std::min<std::int64_t>(ranks, size_along(whole_, axis)));
  for (int rank = 0; rank < count; ++rank) parts_.push_back(shard(whole_, axis, rank, count));
}

bool Shards::hold_the_weights() const {
  const OwnedMatrix whole = values_of(whole_);
  const std::int64_t width = bit_width(whole.view.dtype) / 8;
  std::int64_t begin = 0;
  for (const Weights& part : parts_) {
    const OwnedMatrix values = values_of(part);
    const std::int64_t first = axis_ == Axis::outputs ? begin * whole_.inputs() : begin;
    for (std::int64_t row = 0; row < part.outputs(); ++row) {
      if (std::memcmp(values.memory.data() + row * part.inputs() * width,
                      whole.memory.data() + (first + row * whole_.inputs()) * width,
                      part.inputs() * width) != 0)
        return false;
    }
    begin += size_along(part, axis_);
  }
  return begin == size_along(whole_, axis_);
}

bool Shards::give_the_outputs(DType dtype, Device device, const LinearOptions& options) const {
  const OwnedMatrix x(dtype, 1, whole_.inputs());
  fill_random(x.view, 1, 1);
  Balance balance(whole_.outputs());
  const auto add = [&](const Weights& weights, std::int64_t begin, double sign) {
    const std::byte* inputs = x.memory.data() + (axis_ == Axis::inputs ? begin * bit_width(dtype) / 8 : 0);
    balance.add(apply(weight_only(weights), {inputs, dtype, {weights.inputs()}}, device, options),
                weights.inputs(), axis_ == Axis::outputs ? begin : 0, sign);
  };
  add(whole_, 0, -1);
  std::int64_t begin = 0;
  for (const Weights& part : parts_) {
    add(part, begin, 1);
    begin += size_along(part, axis_);
  }
  return balance.is_even();
}

std::vector<ExpertWeights> shards_of(const ExpertWeights& whole, ExpertAxis axis, int ranks) {
  const std::int64_t size =
      axis == ExpertAxis::experts ? whole.mixture.experts : whole.expert(0).down.inputs();
  std::vector<ExpertWeights> parts(std::min<std::int64_t>(ranks, size));
  for (int rank = 0; rank < std::ssize(parts); ++rank)
    parts[rank] = shard(whole, axis, rank, static_cast<int>(parts.size()));
  return parts;
}

bool add_up(const std::vector<ExpertWeights>& parts, const ExpertWeights& whole, DType dtype, Device device,
            const LinearOptions& options) {
  const std::int64_t top_k = whole.mixture.top_k;
  const std::int64_t tokens = (whole.mixture.experts + top_k - 1) / top_k;
  const Weights down = whole.expert(0).down;
  const OwnedMatrix x(dtype, tokens, down.outputs());
  fill_random(x.view, 1, 1);
  std::vector<std::int32_t> ids(tokens * top_k);
  std::iota(ids.begin(), ids.end(), 0);
  const std::vector<float> ones(ids.size(), 1);
  const Routing routing{{ids.data(), DType::int32, {tokens, top_k}},
                        {ones.data(), DType::f32, {tokens, top_k}}};
  Balance balance(tokens * down.outputs());
  const auto add = [&](const ExpertWeights& weights, double sign) {
    balance.add(apply(weight_only(weights), x.view, routing, device, options), down.inputs(), 0, sign);
  };
  add(whole, -1);
  for (const ExpertWeights& part : parts) add(part, 1);
  return balance.is_even();
}

}  // namespace garfish::cli
