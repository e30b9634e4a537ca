#include "garfish/raw_layout.hpp"

#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"
#include "devices/backends.hpp"

namespace garfish {
namespace {

using detail::codes_role;
using detail::require;
using detail::SlotOrder;
using detail::strided_order;

void check_raw(std::span<const std::byte> raw, std::int64_t bytes, std::string_view role,
               const ConstMatrix& matrix) {
  require(std::ssize(raw) == bytes, "the raw buffer has ", raw.size(), " bytes but the ", role, " fill ",
          bytes);
  require(raw.empty() || raw.data() != nullptr, "the raw buffer is null");
  require(!detail::overlap(raw, detail::extent_of(matrix)), "the raw buffer and the ", role, " overlap");
}

/// Checks both operands, and gives the order of `raw`.
SlotOrder checked_order(const ConstMatrix& codes, RawLayout layout, std::span<const std::byte> raw) {
  detail::check_matrix(codes_role, codes, codes.rows, codes.columns, codes.device);
  const SlotOrder order = detail::raw_order(codes, layout);
  const std::int64_t bytes = detail::checked_product(codes.rows * codes.columns, bit_width(codes.dtype)) / 8;
  check_raw(raw, bytes, "codes", codes);
  return order;
}

}  // namespace

void to_raw_layout(const ConstMatrix& codes, RawLayout layout, std::span<std::byte> raw, Stream stream) {
  const SlotOrder order = checked_order(codes, layout, raw);
  const detail::ReorderCodes job{codes.data, strided_order(codes),   raw.data(),
                                 order,      bit_width(codes.dtype), std::ssize(raw)};
  detail::backend_of(codes.device).jobs().run(job, stream);
}

void from_raw_layout(std::span<const std::byte> raw, RawLayout layout, const Matrix& codes, Stream stream) {
  const SlotOrder order = checked_order(codes, layout, raw);
  const auto is_contiguous = [](const Matrix& view) {
    return view.column_stride == 1 && view.row_stride == view.columns;
  };
  require(is_contiguous(codes) || is_contiguous(codes.transposed()), codes_role,
          " must be contiguous, or the transposed view of a contiguous matrix");
  const detail::ReorderCodes job{
      raw.data(), order, codes.data, strided_order(codes), bit_width(codes.dtype), std::ssize(raw)};
  detail::backend_of(codes.device).jobs().run(job, stream);
}

void from_swizzled_scales(std::span<const std::byte> raw, const Matrix& scales, Stream stream) {
  constexpr std::string_view role = "the matrix of scales";
  detail::check_matrix(role, scales, scales.rows, scales.columns, scales.device);
  detail::check_dtype(role, scales, DType::e4m3);
  detail::check_distinct_elements(role, scales);
  check_raw(raw,
            detail::checked_product(detail::round_up(scales.rows, 128), detail::round_up(scales.columns, 4)),
            "scales", scales);
  detail::backend_of(scales.device).jobs().run(detail::UnswizzleScales{raw.data(), scales}, stream);
}

}  // namespace garfish
