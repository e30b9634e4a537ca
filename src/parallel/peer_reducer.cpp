#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/errors.hpp"
#include "core/sizes.hpp"
#include "cuda/all_reduce/reduction.hpp"
#include "cuda/kernels/params.hpp"
#include "cuda/runtime.hpp"
#include "parallel/peer_memory.hpp"
#include "parallel/signature.hpp"
#include "parallel/transports.hpp"
#include "parallel/waiting.hpp"

namespace garfish::detail {
namespace {

using gpu::Exchange;
using gpu::Packet;

/// Just below the wrap, so that every communicator crosses it in its first calls and not after days.
constexpr std::uint32_t first_epoch = 0xFFFFFFFA;
constexpr std::uint32_t has_failed = 1;

int slice_columns(std::int64_t columns, int slices) {
  return static_cast<int>(round_up(ceil_div(columns, slices), tile_channels));
}

int slice_packets(std::int64_t rows, std::int64_t columns, int slices) {
  return static_cast<int>(rows * slice_columns(columns, slices) / gpu::packet_columns);
}

bool supports_multicast(int device) {
  int supported = 0;
  gpu::check(GARFISH_DRIVER_FUNCTION(cuDeviceGetAttribute)(&supported,
                                                           CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, device),
             "query the GPU");
  return supported != 0;
}

/// Tells a CUDA context from all others, in any process.
struct ContextName {
  std::uint64_t process = 0;
  CUcontext context = nullptr;

  static ContextName current() {
    static const std::uint64_t this_process = random_id();
    return {this_process, gpu::current_context()};
  }
  bool operator==(const ContextName&) const = default;
};

class PeerReducer final : public Reducer {
 public:
  PeerReducer(const Meeting& meeting, const Memory& memory, const Request& request, bool with_multicast)
      : request_(request), rank_(meeting.rank()), ranks_(meeting.ranks()) {
    std::shared_ptr<std::byte> own;
    ContextName context;
    meeting.together([&] {
      const gpu::DeviceScope scope(request.device.index());
      context = ContextName::current();
      examine_gpu();
      if (with_multicast) prepare_window(memory);
      own = make_mailbox(memory);
      fault_ = gpu::make_pinned<gpu::Fault>();
      tickets_ = memory.allocate(sizeof(std::uint32_t));
      memory.fill(tickets_.get(), 0, sizeof(std::uint32_t), nullptr);
      memory.synchronize(nullptr);
      gpu::load_reduction();
      side_stream_ = gpu::make_stream();
    });
    choose_blocks(static_cast<int>(std::ranges::count(meeting.gather(context), context)));
    memories_ = std::make_unique<PeerMemory>(meeting, request.device.index(), own);
  }

  void sum(const Part& part, const Matrix& y, bool dependent, Stream stream) override {
    const Exchange exchange = exchange_for(y);
    const gpu::DeviceScope scope(request_.device.index());
    ConstMatrix unsent;
    if (uses_multicast(exchange)) {
      part.write(0, part_in_window(exchange, y));
    } else if (part.can_push(exchange)) {
      part.push(exchange);
    } else {
      part.write(0, y);
      unsent = y;
    }
    reduce(exchange, unsent, y, dependent, stream);
  }

  void all_reduce(const ConstMatrix& x, const Matrix& y, Stream stream) override {
    const Exchange exchange = exchange_for(y);
    const gpu::DeviceScope scope(request_.device.index());
    if (uses_multicast(exchange)) gpu::copy_matrix(x, part_in_window(exchange, y), stream);
    reduce(exchange, uses_multicast(exchange) ? ConstMatrix() : x, y, true, stream);
  }

  void sum_nothing(const Matrix& y, Stream stream) override {
    const gpu::DeviceScope scope(request_.device.index());
    // A reduction without an x would leave the signature to a product. No element of this one is read.
    const Matrix nothing(tickets_.get(), y.dtype, {0, 0}, y.device);
    Exchange exchange = exchange_for(nothing);
    exchange.signature = signature_of(y, false);
    reduce(exchange, nothing, nothing, true, stream);
  }

  void wait(Stream stream) override {
    const gpu::DeviceScope scope(request_.device.index());
    try {
      poll_until(Deadline::max(), [stream] { return gpu::has_finished(stream); });
    } catch (const Error&) {
      was_abandoned_ = true;
      // A kernel that waits for other ranks keeps reading this word, and gives up once it is set.
      cudaMemcpyAsync(&mailbox_of(rank_).failed, &has_failed, sizeof has_failed, cudaMemcpyHostToDevice,
                      side_stream_.get());
      throw;
    }
  }

  [[nodiscard]] std::optional<std::string> fault() const override {
    if (was_abandoned_) return "this rank gave up a wait for the others";
    switch (std::atomic_ref(fault_->kind).load(std::memory_order_acquire)) {
      case gpu::FaultKind::time_out: return describe_silence(fault_->rank, request_.options.timeout_seconds);
      case gpu::FaultKind::disagreement:
        return describe_disagreement(fault_->own_signature, fault_->rank, fault_->other_signature);
      case gpu::FaultKind::none: break;
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] gpu::Mailbox& mailbox_of(int rank) const {
    return *reinterpret_cast<gpu::Mailbox*>(memories_->of(rank));
  }

  void examine_gpu() {
    if (!request_.options.peer_memory) fail(ErrorCode::unavailable, "it is switched off");
    if (ranks_ > gpu::max_peer_ranks)
      fail(ErrorCode::unsupported, "there are over ", gpu::max_peer_ranks, " ranks");
    const gpu::GpuProperties properties = gpu::GpuProperties::of(request_.device.index());
    multiprocessors_ = gpu::context_multiprocessors(properties.index).value_or(properties.multiprocessors);
    const int stated = request_.options.multiprocessors;
    require(stated <= multiprocessors_, "multiprocessors is ", stated, " but the context has ",
            multiprocessors_);
    is_hopper_ = properties.is_hopper();
  }

  /// Ranks that share multiprocessors must leave most of them free while they wait, for the products that
  /// they are waiting for. A cluster of such a product needs several free ones that are close together.
  void choose_blocks(int ranks_in_context) {
    const int stated = request_.options.multiprocessors;
    blocks_ =
        ranks_in_context == 1 ? multiprocessors_ : std::max(multiprocessors_ / (4 * ranks_in_context), 1);
    if (stated > 0) blocks_ = std::min(blocks_, stated);
    has_context_to_itself_ = blocks_ == multiprocessors_;
    blocks_ = std::min(blocks_, gpu::max_reducing_blocks);
  }

  /// The window holds this rank's part, and two halves of sums.
  void prepare_window(const Memory& memory) {
    const MulticastWindow& window = request_.options.multicast;
    if (window.multicast == nullptr) fail(ErrorCode::unavailable, "there is no window");
    require(window.local != nullptr && is_aligned(window.local, sizeof(Packet)) &&
                is_aligned(window.multicast, sizeof(Packet)),
            "the multicast window needs two addresses that are aligned to ", sizeof(Packet), " bytes");
    const int third = ranks_ * slice_packets(request_.max_tokens, request_.max_outputs, ranks_);
    const std::size_t size = 3 * sizeof(Packet) * third;
    require(window.size >= size, "the multicast window has ", window.size, " bytes but needs ", size);
    if (!is_hopper_ || !supports_multicast(request_.device.index()))
      fail(ErrorCode::unavailable, "the GPU does not support it");
    memory.fill(window.local, 0xFF, size, nullptr);
    auto* everywhere = static_cast<Packet*>(window.multicast);
    multicast_ = {.parts = everywhere,
                  .sums = everywhere + third,
                  .own_sums = static_cast<Packet*>(window.local) + third,
                  .half_packets = third};
  }

  [[nodiscard]] std::shared_ptr<std::byte> make_mailbox(const Memory& memory) {
    const std::int64_t one_shot_rows =
        std::min(request_.max_tokens, request_.options.one_shot_tokens.value_or(gpu::most_broadcast_tokens));
    const int two_shot_packets = multicast_.parts != nullptr
                                     ? 0
                                     : 2 * slice_packets(request_.max_tokens, request_.max_outputs, ranks_);
    half_packets_ =
        ranks_ * std::max(slice_packets(one_shot_rows, request_.max_outputs, 1), two_shot_packets);
    const std::size_t size =
        round_up(sizeof(gpu::Mailbox) + 2 * sizeof(Packet) * half_packets_, ipc_page_bytes);

    gpu::Mailbox mailbox{};
    std::ranges::fill(mailbox.epochs, first_epoch);
    std::shared_ptr<std::byte> buffer = memory.allocate(size);
    memory.fill(buffer.get(), 0xFF, size, nullptr);
    memory.copy(buffer.get(), &mailbox, sizeof mailbox, nullptr);
    memory.synchronize(nullptr);
    return buffer;
  }

  /// One shot sends R - 1 times the result, and two send 2 (R - 1) / R times it but wait twice. On partitions
  /// of an H100 they break even near this size, which NVLink too would carry in about the time of a wait.
  [[nodiscard]] bool takes_one_shot(const Matrix& y) const {
    if (request_.options.one_shot_tokens) return y.rows <= *request_.options.one_shot_tokens;
    constexpr std::int64_t most_sent_bytes = 512 << 10;
    return y.rows <= gpu::most_broadcast_tokens && 2 * y.rows * y.columns * (ranks_ - 1) <= most_sent_bytes;
  }

  [[nodiscard]] Exchange exchange_for(const Matrix& y) const {
    const int slices = takes_one_shot(y) ? 1 : ranks_;
    Exchange exchange{.ranks = ranks_,
                      .rank = rank_,
                      .slices = slices,
                      .slice_columns = slice_columns(y.columns, slices),
                      .slice_packets = slice_packets(y.rows, y.columns, slices),
                      .half_packets = half_packets_,
                      .signature = signature_of(y, slices > 1)};
    for (int rank = 0; rank < ranks_; ++rank) exchange.mailboxes[rank] = &mailbox_of(rank);
    return exchange;
  }

  [[nodiscard]] bool uses_multicast(const Exchange& exchange) const {
    return multicast_.parts != nullptr && exchange.slices > 1;
  }

  [[nodiscard]] Matrix part_in_window(const Exchange& exchange, const Matrix& y) const {
    return Matrix(request_.options.multicast.local, y.dtype, {y.rows, y.columns}, y.device)
        .with_row_stride(exchange.slices * exchange.slice_columns);
  }

  void reduce(const Exchange& exchange, const ConstMatrix& x, const Matrix& y, bool dependent,
              Stream stream) const {
    // With fewer packets, the atomic counter would cost more than it saves.
    constexpr int fewest_drawn_packets_a_block = 2048;
    const bool draws_tickets = x.data == nullptr && exchange.slices > 1 &&
                               exchange.slice_packets >= blocks_ * fewest_drawn_packets_a_block;
    gpu::launch_reduction(
        {.exchange = exchange,
         .x = x,
         .y = y,
         .multicast = uses_multicast(exchange) ? multicast_ : gpu::MulticastBins{},
         .timeout_ticks =
             static_cast<std::uint32_t>(std::ceil(request_.options.timeout_seconds * 1e9 / gpu::tick_ns)),
         .fault = fault_.get(),
         .tickets = draws_tickets ? reinterpret_cast<std::uint32_t*>(tickets_.get()) : nullptr,
         .releases_next_kernel = has_context_to_itself_},
        blocks_, dependent && is_hopper_, stream);
  }

  Request request_;
  int rank_;
  int ranks_;
  int multiprocessors_ = 0;
  int blocks_ = 0;
  bool has_context_to_itself_ = false;
  bool is_hopper_ = false;
  int half_packets_ = 0;
  gpu::MulticastBins multicast_;
  gpu::Pinned<gpu::Fault> fault_;
  std::shared_ptr<std::byte> tickets_;
  gpu::OwnedStream side_stream_;
  std::atomic<bool> was_abandoned_ = false;
  std::unique_ptr<PeerMemory> memories_;
};

}  // namespace

std::unique_ptr<Reducer> make_peer_reducer(const Meeting& meeting, const Memory& memory,
                                           const Request& request, bool with_multicast) {
  return std::make_unique<PeerReducer>(meeting, memory, request, with_multicast);
}

}  // namespace garfish::detail
