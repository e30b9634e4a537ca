#include "garfish/raw_layout.hpp"

#include <algorithm>

#include "core/errors.hpp"
#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"
#include "devices/backends.hpp"

namespace garfish {
namespace {

using detail::require;
using detail::SlotOrder;

constexpr std::string_view codes_role = "the matrix of codes";

SlotOrder strided_order(const ConstMatrix& codes) {
  return {SlotOrder::Kind::strided, codes.columns, detail::is_signed_integer(codes.dtype), codes.row_stride,
          codes.column_stride};
}

void check_multiples(const ConstMatrix& codes, int outputs, int inputs) {
  require(codes.rows % outputs == 0 && codes.columns % inputs == 0, codes_role, " is [", codes.rows, ", ",
          codes.columns, "] but this layout takes multiples of [", outputs, ", ", inputs, "]");
}

SlotOrder interleaved_order(const ConstMatrix& codes, RawLayout layout) {
  const bool is_w4a8 = layout == RawLayout::sm80_w4a8 || layout == RawLayout::sm90_w4a8;
  const int bits = bit_width(codes.dtype);
  SlotOrder order{.kind = SlotOrder::Kind::interleaved,
                  .inputs = codes.columns,
                  .is_signed = false,
                  .word_slots = 32 / bits,
                  .run = is_w4a8 ? 4 : 2};
  if (layout == RawLayout::sm80 || layout == RawLayout::sm80_w4a8) {
    // A tile's inputs are 128 bytes of activations, and its codes fill 128 bytes too.
    order.tile_inputs = is_w4a8 ? 128 : 64;
    order.tile_channels = 128 * 8 / bits / order.tile_inputs;
  }
  check_multiples(codes, order.tile_channels, std::max(order.tile_inputs, order.block()));
  return order;
}

SlotOrder raw_order(const ConstMatrix& codes, RawLayout layout) {
  require(layout >= RawLayout::row_major && layout <= RawLayout::wi4a16, "unknown raw layout ",
          static_cast<int>(layout));
  const int byte_slots = 8 / bit_width(codes.dtype);
  require(byte_slots == 2 || layout < RawLayout::sm80_w4a8, codes_role, " is ", name(codes.dtype),
          " but this layout has 4 bits");
  switch (layout) {
    case RawLayout::row_major:
      check_multiples(codes, byte_slots, 1);
      return {SlotOrder::Kind::strided, codes.columns, true, 1, codes.rows};
    case RawLayout::plain:
      check_multiples(codes, 1, byte_slots);
      return {SlotOrder::Kind::strided, codes.columns, true, codes.columns, 1};
    case RawLayout::wi4a16:
      check_multiples(codes, 2, 1);
      return {SlotOrder::Kind::paired, codes.columns, true};
    default: return interleaved_order(codes, layout);
  }
}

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
  require(
      detail::is_signed_integer(codes.dtype) || codes.dtype == DType::uint4 || codes.dtype == DType::uint8,
      codes_role, " is ", name(codes.dtype), " but must be int4, uint4, int8 or uint8");
  const SlotOrder order = raw_order(codes, layout);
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
