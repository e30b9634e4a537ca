#include "garfish/shard.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/errors.hpp"
#include "devices/backends.hpp"
#include "devices/matrix_maker.hpp"
#include "transforms/input_order.hpp"
#include "weights/fields.hpp"
#include "weights/regrouping.hpp"
#include "weights/view.hpp"

namespace garfish {
namespace detail {
namespace {

/// Narrows a copy of a layer, part by part.
class Slicer {
 public:
  Slicer(Weights whole, Stream stream) : part_(std::move(whole)), device_(part_.device()), stream_(stream) {}

  Weights outputs(Interval outputs) && {
    keep_scale_rows(outputs);
    for (ConstMatrix* matrix : {&part_.codes, &part_.zeros}) keep_rows(*matrix, outputs);
    for (ConstMatrix* row : {&part_.bias, &part_.channel_scale}) keep_columns(*row, outputs);
    return std::move(part_);
  }

  Weights inputs(Interval inputs) && {
    if (inputs.size() == part_.inputs()) return std::move(part_);
    if (part_.scheme.is_dense() || part_.scheme.group_size == Scheme::whole_row) {
      part_.input_order = {};
    } else if (part_.input_order.data == nullptr) {
      keep_consecutive_groups(inputs);
    } else {
      keep_scattered_groups(inputs);
    }
    for (ConstMatrix* matrix : {&part_.codes, &part_.pre_scale}) keep_columns(*matrix, inputs);
    if (inputs.begin != 0) part_.bias = {};
    return std::move(part_);
  }

 private:
  /// Blocks cannot begin before the first output, so a cut inside one gives each output scales of its own.
  void keep_scale_rows(Interval outputs) {
    const std::int32_t height = part_.scheme.group_outputs;
    if (height == Scheme::all_outputs) return;
    const Interval blocks{outputs.begin / height, ceil_div(outputs.end, height)};
    if (outputs.begin % height == 0 || blocks.size() == 1) {
      keep_rows(part_.scales, blocks);
      return;
    }
    part_.scheme.group_outputs = 1;
    gather(part_.scales, outputs.size(), part_.scales.columns, [&](std::int64_t row, std::int64_t column) {
      return std::pair((outputs.begin + row) / height, column);
    });
  }

  /// If the cut falls inside a group, an input order pads the front of that group. A last group is allowed to
  /// be short.
  void keep_consecutive_groups(Interval inputs) {
    const std::int32_t size = part_.scheme.group_size;
    const Interval groups{inputs.begin / size, ceil_div(inputs.end, size)};
    for (ConstMatrix* matrix : {&part_.scales, &part_.zeros}) keep_columns(*matrix, groups);
    const std::int64_t padding = groups.size() == 1 ? 0 : inputs.begin % size;
    std::vector<std::int32_t> order(padding + inputs.size(), -1);
    std::iota(order.begin() + padding, order.end(), 0);
    set_order(order);
  }

  void keep_scattered_groups(Interval inputs) {
    const Regrouping groups = regroup(part_.scheme, input_order_of(part_, stream_), inputs);
    require(!groups.order.empty(), "Weights::input_order lacks input ", inputs.begin);
    part_.scheme.group_size = groups.group_size;
    for (ConstMatrix* matrix : {&part_.scales, &part_.zeros}) {
      gather(*matrix, matrix->rows, std::ssize(groups.sources),
             [&](std::int64_t row, std::int64_t column) { return std::pair(row, groups.sources[column]); });
    }
    set_order(groups.order);
  }

  /// An order that changes nothing would still cost a pass over x.
  void set_order(const std::vector<std::int32_t>& order) {
    std::int32_t next = 0;
    const bool is_plain = std::ranges::all_of(order, [&next](std::int32_t input) { return input == next++; });
    part_.input_order = {};
    if (!is_plain) part_.input_order = MatrixMaker{part_.owners, device_}.row(DType::int32, order, stream_);
  }

  void keep_rows(ConstMatrix& matrix, Interval rows) { keep(matrix, rows, {0, matrix.columns}); }
  void keep_columns(ConstMatrix& matrix, Interval columns) { keep(matrix, {0, matrix.rows}, columns); }

  void keep(ConstMatrix& matrix, Interval rows, Interval columns) {
    if (matrix.data == nullptr) return;
    if (starts_a_byte(matrix, rows.begin, columns.begin)) {
      matrix = block_of(matrix, rows, columns);
      return;
    }
    gather(matrix, rows.size(), columns.size(), [=](std::int64_t row, std::int64_t column) {
      return std::pair(rows.begin + row, columns.begin + column);
    });
  }

  /// Replaces a matrix by a new one, whose elements come from the places that `source_of` gives.
  template <class SourceOf>
  void gather(ConstMatrix& matrix, std::int64_t rows, std::int64_t columns, const SourceOf& source_of) {
    if (matrix.data == nullptr) return;
    ConstMatrix from = matrix;
    const Buffer on_host = device_.is_cuda() ? move_to(from, Device::cpu(), stream_) : Buffer();
    std::vector<std::shared_ptr<const void>> owners;
    const Matrix to = MatrixMaker{owners, Device::cpu()}.codes(from.dtype, rows, columns);
    store_fields(to, [&](std::int64_t row, std::int64_t column) {
      const auto [from_row, from_column] = source_of(row, column);
      return load_field(from, from_row, from_column);
    });
    matrix = to;
    part_.owners.push_back(device_.is_cuda() ? move_to(matrix, device_, stream_).owner() : owners.front());
  }

  Weights part_;
  Device device_;
  Stream stream_;
};

std::int64_t size_along(const Weights& weights, Axis axis) {
  const WeightsView view(weights);
  require(axis == Axis::outputs || axis == Axis::inputs, "unknown axis ", static_cast<int>(axis));
  require(!weights.gate || axis == Axis::outputs,
          "cannot cut a gated layer along its inputs, since its gate needs whole sums");
  return axis == Axis::outputs ? view.outputs() / (weights.gate ? 2 : 1) : view.inputs();
}

const char* name_of(Axis axis) {
  return axis == Axis::outputs ? "outputs" : "inputs";
}

}  // namespace
}  // namespace detail

Weights slice(const Weights& weights, Axis axis, std::int64_t begin, std::int64_t end, Stream stream) {
  const std::int64_t size = detail::size_along(weights, axis);
  detail::require(begin >= 0 && begin < end && end <= size, "cannot slice from ", begin, " to ", end,
                  ": a slice needs at least one of the layer's ", size, " ", detail::name_of(axis),
                  ", and no others");
  if (weights.gate) {
    Weights plain = weights;
    plain.gate.reset();
    return gated(detail::Slicer(plain, stream).outputs({begin, end}),
                 detail::Slicer(plain, stream).outputs({size + begin, size + end}), *weights.gate, stream);
  }
  detail::Slicer slicer(weights, stream);
  return axis == Axis::outputs ? std::move(slicer).outputs({begin, end})
                               : std::move(slicer).inputs({begin, end});
}

Weights shard(const Weights& weights, Axis axis, int rank, int ranks, Stream stream) {
  const std::int64_t size = detail::size_along(weights, axis);
  detail::require(ranks >= 1 && ranks <= size, "cannot share ", size, " ", detail::name_of(axis), " among ",
                  ranks, " ranks");
  detail::require(rank >= 0 && rank < ranks, "the rank is ", rank, " but must be from 0 to ", ranks - 1);
  return slice(weights, axis, size * rank / ranks, size * (rank + 1) / ranks, stream);
}

}  // namespace garfish
