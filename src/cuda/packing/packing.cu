// Packs a layer of a tiled format in one launch, at the speed of memory. A block takes a strip of the layer.
// Its first warps pack the scales and all else that belongs to the groups, and the others the codes.

#include "cuda/packing/packing.hpp"

#include <algorithm>
#include <bit>
#include <optional>
#include <type_traits>

#include "core/sizes.hpp"
#include "cuda/launch.hpp"
#include "cuda/packing/codes.cuh"
#include "cuda/packing/groups.cuh"

namespace garfish::detail::gpu {
namespace {

using Arrangement = CodeSource::Arrangement;

constexpr int group_warps = 4;
constexpr int code_warps = 8;
constexpr int block_threads = (group_warps + code_warps) * warp_lanes;
/// Blocks on each multiprocessor. Three leave a thread 56 registers, which are too few for the portable code.
constexpr int resident_blocks = since_hopper ? 3 : 2;
/// The most strips for one channel tile. Each strip reads all of that tile's scales, so layers with longer
/// rows are left to the packing jobs.
constexpr int most_strips = 32;

static_assert(std::is_same_v<TiledFormats, FormatList<Int4, Int8, Nvfp4, Mxfp4>>,
              "add a new format to the kernel, or have launch_packing leave it to the plain jobs");

template <class Format, class Reader>
__device__ __forceinline__ void pack_codes_with(const PackingParams& params, const Strip& strip) {
  pack_codes<Format, Reader>(params, strip, warp_index() - group_warps);
}

template <class Format>
__device__ __forceinline__ void pack_integer_codes(const PackingParams& params, const Strip& strip) {
  const Arrangement arrangement = params.source.arrangement;
  if (arrangement == Arrangement::dealt_2) {
    pack_codes_with<Format, RowReader<Format, 2>>(params, strip);
  } else if (arrangement == Arrangement::rows) {
    pack_codes_with<Format, RowReader<Format>>(params, strip);
  } else if (arrangement == Arrangement::columns) {
    pack_codes_with<Format, ColumnReader<Format>>(params, strip);
  } else if constexpr (Format::bits == 4) {
    pack_codes_with<Format, RowReader<Format, 4>>(params, strip);
  }
}

__device__ __forceinline__ void pack_any_codes(const PackingParams& params, const Strip& strip) {
  switch (stored_type(params.task.weights.scheme.weight_type)) {
    case WeightType::int4: pack_integer_codes<Int4>(params, strip); break;
    case WeightType::int8: pack_integer_codes<Int8>(params, strip); break;
    default: pack_codes_with<Fp4Codes, RowReader<Fp4Codes>>(params, strip); break;
  }
}

/// Stores the pre-scale in f32, and again in the activation type, padded with zeros to whole tiles.
__device__ __forceinline__ void pack_pre_scale(const PackingTask& task, int input) {
  const PackedLayout& layout = task.layout;
  wait_for_previous_kernel();
  if (input >= layout.padded_inputs()) return;
  float value = 0;
  if (input < task.weights.inputs()) {
    value = load_float(task.weights.pre_scale, 0, input);
    store(task.packed + layout.pre_scale_offset, input, value);
  }
  store_float(task.packed + layout.narrow_pre_scale_offset, layout.spec.activation_dtype, input, value);
}

/// The grid's x counts the blocks for the pre-scale and then the channel tiles, and its y their strips.
__global__ void __launch_bounds__(block_threads, resident_blocks)
    packing_kernel(const __grid_constant__ PackingParams params) {
  const PackedLayout& layout = params.task.layout;
  const int pre_scale_blocks = static_cast<int>(gridDim.x) - layout.channel_tiles;
  const int channel_tile = static_cast<int>(blockIdx.x) - pre_scale_blocks;
  if (channel_tile < 0) {
    pack_pre_scale(
        params.task,
        static_cast<int>((blockIdx.y * pre_scale_blocks + blockIdx.x) * block_threads + threadIdx.x));
    return;
  }
  const int first_tile = static_cast<int>(blockIdx.y) * params.strip_tiles;
  const Strip strip{channel_tile, first_tile, std::min(first_tile + params.strip_tiles, layout.input_tiles)};
  if (warp_index() < group_warps) {
    __shared__ SharedSummaries shared;
    GroupPacker<group_warps * warp_lanes>(params, strip).run(shared);
  } else {
    pack_any_codes(params, strip);
  }
}

/// Empty if the kernel cannot load these codes.
std::optional<CodeSource> source_of(const PackingTask& task) {
  const WeightsView& weights = task.weights;
  const SlotOrder order = task.raw_order.value_or(strided_order(weights.codes));
  const int bits = weights.scheme.weight_bits();
  const std::uint32_t middles = weights.middle_code() * (bits == 4 ? 0x11111111U : 0x01010101U);
  CodeSource source{.arrangement = Arrangement::rows,
                    .bytes = static_cast<const std::byte*>(weights.codes.data),
                    .stride = 0,
                    .band_rows = order.tile_channels,
                    .run_bytes = order.tile_channels > 1 ? order.tile_inputs * bits / 8 : piece_bytes,
                    .padding = order.is_signed ? 0 : middles,
                    .sign_flip = order.is_signed ? middles : 0};
  const int piece_codes = piece_bytes * 8 / bits;
  if (order.kind == SlotOrder::Kind::paired || weights.inputs() % piece_codes != 0) return std::nullopt;

  std::int64_t stride = order.channel_stride;
  int load_codes = piece_codes;
  if (order.kind == SlotOrder::Kind::interleaved) {
    source.arrangement = order.run == 2 ? Arrangement::dealt_2 : Arrangement::dealt_4;
    stride = order.inputs;
  } else if (order.input_stride != 1) {
    load_codes = ColumnReader<Int4>::lane_channels;
    if (order.channel_stride != 1 || weights.outputs() % load_codes != 0 || task.layout.spec.gate ||
        !has_integer_codes(weights.scheme))
      return std::nullopt;
    source.arrangement = Arrangement::columns;
    stride = order.input_stride;
  }
  if (stride % load_codes != 0 || !is_aligned(source.bytes, load_codes * bits / 8)) return std::nullopt;
  source.stride = bits == 4 ? stride / 2 : stride;
  return source;
}

int exponent_of(std::int64_t power_of_two) {
  return std::countr_zero(static_cast<std::uint64_t>(power_of_two));
}

}  // namespace

bool launch_packing(const GpuProperties& gpu, const PackingTask& task, bool chained, Stream stream) {
  const PackedLayout& layout = task.layout;
  const Scheme& scheme = layout.spec.scheme;
  if (!is_tiled(scheme) || layout.spec.order_length > 0) return false;
  const std::optional<CodeSource> source = source_of(task);
  if (!source) return false;

  const int strip_tiles = code_warps * warp_turns * span_bytes / layout.tile_code_bytes;
  const int strips = ceil_div(layout.input_tiles, strip_tiles);
  if (strips > most_strips) return false;

  PackingParams params{.task = task,
                       .source = *source,
                       .strip_tiles = strip_tiles,
                       .middle_code = task.weights.middle_code(),
                       .scale_shift = exponent_of(task.scale_inputs()),
                       .record_shift = exponent_of(layout.record_inputs()),
                       .group_shift = exponent_of(scheme.group_size == Scheme::whole_row ? max_layer_dimension
                                                                                         : scheme.group_size),
                       .is_chained = chained};
  const int pre_scale_blocks =
      layout.spec.has_pre_scale ? ceil_div(layout.padded_inputs(), strips * block_threads) : 0;
  launch_kernel(reinterpret_cast<const void*>(&packing_kernel),
                {.grid = dim3(static_cast<unsigned>(pre_scale_blocks + layout.channel_tiles),
                              static_cast<unsigned>(strips)),
                 .threads = block_threads,
                 .dependent = chained && gpu.is_hopper(),
                 .stream = stream},
                params);
  return true;
}

}  // namespace garfish::detail::gpu
