#include "checkpoint/importing.hpp"

#include <algorithm>
#include <atomic>

#include "core/elements.hpp"
#include "core/parallel.hpp"
#include "core/sizes.hpp"
#include "weights/scans.hpp"

namespace garfish::detail {
namespace {

bool holds_exponents(const StoredTensor& tensor) {
  return tensor.type == "U8" || tensor.type == "F8_E8M0";
}

PartReader take_exponents(LayerTensors& tensors, std::string_view part, const ImportedLayer& layer) {
  const std::string_view type = tensors.take(part).type == "U8" ? "U8" : "F8_E8M0";
  return mapped(tensors.take(part, type, {layer.scale_rows, layer.groups}), DType::e8m0, layer.scale_rows,
                layer.groups);
}

/// Puts 4-bit codes that have a byte each side by side.
Part narrow_codes(const StoredTensor& stored) {
  const std::int64_t outputs = stored.shape[0];
  const std::int64_t inputs = stored.shape[1];
  const std::int64_t row_bytes = ceil_div(inputs, 2);
  const std::shared_ptr<const std::byte> from = stored.map();
  const Buffer to(outputs * row_bytes, Device::cpu());
  std::atomic<bool> overflows = false;
  start_cpu_threads();
  parallel_for(outputs, 16, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t channel = begin; channel < end; ++channel) {
      const auto field = [&](std::int64_t input) {
        const int code = input < inputs ? int{load<std::int8_t>(from.get(), channel * inputs + input)} : 0;
        if (code < -8 || code > 7) overflows = true;
        return code & 15;
      };
      for (std::int64_t pair = 0; pair < row_bytes; ++pair)
        to.data()[channel * row_bytes + pair] = std::byte(field(2 * pair) | field(2 * pair + 1) << 4);
    }
  });
  if (overflows) stored.reject(ErrorCode::invalid_file, "holds a code that does not fit the config's 4 bits");
  return {ConstMatrix(to.data(), DType::int4, {outputs, inputs}).with_row_stride(2 * row_bytes), to.owner()};
}

/// Some exports have divided 0 by 0 for the scale of a block of zeros. Any other NaN stays, to be refused.
Part mend_nvfp4_scales(const Part& scales, const PartReader& read_codes) {
  if (are_plain_scales(scales.matrix)) return scales;
  const auto is_nan = [](std::byte scale) { return (scale & std::byte{0x7F}) == std::byte{0x7F}; };
  const auto is_zero = [](std::byte pair) { return (pair & std::byte{0x77}) == std::byte{0}; };
  const auto row_of = [](const Part& part, std::int64_t row) {
    const ConstMatrix& matrix = part.matrix;
    const int bits = bit_width(matrix.dtype);
    return std::span(static_cast<const std::byte*>(matrix.data) + row * matrix.row_stride * bits / 8,
                     matrix.columns * bits / 8);
  };
  const std::int64_t rows = scales.matrix.rows;
  const std::int64_t groups = scales.matrix.columns;

  constexpr std::int64_t block_bytes = 8;
  const Part codes = read_codes();
  const Buffer mended(rows * groups, Device::cpu());
  for (std::int64_t index = 0; index < rows * groups; ++index) {
    const std::byte scale = row_of(scales, index / groups)[index % groups];
    const std::span rest = row_of(codes, index / groups).subspan(index % groups * block_bytes);
    const std::span block = rest.first(std::min<std::size_t>(block_bytes, rest.size()));
    mended.data()[index] = is_nan(scale) && std::ranges::all_of(block, is_zero) ? std::byte{0} : scale;
  }
  return part_in(mended, DType::e4m3, rows, groups);
}

}  // namespace

ImportedLayer import_bytes(LayerTensors& tensors, const Scheme& scheme, std::string_view scales_part) {
  const bool is_fp8 = scheme.weight_type == WeightType::fp8;
  const StoredTensor& codes = tensors.take_matrix("weight", is_fp8 ? "F8_E4M3" : "I8");
  ImportedLayer layer(tensors, scheme, codes.shape[0], codes.shape[1]);
  if (scheme.weight_bits() == 4) {
    layer.codes = [&codes] { return narrow_codes(codes); };
  } else {
    layer.codes = mapped(codes, is_fp8 ? DType::e4m3 : DType::int8, layer.outputs, layer.inputs);
  }
  if (is_fp8 && holds_exponents(tensors.take(scales_part))) {
    layer.scales = widened(take_exponents(tensors, scales_part, layer));
  } else {
    // ModelOpt keeps the dimensions within a block, at a size of 1.
    const bool has_block_dimensions = tensors.take(scales_part).shape.size() == 4;
    const Shape grid = has_block_dimensions ? Shape{layer.scale_rows, 1, layer.groups, 1}
                                            : Shape{layer.scale_rows, layer.groups};
    layer.scales = mapped_floats(tensors.take_floats(scales_part, grid), layer.scale_rows, layer.groups);
  }
  return layer;
}

ImportedLayer import_fp4(LayerTensors& tensors, WeightType type, const StoredTensor& codes,
                         std::string_view scales_part) {
  ImportedLayer layer(tensors, {type, type == WeightType::nvfp4 ? 16 : 32}, codes.shape[0],
                      2 * codes.shape[1]);
  layer.codes = mapped(codes, DType::e2m1, layer.outputs, layer.inputs);
  if (type == WeightType::mxfp4) {
    layer.scales = take_exponents(tensors, scales_part, layer);
    return layer;
  }
  const StoredTensor& scales = tensors.take(scales_part, "F8_E4M3", {layer.outputs, layer.groups});
  layer.scales = [read_scales = mapped(scales, DType::e4m3, layer.outputs, layer.groups),
                  read_codes = layer.codes] { return mend_nvfp4_scales(read_scales(), read_codes); };
  return layer;
}

}  // namespace garfish::detail
