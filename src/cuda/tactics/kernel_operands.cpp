#include "cuda/tactics/kernel_operands.hpp"

#include "core/sizes.hpp"

namespace garfish::detail::gpu {
namespace {

bool has_aligned_pairs(const ConstMatrix& matrix) {
  return is_aligned(matrix.data, 4) && matrix.row_stride % 2 == 0;
}

StorePath store_path_of(const Matrix& y, const Finish& finish) {
  if (y.dtype == DType::f32) return StorePath::any;
  if (finish.halves == Halves::gated && finish.has_sigmoid() && finish.residual.data == nullptr)
    return StorePath::sigmoid_gate;
  const bool takes_pairs = finish.halves == Halves::none && !finish.activates() && y.columns % 2 == 0 &&
                           has_aligned_pairs(y) && has_aligned_pairs(finish.residual);
  return takes_pairs ? StorePath::pairs : StorePath::any;
}

}  // namespace

PackedWeights kernel_view(const PackedLayout& layout, const std::byte* packed, bool settled) {
  PackedWeights weights{
      .tiles = packed,
      .epilogues = layout.epilogues(packed),
      .tile_scales = layout.tile_scales(packed),
      .pre_scale = reinterpret_cast<const std::uint16_t*>(packed + layout.narrow_pre_scale_offset),
      .input_tile_stride = layout.input_tile_stride,
      .channel_tile_stride = layout.channel_tile_stride,
      .pair_stride = layout.pair_stride,
      .parity_stride = layout.parity_stride,
      .channel_tiles = layout.channel_tiles,
      .tile_bytes = layout.tile_bytes,
      .scale_bytes = layout.has_tile_scales() ? tile_scale_bytes : 0,
      .record_offsets = {},
      .zero_kind = layout.spec.scheme.zero_kind,
      .settled = settled};
  for (int step = 0; step < tile_steps; ++step) {
    weights.record_offsets[step] =
        layout.tile_code_bytes + step * layout.tile_records / tile_steps * layout.record_bytes;
  }
  return weights;
}

Activations activations_of(const ProductInput& input) {
  const ConstMatrix& x = input.rows;
  const int element_bytes = bit_width(x.dtype) / 8;
  return {.data = static_cast<const std::byte*>(x.data),
          .stride_bytes = x.row_stride * element_bytes,
          .tokens = static_cast<int>(x.rows),
          .row_bytes = static_cast<int>(x.columns) * element_bytes,
          .group_scales = input.group_scales,
          .group_stride = round_up(x.rows, group_token_multiple)};
}

Destination destination_of(const Matrix& y, const Finish& finish, TokenFactors factors, float alpha) {
  return {.data = y.data,
          .stride = y.row_stride,
          .columns = static_cast<int>(y.columns),
          .alpha = alpha,
          .factors = factors,
          .is_f32 = y.dtype == DType::f32,
          .path = store_path_of(y, finish),
          .finish = finish,
          .exchange = {}};
}

}  // namespace garfish::detail::gpu
