#include "garfish/matrix.hpp"

#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "devices/backends.hpp"
#include "garfish/diagnostics.hpp"

namespace garfish {

void convert(const ConstMatrix& from, const Matrix& to, Stream stream) {
  detail::check_matrix("the source", from, from.rows, from.columns, from.device);
  detail::check_float("the source", from);
  detail::check_float_output("the destination", to, from.rows, from.columns, from.device);
  detail::require(detail::coincide(from, to) || detail::are_apart(from, to),
                  "the source and the destination overlap, but their elements are not in the same places");
  detail::backend_of(to.device).jobs().run(detail::Convert{from, to}, stream);
}

void fill_random(const Matrix& matrix, float deviation, std::uint64_t seed, Stream stream) {
  detail::check_float_output("the matrix", matrix, matrix.rows, matrix.columns, matrix.device);
  detail::backend_of(matrix.device).jobs().run(detail::FillRandom{matrix, deviation, seed}, stream);
}

}  // namespace garfish
