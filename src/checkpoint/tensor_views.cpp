#include "checkpoint/tensor_views.hpp"

#include <algorithm>
#include <array>
#include <cstring>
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

constexpr std::int64_t tile_side = 64;

/// Rows are often a power of two apart and so evict each other from the cache. Going through a tile on the
/// stack visits each line once.
template <class Element>
void gather_tile(const std::byte* from, Strides strides, std::int64_t height, std::int64_t width,
                 std::byte* to, std::int64_t row_length) {
  std::array<std::array<Element, tile_side>, tile_side> tile;
  for (std::int64_t column = 0; column < width; ++column) {
    for (std::int64_t row = 0; row < height; ++row)
      tile[row][column] = load<Element>(from, row * strides.row + column * strides.column);
  }
  for (std::int64_t row = 0; row < height; ++row)
    std::memcpy(to + row * row_length * sizeof(Element), tile[row].data(), width * sizeof(Element));
}

auto gatherer_for(int element_bits) {
  switch (element_bits) {
    case 8: return gather_tile<std::uint8_t>;
    case 16: return gather_tile<std::uint16_t>;
    case 32: return gather_tile<std::uint32_t>;
    default: return gather_tile<std::uint64_t>;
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
  const std::shared_ptr<const std::byte> from = map_extent(view);
  const Strides strides = strides_of(view);
  const std::int64_t rows = view.shape[0];
  const std::int64_t columns = columns_of(view);
  const std::int64_t across = ceil_div(columns, tile_side);
  const int bits = view.element_bits();
  start_cpu_threads();
  parallel_for(ceil_div(rows, tile_side) * across, 16, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t tile = begin; tile < end; ++tile) {
      const std::int64_t top = tile / across * tile_side;
      const std::int64_t left = tile % across * tile_side;
      gatherer_for(bits)(from.get() + (top * strides.row + left * strides.column) * bits / 8, strides,
                         std::min(tile_side, rows - top), std::min(tile_side, columns - left),
                         copy.data() + (top * columns + left) * bits / 8, columns);
    }
  });
  return {copy.owner(), copy.data()};
}

}  // namespace garfish::detail
