#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/kernels/patch.cuh"
#include "cuda/kernels/shared_memory.cuh"
#include "cuda/ptx/mma.cuh"

// Where a lane's outputs lie in y, and in the residual.

namespace garfish::detail::gpu {

inline constexpr int tile_channel_pairs = tile_channels / 2;

/// A lane's tokens in one column of a matrix: two neighbouring ones in each octet.
struct LaneColumn {
  int column;
  int first_token;
  int tokens;  ///< How many tokens exist from `first_token` on.

  /// Calls `function(index, exists, address)` for each of the lane's first `Count` tokens.
  template <int Count, class Unit, class Function>
  __device__ __forceinline__ void for_each(Unit* matrix, std::int64_t stride,
                                           const Function& function) const {
    Unit* address = matrix + first_token * stride + column;
#pragma unroll
    for (int index = 0; index < Count; index += 2, address += octet_tokens * stride) {
      function(index, index / 2 * octet_tokens < tokens, address);
      function(index + 1, index / 2 * octet_tokens + 1 < tokens, address + stride);
    }
  }
};

/// A lane's part of one tile of a patch: two neighbouring channels, and two neighbouring tokens of each
/// octet.
struct LaneOutputs {
  int pair;  ///< The index of the lane's channel pair in the layer.
  int first_token;
  int tokens;  ///< How many tokens the patch has from `first_token` on.
  ChannelEpilogue even{};
  ChannelEpilogue odd{};

  /// `epilogue_pairs` are the patch's.
  __device__ __forceinline__ LaneOutputs(const float4* epilogue_pairs, const Patch& patch, int tile)
      : pair((patch.channel_tiles.begin + tile) * tile_channel_pairs + lane_index() / 4),
        first_token(patch.tokens.begin + lane_index() % 4 * 2),
        tokens(patch.tokens.count - lane_index() % 4 * 2) {
    const float4 epilogues = epilogue_pairs[tile * tile_channel_pairs + lane_index() / 4];
    even = {epilogues.x, epilogues.y};
    odd = {epilogues.z, epilogues.w};
  }

  /// The sums with their channel's factor, alpha and the bias applied.
  [[nodiscard]] __device__ __forceinline__ Accumulator outputs(const Accumulator& sums, float alpha) const {
    return {even(sums.x, alpha), even(sums.y, alpha), odd(sums.z, alpha), odd(sums.w, alpha)};
  }

  /// The lane's tokens in column `index` of y, from `token` on. `token` starts an octet, and counts from the
  /// start of the patch.
  [[nodiscard]] __device__ __forceinline__ LaneColumn column(const Destination& y, int index,
                                                             int token) const {
    return {index, first_token + token, index < y.columns ? tokens - token : 0};
  }
};

/// Prefetches the residual of some tiles of a patch into L2. With few tokens it is there already.
template <int Tokens>
__device__ __forceinline__ void prefetch_residual(const Destination& y, const Patch& patch,
                                                  IndexRange tiles) {
  const ConstMatrix& residual = y.finish.residual;
  if (Tokens < least_paired_tokens || residual.data == nullptr || y.path != StorePath::pairs ||
      tiles.count <= 0)
    return;
  const auto* first = static_cast<const std::uint16_t*>(residual.data) +
                      patch.tokens.begin * residual.row_stride +
                      (patch.channel_tiles.begin + tiles.begin) * tile_channels;
#pragma unroll 1
  for (int token = lane_index(); token < patch.tokens.count; token += warp_lanes)
    prefetch(first + token * residual.row_stride);
}

/// Stores a rounded value for each token. A `Value` is one or two `Unit`s.
template <class Unit, class Value, int Count>
__device__ __forceinline__ void store_column(const Destination& y, const LaneColumn& column,
                                             const Value (&values)[Count]) {
  column.for_each<Count>(static_cast<Unit*>(y.data), y.stride, [&](int index, bool exists, Unit* to) {
    store_if(exists, reinterpret_cast<Value*>(to), values[index]);
  });
}

/// `store_column`, after adding the residual if there is one.
template <class Element, class Unit, class Value, int Count>
__device__ __forceinline__ void add_residual_and_store(const Destination& y, const LaneColumn& column,
                                                       Value (&values)[Count]) {
  const ConstMatrix& residual = y.finish.residual;
  if (residual.data != nullptr) {
    Value terms[Count] = {};  // All loads are issued before any is used.
    column.for_each<Count>(static_cast<const Unit*>(residual.data), residual.row_stride,
                           [&](int index, bool exists, const Unit* from) {
                             if (exists) terms[index] = load<Value>(from);
                           });
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      if constexpr (std::is_same_v<Value, float>) {
        values[index] += terms[index];
      } else {
        values[index] = static_cast<Value>(pair_add<Element>(values[index], terms[index]));
      }
    }
  }
  store_column<Unit>(y, column, values);
}

}  // namespace garfish::detail::gpu
