#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "core/errors.hpp"
#include "devices/matrix_maker.hpp"
#include "garfish/shard.hpp"
#include "transforms/input_order.hpp"
#include "weights/fields.hpp"
#include "weights/view.hpp"

namespace garfish {
namespace detail {
namespace {

using Part = ConstMatrix Weights::*;

float element_or(float absent, const ConstMatrix& row, std::int64_t column) {
  return row.data != nullptr ? load_float(row, 0, column) : absent;
}

/// The pre-scale of a layer on any device, or all ones if it has none.
std::vector<float> pre_scale_of(const Weights& layer, Stream stream) {
  ConstMatrix given = layer.pre_scale;
  const Buffer memory = move_to(given, Device::cpu(), stream);
  std::vector<float> factors(layer.inputs());
  for (std::int64_t input = 0; input < layer.inputs(); ++input) factors[input] = element_or(1, given, input);
  return factors;
}

/// Whether each row is a run of bytes.
bool has_plain_rows(const ConstMatrix& matrix) {
  return matrix.column_stride == 1 && starts_a_byte(matrix, 1, 0);
}

/// Between matrices of one shape and width of element, both with plain rows. Signed integers become unsigned.
void copy_rows(const ConstMatrix& from, const Matrix& to) {
  const int bits = bit_width(from.dtype);
  const std::int64_t row_bytes = ceil_div(from.columns * bits, 8);
  const bool is_one_run = from.row_stride == from.columns && to.row_stride == to.columns;
  const std::int64_t run_bytes = is_one_run ? from.rows * row_bytes : row_bytes;
  const std::byte signs{static_cast<std::uint8_t>(bits == 4 ? 0x88 : 0x80)};
  for (std::int64_t row = 0; row < (is_one_run ? 1 : from.rows); ++row) {
    const std::span run(static_cast<std::byte*>(to.data) + row * to.row_stride * bits / 8, run_bytes);
    std::memcpy(run.data(), static_cast<const std::byte*>(from.data) + row * from.row_stride * bits / 8,
                run.size());
    if (!is_signed_integer(from.dtype)) continue;
    for (std::byte& codes : run) codes ^= signs;
  }
}

/// What differs between two layers and keeps them from being fused, or null.
const char* obstacle_between(const Weights& one, const Weights& other, Stream stream) {
  const Scheme& scheme = one.scheme;
  if (one.device() != other.device()) return "devices";
  if (one.inputs() != other.inputs()) return "numbers of inputs";
  if (scheme.weight_type != other.scheme.weight_type) return "weight types";
  if (!scheme.is_dense() && scheme.group_size != other.scheme.group_size) return "group sizes";
  if (scheme.zero_kind != other.scheme.zero_kind) return "kinds of zero";
  if (scheme.input_rounding != other.scheme.input_rounding) return "roundings of the input";
  if (WeightsView(one).input_scale != WeightsView(other).input_scale) return "input scales";
  const auto either_has = [&](Part part) {
    return (one.*part).data != nullptr || (other.*part).data != nullptr;
  };
  if (either_has(&Weights::input_order) && input_order_of(one, stream) != input_order_of(other, stream))
    return "input orders (act-order)";
  if (either_has(&Weights::pre_scale) && pre_scale_of(one, stream) != pre_scale_of(other, stream))
    return "pre-scales";
  return nullptr;
}

/// Why `fuse` refuses the layers, or nothing.
std::string refusal_of(std::span<const Weights> layers, Stream stream) {
  if (layers.empty()) return "there are no layers to fuse";
  for (const Weights& layer : layers) const WeightsView checked(layer);
  for (std::size_t index = 0; index < layers.size(); ++index) {
    if (layers[index].gate) return concat("cannot fuse layer ", index, ", since it is gated");
    if (const char* obstacle = index > 0 ? obstacle_between(layers[0], layers[index], stream) : nullptr)
      return concat("cannot fuse layers 0 and ", index, ", since their ", obstacle,
                    " differ; run them separately");
  }
  return "";
}

/// How the fused codes are stored. Other libraries need them row-major. Keeping column-major codes as they
/// are is far quicker, which matters when every expert of a model is joined with its gate.
enum class CodeOrder { by_rows, as_given };

/// Stacks the parts of layers on the host that can be fused.
class Fuser {
 public:
  Fuser(std::span<const Weights> layers, CodeOrder order) : layers_(layers), order_(order) {
    for (const Weights& layer : layers) outputs_ += layer.outputs();
    check_layer(layers.front().scheme, outputs_, layers.front().inputs());
  }

  Weights fused() && {
    const Weights& first = layers_.front();
    result_.scheme = first.scheme;
    result_.input_scale = first.input_scale;
    result_.pre_scale = copy_of(first.pre_scale);
    result_.input_order = copy_of(first.input_order);
    stack_codes();
    if (!first.scheme.is_dense()) stack_scales();
    if (first.scheme.zero_kind == ZeroKind::point) stack_zero_points();
    if (first.scheme.zero_kind == ZeroKind::offset) stack_offsets();
    concatenate(&Weights::bias, 0);
    concatenate(&Weights::channel_scale, 1);
    return std::move(result_);
  }

 private:
  MatrixMaker make() { return {result_.owners, Device::cpu()}; }

  ConstMatrix copy_of(ConstMatrix matrix) {
    result_.owners.push_back(move_to(matrix, Device::cpu(), nullptr).owner());
    return matrix;
  }

  /// The type that the layers with this part give it, or f32 if they disagree. Absent if none has it.
  [[nodiscard]] std::optional<DType> common_dtype(Part part) const {
    std::optional<DType> common;
    for (const Weights& layer : layers_) {
      const ConstMatrix& matrix = layer.*part;
      if (matrix.data != nullptr) common = common && common != matrix.dtype ? DType::f32 : matrix.dtype;
    }
    return common;
  }

  /// Calls `fill(layer, rows)` with each layer's rows of `matrix`, which has one for every `height` outputs.
  template <class Fill>
  [[nodiscard]] Matrix stacked(const Matrix& matrix, std::int64_t height, const Fill& fill) const {
    Interval rows{0, 0};
    for (const Weights& layer : layers_) {
      rows = {rows.end, rows.end + ceil_div(layer.outputs(), height)};
      fill(layer, block_of(matrix, rows, {0, matrix.columns}));
    }
    return matrix;
  }

  /// Stacks a part with plain copies. That needs every layer to have it in `dtype` or the signed type of that
  /// width, and all row-major or all column-major. The result has that order too. Returns whether it could.
  bool stack_bytes(Part part, DType dtype) {
    const int bits = bit_width(dtype);
    std::int64_t rows = 0;
    bool by_rows = true;
    bool by_columns = part != &Weights::codes || order_ == CodeOrder::as_given;
    for (const Weights& layer : layers_) {
      const ConstMatrix& from = layer.*part;
      const bool has_signed_codes = part == &Weights::codes && is_signed_integer(from.dtype);
      if (from.dtype != dtype && !has_signed_codes) return false;
      by_rows = by_rows && has_plain_rows(from);
      by_columns = by_columns && has_plain_rows(from.transposed()) && from.rows * bits % 8 == 0;
      rows += from.rows;
    }
    if (!by_rows && !by_columns) return false;
    const std::int64_t columns = (layers_.front().*part).columns;
    const auto make_lines = [&](std::int64_t count, std::int64_t length) {
      return part == &Weights::codes ? make().codes(dtype, count, length)
                                     : make().matrix(dtype, count, length);
    };
    const Matrix whole = by_rows ? make_lines(rows, columns) : make_lines(columns, rows).transposed();
    std::int64_t first = 0;
    for (const Weights& layer : layers_) {
      const ConstMatrix& from = layer.*part;
      const Matrix to = block_of(whole, {first, first + from.rows}, {0, columns});
      copy_rows(by_rows ? from : from.transposed(), by_rows ? to : to.transposed());
      first += from.rows;
    }
    result_.*part = whole;
    return true;
  }

  /// Integers come out unsigned.
  void stack_codes() {
    if (stack_bytes(&Weights::codes, result_.scheme.dtype())) return;
    const Matrix codes = make().codes(result_.scheme.dtype(), outputs_, layers_.front().inputs());
    result_.codes = stacked(codes, 1, [](const Weights& layer, const Matrix& rows) {
      const ConstMatrix from = layer.codes;
      const int bits = bit_width(from.dtype);
      const std::uint32_t sign = is_signed_integer(from.dtype) ? 1U << (bits - 1) : 0;
      store_fields(
          rows, [=](std::int64_t row, std::int64_t column) { return load_field(from, row, column) ^ sign; });
    });
  }

  /// Blocks of outputs keep their shared scales if every layer starts on a block's edge. Otherwise, and for
  /// per-tensor scales, each output gets scales of its own.
  void stack_scales() {
    const std::int32_t first_height = result_.scheme.group_outputs;
    const auto keeps_blocks = [&](const Weights& layer) {
      return first_height != Scheme::all_outputs && layer.scheme.group_outputs == first_height &&
             (layer.outputs() % first_height == 0 || &layer == &layers_.back());
    };
    const bool keeps_rows = std::ranges::all_of(layers_, keeps_blocks);
    const std::int32_t height = keeps_rows ? first_height : 1;
    result_.scheme.group_outputs = height;
    const DType dtype = common_dtype(&Weights::scales).value_or(DType::f32);
    if (keeps_rows && stack_bytes(&Weights::scales, dtype)) return;
    const Matrix scales = make().matrix(dtype, ceil_div(outputs_, height), layers_.front().scales.columns);
    result_.scales = stacked(scales, height, [height](const Weights& layer, const Matrix& rows) {
      store_fields(rows, [&](std::int64_t row, std::int64_t group) {
        return field_as(rows.dtype, layer.scales, layer.scheme.scale_rows(row * height + 1) - 1, group);
      });
    });
  }

  void stack_zero_points() {
    if (stack_bytes(&Weights::zeros, DType::uint8)) return;
    const Matrix zeros = make().matrix(DType::uint8, outputs_, result_.scales.columns);
    result_.zeros = stacked(zeros, 1, [](const Weights& layer, const Matrix& rows) {
      const WeightsView view(layer);
      store_fields(rows, [&](std::int64_t row, std::int64_t group) { return view.zero_point(row, group); });
    });
  }

  void stack_offsets() {
    const Matrix zeros = make().matrix(result_.scales.dtype, outputs_, result_.scales.columns);
    result_.zeros =
        stacked(zeros, 1, [](const Weights& layer, const Matrix& rows) { convert(layer.zeros, rows); });
  }

  /// A layer without this row of values counts as having `neutral` throughout.
  void concatenate(Part part, float neutral) {
    const std::optional<DType> dtype = common_dtype(part);
    if (!dtype) return;
    const Matrix column = make().matrix(*dtype, 1, outputs_).transposed();
    const Matrix filled = stacked(column, 1, [=](const Weights& layer, const Matrix& rows) {
      for (std::int64_t row = 0; row < rows.rows; ++row)
        store_float(rows, row, 0, element_or(neutral, layer.*part, row));
    });
    result_.*part = filled.transposed();
  }

  /// An element in its own type, or else in f32.
  static std::uint32_t field_as(DType dtype, const ConstMatrix& matrix, std::int64_t row,
                                std::int64_t column) {
    return dtype == matrix.dtype ? load_field(matrix, row, column) : bits_of(load_float(matrix, row, column));
  }

  std::span<const Weights> layers_;
  CodeOrder order_;
  std::int64_t outputs_ = 0;
  Weights result_;
};

Weights fuse_into(CodeOrder order, std::span<const Weights> layers, Stream stream) {
  const std::string refusal = refusal_of(layers, stream);
  require(refusal.empty(), refusal);
  std::vector<Weights> on_host;
  for (const Weights& layer : layers) on_host.push_back(layer.to(Device::cpu(), stream));
  return Fuser(on_host, order).fused().to(layers.front().device(), stream);
}

}  // namespace
}  // namespace detail

Weights fuse(std::span<const Weights> layers, Stream stream) {
  return detail::fuse_into(detail::CodeOrder::by_rows, layers, stream);
}

bool can_fuse(std::span<const Weights> layers, Stream stream) {
  return detail::refusal_of(layers, stream).empty();
}

Weights gated(const Weights& gate, const Weights& up, const Gate& formula, Stream stream) {
  detail::require(gate.outputs() == up.outputs(), "the gate has ", gate.outputs(),
                  " outputs but the up projection has ", up.outputs());
  detail::check_gate(formula, 2 * gate.outputs());
  Weights joined = detail::fuse_into(detail::CodeOrder::as_given, std::array{gate, up}, stream);
  joined.gate = formula;
  return joined;
}

}  // namespace garfish
