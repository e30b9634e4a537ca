#include "checkpoint/parts.hpp"

#include <utility>

#include "checkpoint/tensor_views.hpp"
#include "core/elements.hpp"

namespace garfish::detail {

Part part_in(const Buffer& memory, DType dtype, std::int64_t rows, std::int64_t columns) {
  return {ConstMatrix(memory.data(), dtype, {rows, columns}), memory.owner()};
}

PartReader mapped(const StoredTensor& tensor, DType dtype, std::int64_t rows, std::int64_t columns) {
  return [=, &tensor] {
    // Whole rows with gaps between them need no copy.
    const bool has_gaps = tensor.strides && tensor.strides->column == 1 && tensor.shape[0] == rows;
    const std::shared_ptr<const std::byte> bytes = has_gaps ? map_extent(tensor) : tensor.map();
    const std::int64_t row_bits =
        has_gaps ? tensor.strides->row * tensor.element_bits() : tensor.byte_count() / rows * 8;
    const std::int64_t stride = row_bits / bit_width(dtype);
    return Part{ConstMatrix(bytes.get(), dtype, {rows, columns}).with_row_stride(stride), bytes};
  };
}

PartReader mapped_floats(const StoredTensor& tensor, std::int64_t rows, std::int64_t columns) {
  return mapped(tensor, tensor.float_dtype(), rows, columns);
}

Part transposed_copy(const StoredTensor& tensor, DType dtype, std::int64_t rows, std::int64_t columns) {
  const std::shared_ptr<const std::byte> copy = gather(transposed(tensor));
  return {ConstMatrix(copy.get(), dtype, {rows, columns}), copy};
}

PartReader widened(PartReader floats) {
  return [floats = std::move(floats)] {
    const auto [narrow, owner] = floats();
    const Buffer wide(narrow.rows * narrow.columns * sizeof(float), Device::cpu());
    for (std::int64_t row = 0; row < narrow.rows; ++row) {
      for (std::int64_t column = 0; column < narrow.columns; ++column)
        store(wide.data(), row * narrow.columns + column, load_float(narrow, row, column));
    }
    return part_in(wide, DType::f32, narrow.rows, narrow.columns);
  };
}

PartReader constant_row(float value, std::int64_t columns) {
  return [=] {
    const auto owner = std::make_shared<const float>(value);
    Part part{ConstMatrix(owner.get(), DType::f32, {columns}), owner};
    part.matrix.column_stride = 0;
    return part;
  };
}

}  // namespace garfish::detail
