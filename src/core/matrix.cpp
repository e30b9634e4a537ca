#include "garfish/matrix.hpp"

#include "core/errors.hpp"
#include "core/sizes.hpp"

namespace garfish {

std::string_view name(DType dtype) {
  switch (dtype) {
    case DType::f32: return "f32";
    case DType::f16: return "f16";
    case DType::bf16: return "bf16";
    case DType::uint8: return "uint8";
    case DType::int8: return "int8";
    case DType::uint4: return "uint4";
    case DType::int4: return "int4";
    case DType::e4m3: return "e4m3";
    case DType::e2m1: return "e2m1";
    case DType::e8m0: return "e8m0";
    case DType::int32: return "int32";
    case DType::int64: return "int64";
  }
  return "an unknown type";
}

std::int64_t detail::count_rows(std::span<const std::int64_t> shape) {
  require(!shape.empty(), "a shape needs at least one dimension");
  for (const std::int64_t size : shape) require(size >= 0, "a shape has the negative dimension ", size);
  std::int64_t rows = 1;
  for (const std::int64_t size : shape.first(shape.size() - 1)) rows = checked_product(rows, size);
  return rows;
}

std::int64_t detail::range_offset(std::int64_t first, std::int64_t count, std::int64_t size,
                                  std::int64_t stride, DType dtype) {
  require(first >= 0 && count >= 0 && first <= size - count, "cannot view ", count, " rows or columns from ",
          first, " on, since there are ", size);
  const std::int64_t bits = checked_product(checked_product(first, stride), bit_width(dtype));
  require(bits % 8 == 0, "a view of ", name(dtype), " cannot begin at ", first, ", which is inside a byte");
  return bits / 8;
}

}  // namespace garfish
