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

/// For one token, whose inputs start at `x`.
std::vector<float> outputs_of(Weights weights, const std::byte* x, DType dtype, Device device,
                              const LinearOptions& options) {
  weights.scheme.input_rounding = InputRounding::none;
  const OwnedMatrix y = apply(weights, {x, dtype, {weights.inputs()}}, device, options);
  const OwnedMatrix on_host(dtype, 1, weights.outputs());
  copy(on_host.memory.data(), Device::cpu(), y.memory.data(), y.view.device, y.memory.size());
  std::vector<float> values(weights.outputs());
  convert(on_host.view, {values.data(), DType::f32, {weights.outputs()}});
  return values;
}

/// The square of what one rounding may do to a value. In f32 the additions do more than that.
double squared_noise(double value, DType dtype, std::int64_t inputs) {
  if (dtype == DType::f32) return std::pow(0x1p-24 * value, 2) * static_cast<double>(inputs);
  return std::pow(dtype == DType::f16 ? std::max(0x1p-11 * std::fabs(value), 0x1p-25) : 0x1p-8 * value, 2);
}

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
  std::vector<double> errors(whole_.outputs());
  double noise = 0;
  const auto add = [&](const Weights& weights, std::int64_t begin, double sign) {
    const std::byte* inputs = x.memory.data() + (axis_ == Axis::inputs ? begin * bit_width(dtype) / 8 : 0);
    std::int64_t channel = axis_ == Axis::outputs ? begin : 0;
    for (const float output : outputs_of(weights, inputs, dtype, device, options)) {
      errors.at(channel++) += sign * output;
      noise += squared_noise(output, dtype, weights.inputs());
    }
  };
  add(whole_, 0, -1);
  std::int64_t begin = 0;
  for (const Weights& part : parts_) {
    add(part, begin, 1);
    begin += size_along(part, axis_);
  }
  // The factor of 4 is that by which `verify` judges noise.
  return std::sqrt(std::inner_product(errors.begin(), errors.end(), errors.begin(), 0.0)) <=
         4 * std::sqrt(noise);
}

}  // namespace garfish::cli
