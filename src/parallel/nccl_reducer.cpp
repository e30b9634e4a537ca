#include <algorithm>

#include "core/sizes.hpp"
#include "cuda/runtime.hpp"
#include "parallel/transports.hpp"
#include "parallel/waiting.hpp"
#include "parallel/watched_nccl.hpp"

namespace garfish::detail {
namespace {

/// Swizzled scales come in tiles of this many rows.
constexpr std::int64_t slab_row_multiple = 128;
constexpr std::int64_t most_slabs = 4;
/// With fewer, a product would lose more by reading its weights again than the overlap gains.
constexpr std::int64_t fewest_slab_rows = 512;

bool is_contiguous(const ConstMatrix& matrix) {
  return matrix.rows == 1 || matrix.row_stride == matrix.columns;
}

class NcclReducer final : public Reducer {
 public:
  NcclReducer(const Meeting& meeting, const Memory& memory, const Request& request)
      : device_(request.device.index()) {
    const gpu::DeviceScope scope(device_);
    Nccl::UniqueId id{};
    meeting.together([&] {
      const Nccl& library = nccl();
      if (meeting.rank() == 0) library.check(library.get_unique_id(&id), "start");
      contiguous_copy_ = memory.allocate(2 * request.max_tokens * request.max_outputs);
      side_stream_ = gpu::make_stream();
      cudaEvent_t event = nullptr;
      gpu::check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
      event_.reset(event);
      gpu::load_progress_mark();
    });
    id = meeting.gather(id).front();
    const Matrix scratch(contiguous_copy_.get(), DType::bf16, {request.max_tokens, request.max_outputs},
                         request.device);
    meeting.together([&] {
      nccl_ = std::make_unique<WatchedNccl>(id, meeting.rank(), meeting.ranks(), request.options, scratch);
    });
  }

  /// Each slab of rows is summed on a side stream while the next is computed.
  void sum(const Part& part, const Matrix& y, bool /*dependent*/, Stream stream) override {
    const gpu::DeviceScope scope(device_);
    const std::int64_t slabs = std::clamp<std::int64_t>(y.rows / fewest_slab_rows, 1, most_slabs);
    const std::int64_t slab_rows = round_up(ceil_div(y.rows, slabs), slab_row_multiple);
    auto* const summing = slabs > 1 ? side_stream_.get() : for_nccl(stream);
    const Matrix sums = contiguous(y);
    for (std::int64_t first = 0; first < y.rows; first += slab_rows) {
      const Matrix slab = sums.row_range(first, std::min(slab_rows, y.rows - first));
      part.write(first, slab);
      order(stream, summing);
      nccl_->all_reduce(slab.data, slab, summing);
    }
    order(summing, stream);
    if (!is_contiguous(y)) gpu::copy_matrix(sums, y, stream);
  }

  void all_reduce(const ConstMatrix& x, const Matrix& y, Stream stream) override {
    const gpu::DeviceScope scope(device_);
    const Matrix sums = contiguous(y);
    if (!is_contiguous(x)) gpu::copy_matrix(x, sums, stream);
    order(stream, for_nccl(stream));
    nccl_->all_reduce(is_contiguous(x) ? x.data : sums.data, sums, for_nccl(stream));
    order(for_nccl(stream), stream);
    if (!is_contiguous(y)) gpu::copy_matrix(sums, y, stream);
  }

  /// With NCCL, ranks do not compare their calls, so there is nothing to do.
  void sum_nothing(const Matrix& /*y*/, Stream /*stream*/) override {}

  void wait(Stream stream) override {
    const gpu::DeviceScope scope(device_);
    try {
      poll_until(Deadline::max(), [stream] { return gpu::has_finished(stream); });
    } catch (const Error& error) {
      nccl_->give_up(error.what());
      throw;
    }
  }

  [[nodiscard]] std::optional<std::string> fault() const override { return nccl_->fault(); }

 private:
  /// y itself if it is contiguous, and otherwise a view of `contiguous_copy_`.
  [[nodiscard]] Matrix contiguous(const Matrix& y) const {
    return {is_contiguous(y) ? y.data : contiguous_copy_.get(), y.dtype, {y.rows, y.columns}, y.device};
  }

  /// NCCL launches from a thread of its own, to which `cudaStreamPerThread` would mean another stream.
  [[nodiscard]] Stream for_nccl(Stream stream) const {
    return stream == cudaStreamPerThread ? side_stream_.get() : stream;
  }

  void order(Stream first, Stream then) const {
    if (first == then) return;
    gpu::check(cudaEventRecord(event_.get(), first), "record an event");
    gpu::check(cudaStreamWaitEvent(then, event_.get()), "wait for an event");
  }

  int device_;
  std::shared_ptr<std::byte> contiguous_copy_;
  gpu::OwnedStream side_stream_;
  gpu::OwnedEvent event_;
  std::unique_ptr<WatchedNccl> nccl_;
};

}  // namespace

std::unique_ptr<Reducer> make_nccl_reducer(const Meeting& meeting, const Memory& memory,
                                           const Request& request) {
  return std::make_unique<NcclReducer>(meeting, memory, request);
}

}  // namespace garfish::detail
