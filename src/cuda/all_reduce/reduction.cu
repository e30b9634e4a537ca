// The kernel that sums ranks' parts over peer memory; exchange.hpp has the protocol.
//
// After a product that pushes its part to the inboxes, this kernel starts while the product is still running,
// and sums packets as they arrive. A thread handles the same positions in every slice, and a block's last
// warp first compares the signatures. A long product leaves multiprocessors for only a few blocks. Those sum
// its finished tiles and send them on, taking runs of packets from an atomic counter (`Reduction::tickets`).
// The other blocks join in when the product ends.

#include "cuda/all_reduce/reduction.hpp"

#include "cuda/all_reduce/receiver.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/warp.cuh"
#include "formats/tile.hpp"

namespace garfish::detail::gpu {
namespace {

/// On Hopper, a block then fits on a multiprocessor beside one of a product that leaves half of it free.
constexpr int block_warps = 16;
constexpr int thread_registers = since_hopper ? 56 : 96;
constexpr unsigned run_packets = 4 * warp_lanes;

template <class Element>
class Summer {
 public:
  __device__ __forceinline__ Summer(const Reduction& reduction, Receiver& receiver)
      : reduction_(reduction), exchange_(reduction.exchange), receiver_(receiver) {}

  __device__ __forceinline__ void send_part() const {
    for_each_place([this](int index, Position at) {
      if (exchange_.slices > 1) {
        scatter(index, at);
        return;
      }
      const Packet part = sendable(read_packet(reduction_.x, at));
      if (!receiver_.failed()) post_to_others(exchange_.rank, index, part);
    });
  }

  __device__ __forceinline__ void sum_parts() const {
    const int slice = exchange_.slices == 1 ? 0 : exchange_.rank;
    const auto sum_place = [this, slice](int index, Position at) {
      if (!exists(slice, at)) return;
      Packet sum = sum_in_rank_order(index, within(slice, at));
      if (receiver_.failed()) {
        sum = packet_of(nan_pair);
      } else if (exchange_.slices > 1) {
        post_to_others(exchange_.ranks + exchange_.rank, index, sum);
      }
      write_packet(reduction_.y, within(slice, at), sum);
    };
    if (reduction_.tickets != nullptr) {
      for_each_drawn_place(sum_place);
    } else {
      for_each_place(sum_place);
    }
  }

  __device__ __forceinline__ void sum_parts_in_switch() const {
    const MulticastBins& window = reduction_.multicast;
    Packet* sums = window.sums + half_of(window) + exchange_.rank * exchange_.slice_packets;
    for_each_place([&](int index, Position at) {
      if (!exists(exchange_.rank, at) || receiver_.failed()) return;
      const int slices_before = at.row * (exchange_.slices - 1) + exchange_.rank;
      const Packet* parts = window.parts + index + slices_before * (exchange_.slice_columns / packet_columns);
      post_to_all(sums + index, sendable(sum_in_switch<Element>(parts)));
    });
  }

  __device__ __forceinline__ void collect_sums() const {
    const MulticastBins& window = reduction_.multicast;
    const bool by_multicast = window.parts != nullptr;
    Packet* bins = by_multicast ? window.own_sums + half_of(window) : bin(exchange_.rank, exchange_.ranks);
    for_each_place([&](int index, Position at) {
      for (int first = 0; first < exchange_.ranks; first += batch_packets) {
        const unsigned wanted = batch_of(
            first, [&](int rank) { return exists(rank, at) && (by_multicast || rank != exchange_.rank); });
        Packet sums[batch_packets] = {};
        receiver_.take(sums, bins + index, first, wanted);
        if (receiver_.failed()) return;
        for_each_in(wanted,
                    [&](int each) { write_packet(reduction_.y, within(first + each, at), sums[each]); });
      }
    });
  }

  __device__ __forceinline__ void write_nans() const {
    for_each_place([this](int /*index*/, Position at) {
      for (int slice = 0; slice < exchange_.slices; ++slice)
        write_packet(reduction_.y, within(slice, at), packet_of(nan_pair));
    });
  }

 private:
  /// Consecutive runs of 32 packets go to different blocks, so that a small call still uses many blocks.
  template <class Function>
  __device__ __forceinline__ void for_each_place(const Function& function) const {
    const unsigned first = (threadIdx.x / warp_lanes * gridDim.x + blockIdx.x) * warp_lanes + lane_index();
#pragma unroll 1
    for (unsigned index = first; index < places(); index += gridDim.x * block_warps * warp_lanes)
      visit(index, function);
  }

  template <class Function>
  __device__ __forceinline__ void for_each_drawn_place(const Function& function) const {
#pragma unroll 1
    for (unsigned first = draw_run(); first < places();) {
      if (first + lane_index() < places()) visit(first + lane_index(), function);
      first += warp_lanes;
      if (first % run_packets == 0 || first >= places()) first = draw_run();
    }
  }

  /// Takes the next run of packets from the counter. Every warp draws one ticket past the end, and the last
  /// of those wraps the counter to 0 for the next call.
  [[nodiscard]] __device__ __forceinline__ unsigned draw_run() const {
    const unsigned last_ticket = ceil_div(places(), run_packets) + gridDim.x * block_warps - 1;
    const unsigned ticket = lane_index() == 0 ? atomicInc(reduction_.tickets, last_ticket) : 0;
    return __shfl_sync(all_lanes, ticket, 0) * run_packets;
  }

  template <class Function>
  __device__ __forceinline__ void visit(unsigned index, const Function& function) const {
    const unsigned row_packets = exchange_.slice_columns / packet_columns;
    function(static_cast<int>(index), Position{static_cast<int>(index / row_packets),
                                               static_cast<int>(index % row_packets * packet_columns)});
  }

  [[nodiscard]] __device__ __forceinline__ unsigned places() const { return exchange_.slice_packets; }

  /// A mask with a bit for each rank from `first` on that `choose` accepts.
  template <class Choose>
  [[nodiscard]] __device__ __forceinline__ unsigned batch_of(int first, const Choose& choose) const {
    unsigned chosen = 0;
#pragma unroll
    for (int each = 0; each < batch_packets; ++each) {
      if (first + each < exchange_.ranks && choose(first + each)) chosen |= 1U << each;
    }
    return chosen;
  }

  template <class Function>
  static __device__ __forceinline__ void for_each_in(unsigned batch, const Function& function) {
#pragma unroll
    for (int each = 0; each < batch_packets; ++each) {
      if ((batch >> each & 1) != 0) function(each);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Position within(int slice, Position at) const {
    return {at.row, slice * exchange_.slice_columns + at.column};
  }

  /// Whether a packet is sent for this position. Products push whole tiles, so that includes the padding of
  /// the last tile, which must be taken from the inbox too.
  [[nodiscard]] __device__ __forceinline__ bool exists(int slice, Position at) const {
    return (within(slice, at).column & -tile_channels) < static_cast<int>(reduction_.y.columns);
  }

  [[nodiscard]] __device__ __forceinline__ Packet* bin(int receiver, int number) const {
    return inbox_bin(exchange_, receiver, receiver_.epoch(), number);
  }

  [[nodiscard]] __device__ __forceinline__ int half_of(const MulticastBins& window) const {
    return static_cast<int>(receiver_.epoch() % 2) * window.half_packets;
  }

  __device__ __forceinline__ void post_to_others(int bin_number, int index, const Packet& packet) const {
#pragma unroll 1
    for (int rank = exchange_.rank_after(exchange_.rank); rank != exchange_.rank;
         rank = exchange_.rank_after(rank))
      post(bin(rank, bin_number) + index, packet);
  }

  __device__ __forceinline__ void scatter(int index, Position at) const {
#pragma unroll 1
    for (int first = 0; first < exchange_.ranks; first += batch_packets) {
      const unsigned others =
          batch_of(first, [&](int rank) { return rank != exchange_.rank && exists(rank, at); });
      Packet parts[batch_packets] = {};
      for_each_in(others,
                  [&](int each) { parts[each] = read_packet(reduction_.x, within(first + each, at)); });
      for_each_in(receiver_.failed() ? 0 : others,
                  [&](int each) { post(bin(first + each, exchange_.rank) + index, sendable(parts[each])); });
    }
  }

  [[nodiscard]] __device__ __forceinline__ Packet sum_in_rank_order(int index, Position at) const {
    const int rank_in_x = reduction_.x.data != nullptr ? exchange_.rank : -1;
    PacketSum<Element> sum;
#pragma unroll 1
    for (int first = 0; first < exchange_.ranks; first += batch_packets) {
      const unsigned all = batch_of(first, [](int /*rank*/) { return true; });
      const unsigned sent = batch_of(first, [&](int rank) { return rank != rank_in_x; });
      const Packet own = sent != all ? read_packet(reduction_.x, at) : Packet{};
      Packet parts[batch_packets] = {own, own, own, own};
      receiver_.take(parts, bin(exchange_.rank, 0) + index, first, sent);
      for_each_in(all, [&](int each) { sum.add(parts[each]); });
    }
    return sum.rounded();
  }

  const Reduction& reduction_;
  const Exchange& exchange_;
  Receiver& receiver_;
};

template <class Element>
__device__ __forceinline__ void reduce(const Reduction& reduction) {
  const Exchange& exchange = reduction.exchange;
  const bool by_multicast = since_hopper && reduction.multicast.parts != nullptr;
  const bool is_pushed = reduction.x.data == nullptr && !by_multicast;
  if (reduction.releases_next_kernel) release_next_kernel();
  // A product lets this kernel start only after its own wait, so all before the product has finished.
  if (!is_pushed) wait_for_previous_kernel();

  Receiver receiver(reduction);
  const Summer<Element> summer(reduction, receiver);
  const bool checks = threadIdx.x / warp_lanes == block_warps - 1;
  if (by_multicast) fence_multicast();  // Our part must be in place before our signature says so.
  if (checks && !is_pushed && blockIdx.x == 0 && !receiver.failed())
    send_signature(exchange, receiver.epoch(), lane_index());
  if (reduction.x.data != nullptr) summer.send_part();
  if (checks && lane_index() < exchange.ranks) receiver.check_signature(lane_index());
  // Wait for the signature check in two cases. With multicast, a signature also says that its rank's part is
  // in place. With tickets, a block writes sums anywhere in y, and so could not overwrite its own with NaN
  // after a mismatch.
  if (by_multicast || reduction.tickets != nullptr) receiver.share_failure();
  if (by_multicast) {
    fence_multicast();  // The switch must read no part before its signature has come.
    summer.sum_parts_in_switch();
  } else {
    summer.sum_parts();
  }
  if (exchange.slices > 1) summer.collect_sums();
  receiver.share_failure();
  if (receiver.failed()) summer.write_nans();

  wait_for_previous_kernel();  // The product reads the epoch too.
  if (threadIdx.x == 0) exchange.own().epochs[blockIdx.x] = receiver.epoch() + 1;
}

__global__ void __maxnreg__(thread_registers) reduction_kernel(const __grid_constant__ Reduction reduction) {
  if (reduction.y.dtype == DType::f16) {
    reduce<Half>(reduction);
  } else {
    reduce<BFloat16>(reduction);
  }
}

}  // namespace

void load_reduction() {
  load_kernel(reinterpret_cast<const void*>(&reduction_kernel), nominal_shared_bytes);
}

void launch_reduction(Reduction reduction, int blocks, bool dependent, Stream stream) {
  launch_kernel(reinterpret_cast<const void*>(&reduction_kernel),
                {.grid = dim3(static_cast<unsigned>(blocks)),
                 .threads = block_warps * warp_lanes,
                 .dependent = dependent,
                 .stream = stream},
                reduction);
}

}  // namespace garfish::detail::gpu
