#include "checkpoint/parts.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/elements.hpp"
#include "core/parallel.hpp"
#include "core/sizes.hpp"

namespace garfish::detail {
namespace {

/// Rows are often a power of two apart and so evict each other from the cache. Going through a tile on the
/// stack visits each line once.
template <class Element>
void transpose(const std::byte* from, std::int64_t rows, std::int64_t columns, std::byte* to) {
  constexpr std::int64_t side = 64;
  const std::int64_t across = ceil_div(columns, side);
  start_cpu_threads();
  parallel_for(ceil_div(rows, side) * across, 16, [=](std::int64_t begin, std::int64_t end) {
    std::array<std::array<Element, side>, side> tile{};
    for (std::int64_t index = begin; index < end; ++index) {
      const std::int64_t top = index / across * side;
      const std::int64_t left = index % across * side;
      const std::int64_t height = std::min(side, rows - top);
      const std::int64_t width = std::min(side, columns - left);
      for (std::int64_t row = 0; row < height; ++row) {
        for (std::int64_t column = 0; column < width; ++column)
          tile[row][column] = load<Element>(from, (top + row) * columns + left + column);
      }
      for (std::int64_t column = 0; column < width; ++column) {
        for (std::int64_t row = 0; row < height; ++row)
          store(to, (left + column) * rows + top + row, tile[row][column]);
      }
    }
  });
}

}  // namespace

Part part_in(const Buffer& memory, DType dtype, std::int64_t rows, std::int64_t columns) {
  return {ConstMatrix(memory.data(), dtype, {rows, columns}), memory.owner()};
}

PartReader mapped(const StoredTensor& tensor, DType dtype, std::int64_t rows, std::int64_t columns) {
  return [=, &tensor] {
    const std::shared_ptr<const std::byte> bytes = tensor.map();
    const std::int64_t stride = tensor.byte_count() / rows * 8 / bit_width(dtype);
    return Part{ConstMatrix(bytes.get(), dtype, {rows, columns}).with_row_stride(stride), bytes};
  };
}

PartReader mapped_floats(const StoredTensor& tensor, std::int64_t rows, std::int64_t columns) {
  return mapped(tensor, tensor.float_dtype(), rows, columns);
}

Buffer transposed_copy(const StoredTensor& tensor) {
  Buffer copy(tensor.byte_count(), Device::cpu());
  const auto run = tensor.element_bits() == 8 ? transpose<std::uint8_t> : transpose<std::uint32_t>;
  run(tensor.map().get(), tensor.shape[0], tensor.shape[1], copy.data());
  return copy;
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
