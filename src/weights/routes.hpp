#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/elements.hpp"
#include "core/host_device.hpp"
#include "core/sizes.hpp"
#include "garfish/experts.hpp"

// A route takes one token to one expert. With k for each token, route r is choice r % k of token r / k.
// Between x and y, each route has a row of its own in the workspace, and those of one expert are neighbours.

namespace garfish::detail {

/// Stands for a route's expert or row, if this layer does not hold the expert.
inline constexpr int nowhere = -1;

/// Bypasses a GPU's L1, which may be stale in a kernel that has not yet waited for the previous one.
template <class Integer>
GARFISH_HOST_DEVICE Integer load_uncached(const void* base, std::int64_t index = 0) {
#ifdef __CUDA_ARCH__
  return static_cast<const volatile Integer*>(base)[index];
#else
  return load<Integer>(base, index);
#endif
}

/// Turns a pointer into the first expert's buffer into one for the expert that lies `offset` bytes later.
template <class Value>
GARFISH_HOST_DEVICE const Value* of_expert(const Value* of_first, std::int64_t offset) {
  return reinterpret_cast<const Value*>(reinterpret_cast<const std::byte*>(of_first) + offset);
}

/// A call's routing, as one layer sees it.
struct Routes {
  Routing given;
  int first_expert;
  int experts;

  [[nodiscard]] constexpr int top_k() const { return static_cast<int>(given.ids.columns); }
  [[nodiscard]] constexpr int count() const { return static_cast<int>(given.ids.rows) * top_k(); }
  [[nodiscard]] constexpr int token_of(int route) const {
    return static_cast<int>(static_cast<unsigned>(route) / top_k());
  }

  /// The index in this layer of the route's expert, or `nowhere`.
  [[nodiscard]] GARFISH_HOST_DEVICE int expert_of(int route) const {
    int expert[1];
    experts_of(expert, route, 0);
    return expert[0];
  }

  /// The same for several routes that are `step` apart, with all loads in flight together. Routes past the
  /// last give `nowhere`.
  template <int Count>
  GARFISH_HOST_DEVICE void experts_of(int (&found)[Count], int first, int step) const {
    if (given.ids.dtype == DType::int32) {
      load_experts<std::int32_t>(found, first, step);
    } else {
      load_experts<std::int64_t>(found, first, step);
    }
  }

  [[nodiscard]] GARFISH_HOST_DEVICE float weight_of(int route) const {
    return load_float(given.weights, token_of(route), route % top_k());
  }

 private:
  template <class Id, int Count>
  GARFISH_HOST_DEVICE void load_experts(int (&found)[Count], int first, int step) const {
    const bool is_contiguous = given.ids.column_stride == 1 && given.ids.row_stride == top_k();
    Id ids[Count];
    for (int index = 0, route = first; index < Count; ++index, route += step) {
      ids[index] = nowhere;
      if (route >= count()) continue;
      ids[index] = load_uncached<Id>(
          given.ids.data, is_contiguous ? route : element_index(given.ids, token_of(route), route % top_k()));
    }
    for (int index = 0; index < Count; ++index) {
      const bool is_held = ids[index] >= first_expert && ids[index] < first_expert + experts;
      found[index] = is_held ? static_cast<int>(ids[index] - first_expert) : nowhere;
    }
  }
};

/// How an expert's rows are cut into token blocks: into the fewest, with about as many steps in each.
struct BlockCut {
  int most_rows;
  int step;  ///< A block's rows are padded to a multiple of this, which divides `most_rows`.

  [[nodiscard]] constexpr int blocks(int rows) const {
    // The first case spares a kernel the division.
    return rows <= most_rows ? static_cast<int>(rows > 0) : ceil_div(rows, most_rows);
  }

  /// A block's first row, counted within the expert. For the block after the last, this gives `rows`.
  [[nodiscard]] constexpr int first_row(int rows, int block) const {
    const int steps = ceil_div(rows, step);
    const int count = ceil_div(rows, most_rows);
    return std::min((steps / count * block + std::min(block, steps % count)) * step, rows);
  }
};

/// One of an expert's token blocks.
struct alignas(16) TokenBlock {
  int expert;
  int first_row;  ///< The expert's first row, and not this block's.
  int rows;       ///< All of the expert's rows.
  int index;      ///< Among the expert's blocks, which are neighbours in a table.
};

/// The routes that have an expert, sorted by that. The order within an expert may change from run to run,
/// since no row's result depends on its place.
struct RouteTable {
  struct Counts {
    int blocks;
    int rows;
  };

  Counts* counts;
  TokenBlock* blocks;
  int* route_of_row;
  int* row_of_route;  ///< Or `nowhere`.
};

}  // namespace garfish::detail
