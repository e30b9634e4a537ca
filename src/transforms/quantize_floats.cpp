#include "transforms/quantize_floats.hpp"

#include <cmath>

#include "core/errors.hpp"
#include "devices/backends.hpp"
#include "devices/matrix_maker.hpp"
#include "formats/input_rounding.hpp"
#include "quantizer/float_quantizer.hpp"

namespace garfish::detail {
namespace {

/// Finds the largest magnitudes in blocks of a matrix. Its results last as long as it does.
class MagnitudeFinder {
 public:
  explicit MagnitudeFinder(Stream stream) : stream_(stream) {}

  /// A side of 0 spans the matrix.
  ConstMatrix in_blocks(const ConstMatrix& matrix, std::int64_t rows, std::int64_t columns) {
    const ConstMatrix by_row = along_rows(matrix, columns);
    return rows == 1 ? by_row : along_rows(by_row.transposed(), rows).transposed();
  }

  /// Waits.
  float overall(const ConstMatrix& matrix) {
    float largest = 0;
    copy(&largest, Device::cpu(), in_blocks(matrix, 0, 0).data, matrix.device, sizeof largest, stream_);
    return largest;
  }

 private:
  /// A whole row is reduced in several passes, so that no thread has a long loop.
  ConstMatrix along_rows(const ConstMatrix& matrix, std::int64_t span) {
    constexpr std::int64_t step = 128;
    if (span != 0) return shrunk(matrix, span);
    ConstMatrix result = shrunk(matrix, step);
    while (result.columns > 1) result = shrunk(result, step);
    return result;
  }

  ConstMatrix shrunk(const ConstMatrix& matrix, std::int64_t span) {
    const Matrix result =
        MatrixMaker{owners_, matrix.device}.matrix(DType::f32, matrix.rows, ceil_div(matrix.columns, span));
    backend_of(matrix.device).jobs().run(LargestMagnitudes{matrix, result, span}, stream_);
    return result;
  }

  Stream stream_;
  std::vector<std::shared_ptr<const void>> owners_;
};

void check_finite(ConstMatrix dense, Stream stream) {
  const Buffer memory = move_to(dense, Device::cpu(), stream);
  for (std::int64_t channel = 0; channel < dense.rows; ++channel) {
    for (std::int64_t input = 0; input < dense.columns; ++input) {
      if (!std::isfinite(load_float(dense, channel, input))) fail_not_finite(channel, input);
    }
  }
}

/// The least power of two under which no group's scale saturates. Its reciprocal, which is what
/// compressed-tensors stores, is then exact, and so is every weight in bf16.
float global_scale_for(float magnitude) {
  constexpr float least = 0x1p-126F;
  const float ratio = std::max(magnitude / (E4m3::largest * E2m1::largest), least);
  return magnitude == 0 ? 1 : round_up_to_power_of_two(ratio);
}

}  // namespace

void fail_not_finite(std::int64_t channel, std::int64_t input) {
  fail(ErrorCode::invalid_argument, "the weight of output ", channel, ", input ", input, " is not finite");
}

float largest_magnitude(const ConstMatrix& dense, Stream stream) {
  return MagnitudeFinder(stream).overall(dense);
}

Weights quantize_floats(const ConstMatrix& dense, const Scheme& scheme, QuantizeMethod method,
                        GlobalScale global_scale, Stream stream, float shared_magnitude,
                        const float* importance) {
  static_assert(Scheme::whole_row == 0 && Scheme::all_outputs == 0);
  MagnitudeFinder finder(stream);
  ConstMatrix magnitudes = finder.in_blocks(dense, scheme.group_outputs, scheme.group_size);
  float largest = finder.overall(magnitudes);
  if (!std::isfinite(largest)) check_finite(dense, stream);
  largest = std::max(largest, shared_magnitude);

  Weights weights;
  const MatrixMaker make{weights.owners, dense.device};
  std::vector<std::shared_ptr<const void>> temporaries;
  if (shared_magnitude > 0 && scheme.weight_type == WeightType::fp8)
    magnitudes = MatrixMaker{temporaries, dense.device}.row(DType::f32, std::vector{largest}, stream);
  const bool has_global_scale =
      scheme.weight_type == WeightType::nvfp4 && global_scale == GlobalScale::fitted;
  const QuantizeToFloats job{
      .scheme = scheme,
      .searches = method == QuantizeMethod::search,
      .dense = dense,
      .magnitudes = magnitudes,
      .global_scale = has_global_scale ? global_scale_for(largest) : 1,
      .codes = make.codes(scheme.dtype(), dense.rows, dense.columns),
      .scales = make.matrix(scheme.scale_dtype(dense.dtype), magnitudes.rows, magnitudes.columns),
      .importance = importance};
  const Backend& backend = backend_of(dense.device);
  backend.jobs().run(job, stream);
  weights.scheme = scheme;
  weights.codes = job.codes;
  weights.scales = job.scales;
  if (has_global_scale) {
    weights.channel_scale = make.row(DType::f32, std::vector{job.global_scale}, stream);
    weights.channel_scale.columns = dense.rows;
    weights.channel_scale.column_stride = 0;
  }
  backend.memory().synchronize(stream);
  return weights;
}

}  // namespace garfish::detail
