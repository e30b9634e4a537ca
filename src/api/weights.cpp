#include "garfish/weights.hpp"

#include "api/backends.hpp"
#include "core/matrix_checks.hpp"
#include "garfish/diagnostics.hpp"

namespace garfish {
namespace {

void check_dense_output(std::string_view role, const Matrix& matrix, std::int64_t rows, std::int64_t columns,
                        Device device) {
  detail::check_matrix(role, matrix, rows, columns, device);
  detail::check_float(role, matrix);
  detail::check_distinct_elements(role, matrix);
}

}  // namespace

Weights Weights::dense(const ConstMatrix& values, const ConstMatrix& bias) {
  detail::check_float("the dense matrix", values);
  Weights weights;
  weights.scheme = Scheme::parse(name(values.dtype));
  weights.codes = values;
  weights.bias = bias;
  const detail::WeightsView checked(weights);
  return weights;
}

Weights Weights::to(Device target, Stream stream) const {
  const detail::WeightsView checked(*this);
  if (device() == target) return *this;
  Weights result = *this;
  result.owners.clear();
  for (ConstMatrix* part : {&result.codes, &result.scales, &result.zeros, &result.pre_scale, &result.bias,
                            &result.channel_scale, &result.input_order}) {
    result.owners.push_back(detail::move_to(*part, target, stream).owner());
  }
  return result;
}

void dequantize(const Weights& weights, const Matrix& dense, Stream stream) {
  const detail::WeightsView view(weights);
  check_dense_output("the dense matrix", dense, view.outputs(), view.inputs(), weights.device());
  detail::backend_of(dense.device).run(detail::Dequantize{view, dense}, stream);
}

void convert(const ConstMatrix& from, const Matrix& to, Stream stream) {
  detail::check_matrix("the source", from, from.rows, from.columns, from.device);
  detail::check_float("the source", from);
  check_dense_output("the destination", to, from.rows, from.columns, from.device);
  detail::backend_of(to.device).run(detail::Convert{from, to}, stream);
}

void fill_random(const Matrix& matrix, float deviation, std::uint64_t seed, Stream stream) {
  check_dense_output("the matrix", matrix, matrix.rows, matrix.columns, matrix.device);
  detail::backend_of(matrix.device).run(detail::FillRandom{matrix, deviation, seed}, stream);
}

}  // namespace garfish
