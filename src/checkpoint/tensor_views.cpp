#include "checkpoint/tensor_views.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/elements.hpp"
#include "core/parallel.hpp"
#include "core/sizes.hpp"
#include "garfish/device.hpp"

namespace garfish::detail {
namespace {

std::int64_t columns_of(const StoredTensor& tensor) {
  return tensor.shape.size() > 1 ? tensor.shape[1] : 1;
}

Strides strides_of(const StoredTensor& tensor) {
  return tensor.strides.value_or(Strides{columns_of(tensor), 1});
}

/// Rows are often a power of two apart and so evict each other from the cache. Going through a tile on the
/// stack visits each line once.
template <class Element>
void gather_tiles(const std::byte* from, Strides strides, std::int64_t rows, std::int64_t columns,
                  std::byte* to) {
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
      for (std::int64_t column = 0; column < width; ++column) {
        for (std::int64_t row = 0; row < height; ++row)
          tile[column][row] =
              load<Element>(from, (top + row) * strides.row + (left + column) * strides.column);
      }
      for (std::int64_t row = 0; row < height; ++row) {
        for (std::int64_t column = 0; column < width; ++column)
          store(to, (top + row) * columns + left + column, tile[column][row]);
      }
    }
  });
}

auto gatherer_for(int element_bits) {
  switch (element_bits) {
    case 8: return gather_tiles<std::uint8_t>;
    case 16: return gather_tiles<std::uint16_t>;
    case 32: return gather_tiles<std::uint32_t>;
    default: return gather_tiles<std::uint64_t>;
  }
}

}  // namespace

StoredTensor slice_of(const StoredTensor& stack, std::int64_t index) {
  StoredTensor slice = stack;
  slice.shape.erase(slice.shape.begin());
  slice.offset += index * slice.byte_count();
  return slice;
}

StoredTensor rows_of(StoredTensor tensor, std::int64_t first, std::int64_t count, std::int64_t step) {
  const Strides strides = strides_of(tensor);
  tensor.offset += first * strides.row * tensor.element_bits() / 8;
  tensor.shape[0] = count;
  if (step != 1) tensor.strides = {strides.row * step, strides.column};
  return tensor;
}

StoredTensor transposed(StoredTensor matrix) {
  const Strides strides = strides_of(matrix);
  std::swap(matrix.shape[0], matrix.shape[1]);
  matrix.strides = {strides.column, strides.row};
  return matrix;
}

std::shared_ptr<const std::byte> map_extent(const StoredTensor& view) {
  if (view.byte_count() == 0) return nullptr;
  const Strides strides = strides_of(view);
  const std::int64_t last = (view.shape[0] - 1) * strides.row + (columns_of(view) - 1) * strides.column;
  return view.file->map(view.offset, (last + 1) * view.element_bits() / 8);
}

std::shared_ptr<const std::byte> gather(const StoredTensor& view) {
  const Buffer copy(view.byte_count(), Device::cpu());
  gatherer_for(view.element_bits())(map_extent(view).get(), strides_of(view), view.shape[0], columns_of(view),
                                    copy.data());
  return {copy.owner(), copy.data()};
}

}  // namespace garfish::detail
