#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "core/elements.hpp"
#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "garfish/diagnostics.hpp"
#include "garfish/quantize.hpp"

namespace garfish::testing {

/// How an [N,K] matrix lies in memory.
enum class Arrangement : std::uint8_t {
  rows,
  columns,
  padded_rows,     ///< Still aligned for vectors.
  padded_columns,  ///< Likewise.
  scattered,       ///< Neither stride is 1, and the start is not aligned.
};

/// Seeded random weights on the host, with NaN in every gap between them.
class DenseSample {
 public:
  DenseSample(DType dtype, std::int64_t outputs, std::int64_t inputs,
              Arrangement arrangement = Arrangement::rows, float deviation = 0.02F)
      : matrix_(nullptr, dtype, {outputs, inputs}) {
    const auto stride = [this](std::int64_t row, std::int64_t column) {
      matrix_.row_stride = row;
      matrix_.column_stride = column;
    };
    if (arrangement == Arrangement::columns) stride(1, outputs);
    if (arrangement == Arrangement::padded_rows) stride(inputs + 24, 1);
    if (arrangement == Arrangement::padded_columns) stride(1, outputs + 24);
    if (arrangement == Arrangement::scattered) stride(2 * inputs + 1, 2);
    start_ = arrangement == Arrangement::scattered ? bit_width(dtype) / 8 : 0;
    memory_ = Buffer(start_ + detail::extent_bytes(matrix_), Device::cpu());
    std::memset(memory_.data(), 0xFF, memory_.size());
    matrix_.data = memory_.data() + start_;
    fill_random(matrix_, deviation, 7);
  }

  [[nodiscard]] const Matrix& matrix() const { return matrix_; }
  [[nodiscard]] float at(std::int64_t output, std::int64_t input) const {
    return detail::load_float(matrix_, output, input);
  }
  void set(std::int64_t output, std::int64_t input, float value) const {
    detail::store_float(matrix_, output, input, value);
  }

  /// A copy with the same strides, which lasts until the next one.
  ConstMatrix on(Device device) {
    copy_ = Buffer(memory_.size(), device);
    copy(copy_.data(), device, memory_.data(), Device::cpu(), memory_.size());
    ConstMatrix view = matrix_;
    view.data = copy_.data() + start_;
    view.device = device;
    return view;
  }

 private:
  Matrix matrix_;
  std::size_t start_ = 0;
  Buffer memory_;
  Buffer copy_;
};

inline constexpr std::array float_types{DType::f32, DType::f16, DType::bf16};

/// Sixteen rows: of zeros, of one sign, constant, with an outlier, full of ties, at both ends of the type's
/// range, and ordinary.
inline DenseSample awkward_sample(DType dtype, std::int64_t inputs,
                                  Arrangement arrangement = Arrangement::rows) {
  const auto type = std::ranges::find(float_types, dtype) - float_types.begin();
  const float largest = std::array{0x1.FFFFFEp127F, 65504.0F, 0x1.FEp127F}[type];
  const float least = std::array{0x1p-149F, 0x1p-24F, 0x1p-133F}[type];
  DenseSample sample(dtype, 16, inputs, arrangement, 1);
  for (std::int64_t input = 0; input < inputs; ++input) {
    const float noise = sample.at(15, input);
    const float bounded = std::clamp(noise, -1.0F, 1.0F);
    const std::array values{0.0F,
                            std::copysign(0.0F, noise),
                            5 + noise / 8,
                            -std::fabs(noise),
                            -0.3F,
                            input % 97 == 0 ? 100 : noise,
                            static_cast<float>(input % 29 - 14) / 2,
                            bounded * largest,
                            std::fabs(bounded) * largest,
                            -largest,
                            bounded * least,
                            noise * 20 * least,
                            noise * 3000 * least};
    for (int output = 0; output < std::ssize(values); ++output) sample.set(output, input, values[output]);
  }
  return sample;
}

inline std::vector<Scheme> every_scheme() {
  std::vector<Scheme> schemes;
  for (const WeightType type : {WeightType::int4, WeightType::int8}) {
    for (const int group_size : {16, 32, 64, 128, 256, Scheme::whole_row}) {
      for (const ZeroKind kind : {ZeroKind::symmetric, ZeroKind::point, ZeroKind::offset}) {
        schemes.push_back({type, group_size, kind});
      }
    }
  }
  return schemes;
}

inline QuantizeMethod unclipped_method(const Scheme& scheme) {
  return scheme.zero_kind == ZeroKind::symmetric ? QuantizeMethod::absmax : QuantizeMethod::minmax;
}

inline std::string describe(const Scheme& scheme, DType dtype) {
  return detail::concat(scheme.name(), ", group ", scheme.group_size, ", zero kind ",
                        static_cast<int>(scheme.zero_kind), ", ", name(dtype));
}

/// The bytes of every row with its padding, from any device.
inline std::string bytes_of(const ConstMatrix& matrix) {
  std::string bytes(matrix.rows * matrix.row_stride * bit_width(matrix.dtype) / 8, '\0');
  copy(bytes.data(), Device::cpu(), matrix.data, matrix.device, bytes.size());
  return bytes;
}

inline std::string bytes_of(const Weights& weights) {
  return bytes_of(weights.codes) + bytes_of(weights.scales) + bytes_of(weights.zeros);
}

inline auto throws_error(const std::string& part) {
  return ::testing::ThrowsMessage<Error>(::testing::HasSubstr(part));
}

}  // namespace garfish::testing
