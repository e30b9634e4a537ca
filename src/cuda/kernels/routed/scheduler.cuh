#pragma once

#include <algorithm>

#include "cuda/kernels/routed/patch_queue.cuh"

namespace garfish::detail::gpu {

/// The warp that works out a block's patches from the routing. Patches are numbered by token block and then
/// along the channels, and the grid's blocks take them in turn.
template <int Tokens>
class Scheduler {
 public:
  /// The kernel that wrote the routing must have finished.
  __device__ __forceinline__ Scheduler(const RoutedParams& params, const PatchQueue& queue)
      : params_(params), queue_(queue) {
    if (params.is_sorted) {
      blocks_ = params.table.blocks;
      route_of_row_ = params.table.route_of_row;
      block_count_ = load_uncached<int>(&params.table.counts->blocks);
    } else {
      sort_routes();
    }
  }

  __device__ __forceinline__ void run() {
    const int parts = block_count_ > 0 ? params_.tile_cut.parts(block_count_) : 0;
    const int patches = block_count_ * parts;
    const auto grid = static_cast<int>(gridDim.x);
    // Each lane looks up one of the next patches, so that the warp waits for the table only once for all of
    // them.
#pragma unroll 1
    for (auto first = static_cast<int>(blockIdx.x); first < patches; first += warp_lanes * grid) {
      const int index = first + lane_index() * grid;
      const RoutedPatch own = index < patches ? patch_at(index, parts) : RoutedPatch{};
#pragma unroll 1
      for (int lane = 0; lane < warp_lanes && first + lane * grid < patches; ++lane) {
        queue_.push([&] {
          if (lane_index() == lane) queue_.patch() = own;
          list_sources(
              {__shfl_sync(all_lanes, own.rows.begin, lane), __shfl_sync(all_lanes, own.rows.count, lane)});
        });
      }
    }
    const RoutedPatch end = handover_slice();
    queue_.push([&] {
      if (lane_index() == 0) queue_.patch() = end;
    });
  }

 private:
  /// Sorts the routes within the warp, one for each lane. Experts are ordered by their first routes, so the
  /// up and the down product get the same order.
  __device__ __forceinline__ void sort_routes() {
    const int route = lane_index();
    const int expert = params_.routes.expert_of(route);
    const unsigned peers = __match_any_sync(all_lanes, expert);
    const int place = __popc(peers & ((1U << route) - 1));
    const int rows = expert != nowhere ? __popc(peers) : 0;
    const int blocks = params_.block_cut.blocks(rows);

    // Both counts are summed at once, in the halves of a word.
    const int own = place == 0 ? blocks << 16 | rows : 0;
    const int sums = running_sum_in_warp(own);
    const int before = __shfl_sync(all_lanes, sums - own, __ffs(static_cast<int>(peers)) - 1);
    const int first_row = before & 0xFFFF;
    QueueHead& head = queue_.head();
    if (place < blocks) head.blocks[(before >> 16) + place] = {expert, first_row, rows, place};
    if (expert != nowhere) head.route_of_row[first_row + place] = route;
    if (params_.is_up && blockIdx.x == 0 && route < params_.routes.count())
      params_.table.row_of_route[route] = expert != nowhere ? first_row + place : nowhere;
    __syncwarp();
    blocks_ = head.blocks;
    route_of_row_ = head.route_of_row;
    block_count_ = __shfl_sync(all_lanes, sums, warp_lanes - 1) >> 16;
  }

  [[nodiscard]] __device__ __forceinline__ RoutedPatch patch_at(int index, int parts) const {
    const auto number = static_cast<int>(static_cast<unsigned>(index) / parts);
    const int* fields = &blocks_[number].expert;
    const TokenBlock block{load_uncached<int>(fields, 0), load_uncached<int>(fields, 1),
                           load_uncached<int>(fields, 2), load_uncached<int>(fields, 3)};
    const BlockCut& cut = params_.block_cut;
    const bool is_alone = block.rows <= cut.most_rows;
    int part = index - number * parts;
    IndexRange rows{block.first_row, block.rows};
    if (!is_alone) {
      // As in a linear layer, an expert's patches run through a band of tokens before they move along the
      // channels.
      constexpr int band_blocks = band_tokens / Tokens;
      const int place = block.index % band_blocks;
      const int height = std::min(int{band_blocks}, cut.blocks(block.rows) - (block.index - place));
      const int within_band = place * parts + part;
      const int own_index = block.index - place + within_band % height;
      const int first = cut.first_row(block.rows, own_index);
      part = within_band / height;
      rows = {block.first_row + first, cut.first_row(block.rows, own_index + 1) - first};
    }
    return {params_.tile_cut.part(parts, part), rows, block.expert, is_alone};
  }

  /// This block's slice of the `Handover`. Tiles are stored by input tile, so the start of an expert's
  /// weights is what all of its patches read first.
  [[nodiscard]] __device__ __forceinline__ RoutedPatch handover_slice() const {
    const Handover& handover = params_.handover;
    const auto grid = static_cast<int>(gridDim.x);
    const int token_blocks = std::min({block_count_, handover.token_blocks, grid});
    if (token_blocks == 0) return {};
    const int slices = grid / token_blocks;
    const int bytes = std::min(round_up(ceil_div(handover.expert_bytes, slices), 128), handover.slice_bytes);
    const int first = static_cast<int>(blockIdx.x) / token_blocks * bytes;
    return {.channel_tiles = {first, std::min(bytes, handover.expert_bytes - first)},
            .rows = {},
            .expert = load_uncached<int>(&blocks_[blockIdx.x % token_blocks].expert),
            .reads_once = true};
  }

  __device__ __forceinline__ void list_sources(IndexRange rows) const {
    constexpr int turns = ceil_div(Tokens, warp_lanes);
    int routes[turns] = {};  // All loads are issued before any is used.
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const int row = turn * warp_lanes + lane_index();
      if (row < rows.count && params_.gathers)
        routes[turn] = load_uncached<int>(route_of_row_, rows.begin + row);
    }
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const int row = turn * warp_lanes + lane_index();
      if (row < rows.count)
        queue_.sources()[row] = params_.gathers ? params_.routes.token_of(routes[turn]) : rows.begin + row;
    }
  }

  const RoutedParams& params_;
  PatchQueue queue_;
  const TokenBlock* blocks_ = nullptr;
  const int* route_of_row_ = nullptr;
  int block_count_ = 0;
};

}  // namespace garfish::detail::gpu
