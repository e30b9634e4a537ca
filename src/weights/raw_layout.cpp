#include "weights/raw_layout.hpp"

#include <algorithm>

#include "core/errors.hpp"

namespace garfish::detail {
namespace {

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

}  // namespace

SlotOrder strided_order(const ConstMatrix& codes) {
  return {SlotOrder::Kind::strided, codes.columns, is_signed_integer(codes.dtype), codes.row_stride,
          codes.column_stride};
}

SlotOrder raw_order(const ConstMatrix& codes, RawLayout layout) {
  require(is_signed_integer(codes.dtype) || codes.dtype == DType::uint4 || codes.dtype == DType::uint8,
          codes_role, " is ", name(codes.dtype), " but must be int4, uint4, int8 or uint8");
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

}  // namespace garfish::detail
