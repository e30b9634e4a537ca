#include "layer/packing.hpp"

#include <vector>

#include "core/errors.hpp"
#include "core/sizes.hpp"
#include "devices/backends.hpp"
#include "devices/matrix_maker.hpp"
#include "garfish/raw_layout.hpp"

namespace garfish {

using detail::PackedLayout;

namespace detail {
namespace {

/// Enqueues the work that fills a buffer, from weights on its own device.
class Packer {
 public:
  Packer(const PackingTask& task, Stream stream) : task_(task), stream_(stream) {}

  void run(bool chained) const {
    if (backend_.jobs().pack_in_one_pass(task_, chained, stream_)) return;
    backend_.jobs().run(PackEpilogues{task_}, stream_);
    if (weights_.scheme.is_dense()) {
      pack_dense();
    } else {
      pack_quantized();
    }
    const DType activation_dtype = layout_.spec.activation_dtype;
    if (layout_.spec.has_pre_scale) {
      keep(weights_.pre_scale, layout_.pre_scale_offset, DType::f32);
      clear(layout_.narrow_pre_scale_offset, layout_.order_offset);
      keep(weights_.pre_scale, layout_.narrow_pre_scale_offset, activation_dtype);
    }
    if (!is_tiled(weights_.scheme)) keep(weights_.bias, layout_.cublas_bias_offset, activation_dtype);
  }

 private:
  void pack_dense() const {
    if (layout_.padded_channels() != weights_.outputs() || layout_.padded_inputs() != weights_.inputs())
      clear(0, layout_.epilogue_offset);
    backend_.jobs().run(Convert{weights_.codes, layout_.dense_matrix<void>(packed_, weights_.codes.device)},
                        stream_);
  }

  void pack_quantized() const {
    if (is_tiled(weights_.scheme) || layout_.has_tile_scales())
      backend_.jobs().run(PackRecords{task_}, stream_);
    backend_.jobs().run(PackCodes{task_}, stream_);
    if (layout_.spec.order_length > 0) {
      // An order on a GPU may not have been checked, and unpacking must find a position for every input.
      clear(layout_.positions_offset, layout_.given_scales_offset);
      backend_.jobs().run(PackOrder{task_}, stream_);
    }
    keep(weights_.channel_scale, layout_.channel_scale_offset, DType::f32);
    if (!layout_.keeps_given_scales) return;
    keep(weights_.scales, layout_.given_scales_offset, weights_.scales.dtype);
    if (weights_.scheme.zero_kind == ZeroKind::offset)
      keep(weights_.zeros, layout_.given_offsets_offset, weights_.zeros.dtype);
  }

  /// Copies a part to a section, if it is present.
  void keep(const ConstMatrix& part, std::int64_t offset, DType dtype) const {
    if (part.data == nullptr) return;
    backend_.jobs().run(Convert{part, {packed_ + offset, dtype, {part.rows, part.columns}, part.device}},
                        stream_);
  }

  void clear(std::int64_t begin, std::int64_t end) const {
    backend_.memory().fill(packed_ + begin, 0, static_cast<std::size_t>(end - begin), stream_);
  }

  const PackingTask& task_;
  const PackedLayout& layout_ = task_.layout;
  const WeightsView& weights_ = task_.weights;
  std::byte* packed_ = task_.packed;
  Stream stream_;
  const Backend& backend_ = backend_of(weights_.codes.device);
};

/// Throws unless the weights can be packed into the buffer.
PackingTask checked_task(const Weights& weights, DType activation_dtype, std::span<std::byte> packed) {
  const PackingTask task{PackedLayout(LayerSpec::of(weights, activation_dtype)), WeightsView(weights),
                         packed.data()};
  check_packed_buffer(task.layout.size, packed);
  require(task.weights.input_scale != 0, "this scheme rounds activations with a static scale, ",
          "but input_scale has not been set; take it from calibration data");
  if (!weights.device().is_cuda()) check_group_values(task.weights);
  return task;
}

}  // namespace
}  // namespace detail

LayerSpec LayerSpec::of(const Weights& weights, DType activation_dtype) {
  const detail::WeightsView view(weights);
  return {.scheme = view.scheme,
          .outputs = view.outputs(),
          .inputs = view.inputs(),
          .activation_dtype = activation_dtype,
          .scale_dtype = view.scheme.is_dense() ? view.codes.dtype : view.scales.dtype,
          .has_pre_scale = view.pre_scale.data != nullptr,
          .has_bias = view.bias.data != nullptr,
          .has_channel_scale = view.channel_scale.data != nullptr,
          .pre_scale_dtype = view.pre_scale.data != nullptr ? view.pre_scale.dtype : DType::f32,
          .order_length = view.input_order.data != nullptr ? view.positions() : 0,
          .gate = weights.gate};
}

std::size_t LayerSpec::packed_size() const {
  return static_cast<std::size_t>(PackedLayout(*this).size);
}

std::string LayerSpec::description() const {
  using detail::concat;
  return concat(
      scheme.description(), " ", outputs, "x", inputs, " for ", name(activation_dtype),
      scheme.is_dense() || scale_dtype == activation_dtype ? "" : concat(", ", name(scale_dtype), " scales"),
      has_pre_scale ? ", pre-scale" : "", order_length > 0 ? concat(", order of ", order_length) : "",
      has_channel_scale ? ", channel scale" : "", has_bias ? ", bias" : "", gate ? ", gated" : "");
}

void detail::check_packed_buffer(std::int64_t needed, std::span<const std::byte> packed) {
  require(packed.data() != nullptr, "the packed buffer is null");
  require(packed.size() >= static_cast<std::size_t>(needed), "the packed buffer has ", packed.size(),
          " bytes but the layer needs ", needed);
  require(is_aligned(packed.data(), 16), "the packed buffer must be aligned to 16 bytes");
}

void detail::check_device_group_values(const Weights& weights) {
  WeightsView view(weights);
  std::vector<Buffer> copies;
  for (ConstMatrix* part : {&view.scales, &view.zeros, &view.channel_scale, &view.input_order})
    copies.push_back(move_to(*part, Device::cpu(), nullptr));
  check_group_values(view);
}

void pack(const Weights& weights, DType activation_dtype, std::span<std::byte> packed, Device device,
          Stream stream) {
  detail::PackingTask task = detail::checked_task(weights, activation_dtype, packed);
  const Weights local = weights.device() != device ? weights.to(device, stream) : Weights{};
  const bool is_copied = local.codes.data != nullptr;
  if (is_copied) task.weights = detail::WeightsView(local);
  detail::Packer(task, stream).run(/*chained=*/false);
  if (is_copied) synchronize(device, stream);
}

void pack_raw(const Weights& weights, RawLayout layout, DType activation_dtype, std::span<std::byte> packed,
              Stream stream) {
  detail::PackingTask task = detail::checked_task(weights, activation_dtype, packed);
  const ConstMatrix& codes = weights.codes;
  task.raw_order = detail::raw_order(codes, layout);
  detail::require(codes.column_stride == 1 && codes.row_stride == codes.columns,
                  "Weights::codes must be contiguous to view a raw layout");
  detail::Packer(task, stream).run(/*chained=*/true);
}

Weights detail::unpack(const PackedLayout& layout, const std::byte* packed, Device device, Stream stream) {
  const LayerSpec& spec = layout.spec;
  const Backend& backend = backend_of(device);
  Weights weights;
  weights.scheme = spec.scheme;
  weights.gate = spec.gate;
  const MatrixMaker make{weights.owners, device};
  const auto allocate = [&](ConstMatrix& part, DType dtype, std::int64_t rows, std::int64_t columns) {
    const Matrix matrix = make.matrix(dtype, rows, columns);
    part = matrix;
    return matrix;
  };

  if (spec.scheme.is_dense()) {
    const Matrix values = allocate(weights.codes, spec.activation_dtype, spec.outputs, spec.inputs);
    backend.jobs().run(Convert{layout.dense_matrix<const void>(packed, device), values}, stream);
  } else {
    const Matrix codes = make.codes(spec.scheme.dtype(), spec.outputs, spec.inputs);
    weights.codes = codes;
    backend.jobs().run(UnpackCodes{layout, packed, codes.data}, stream);

    const std::int64_t groups = layout.groups();
    const Matrix scales =
        allocate(weights.scales, spec.scale_dtype, spec.scheme.scale_rows(spec.outputs), groups);
    Matrix zeros;
    if (spec.scheme.zero_kind != ZeroKind::symmetric) {
      const DType dtype = spec.scheme.zero_kind == ZeroKind::point ? DType::uint8 : spec.scale_dtype;
      zeros = allocate(weights.zeros, dtype, spec.outputs, groups);
    }
    backend.jobs().run(UnpackGroups{layout, packed, scales.data, zeros.data}, stream);
  }

  if (spec.has_pre_scale) {
    const ConstMatrix stored(layout.pre_scale(packed), DType::f32, {spec.inputs}, device);
    backend.jobs().run(Convert{stored, allocate(weights.pre_scale, spec.pre_scale_dtype, 1, spec.inputs)},
                       stream);
  }
  const auto restore = [&](ConstMatrix& part, std::int64_t offset, DType dtype, std::int64_t count) {
    if (count > 0)
      backend.memory().copy(allocate(part, dtype, 1, count).data, packed + offset, count * 4, stream);
  };
  restore(weights.channel_scale, layout.channel_scale_offset, DType::f32,
          spec.has_channel_scale ? spec.outputs : 0);
  restore(weights.input_order, layout.order_offset, DType::int32, spec.order_length);
  if (spec.has_bias) {
    // A gated layer's halves are two rows, whose elements alternate among the epilogues.
    const std::int64_t halves = spec.gate ? 2 : 1;
    ConstMatrix stored(&layout.epilogues(packed)->bias, DType::f32, {halves, spec.y_columns()}, device);
    stored.row_stride = sizeof(ChannelEpilogue) / sizeof(float);
    stored.column_stride = halves * stored.row_stride;
    const DType dtype = spec.scheme.is_dense() ? spec.activation_dtype : DType::f32;
    const Matrix bias = allocate(weights.bias, dtype, 1, spec.outputs);
    backend.jobs().run(Convert{stored, {bias.data, dtype, {halves, spec.y_columns()}, device}}, stream);
  }
  backend.memory().copy(&weights.input_scale, &layout.constants(packed)->input_scale, sizeof(float), stream);
  backend.memory().synchronize(stream);
  return weights;
}

}  // namespace garfish
