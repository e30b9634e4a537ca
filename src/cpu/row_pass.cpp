#include "cpu/row_pass.hpp"

#include <cmath>

#include "core/elements.hpp"
#include "core/parallel.hpp"
#include "core/sizes.hpp"

namespace garfish::detail::cpu {
namespace {

void add_residual(const RowPass& pass, std::int64_t row, const Matrix& sum) {
  for (std::int64_t column = 0; column < sum.columns; ++column)
    store_float(sum, row, column,
                load_float(pass.x, row, column) + load_float(pass.finish.residual, row, column));
}

void normalize(const ConstMatrix& from, const RmsNorm& norm, const Matrix& to, std::int64_t row) {
  double squares = 0;
  for (std::int64_t column = 0; column < from.columns; ++column) {
    const double value = load_float(from, row, column);
    squares += value * value;
  }
  const auto scale =
      static_cast<float>(1 / std::sqrt(squares / static_cast<double>(from.columns) + norm.epsilon));
  for (std::int64_t column = 0; column < from.columns; ++column) {
    const float weight = load_float(norm.weight, 0, column) + norm.weight_offset;
    store_float(to, row, column, load_float(from, row, column) * scale * weight);
  }
}

}  // namespace

void pass_over_rows(const RowPass& pass) {
  constexpr std::int64_t elements_worth_a_thread = 8192;
  const bool has_residual = pass.finish.residual.data != nullptr;
  parallel_for(pass.x.rows, ceil_div(elements_worth_a_thread, pass.x.columns),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t row = begin; row < end; ++row) {
                   if (has_residual) add_residual(pass, row, pass.has_norm() ? pass.sum : pass.to);
                   if (pass.has_norm()) normalize(has_residual ? pass.sum : pass.x, pass.norm, pass.to, row);
                 }
               });
}

}  // namespace garfish::detail::cpu
