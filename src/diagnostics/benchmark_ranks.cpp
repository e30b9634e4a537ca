#include <algorithm>
#include <chrono>
#include <cmath>
#include <limits>
#include <thread>

#include "core/errors.hpp"
#include "devices/backends.hpp"
#include "diagnostics/cold_copies.hpp"
#include "diagnostics/trial.hpp"
#include "garfish/communicator.hpp"
#include "garfish/diagnostics.hpp"
#include "garfish/shard.hpp"
#include "garfish/tuning.hpp"
#include "parallel/meeting.hpp"
#include "parallel/placement.hpp"

namespace garfish {
namespace detail {
namespace {

constexpr double meeting_seconds = 3600;  // Ranks tune in turn, and a rank that fails ends the wait.

/// Some rows of a matrix on any device, the first and the last among them.
std::vector<float> sample_rows(const ConstMatrix& matrix) {
  const std::int64_t count = std::min<std::int64_t>(matrix.rows, 32);
  std::vector<std::uint16_t> bits(matrix.columns);
  std::vector<float> values;
  for (std::int64_t index = 0; index < count; ++index) {
    const std::int64_t row = count == 1 ? 0 : index * (matrix.rows - 1) / (count - 1);
    copy(bits.data(), Device::cpu(), static_cast<const std::uint16_t*>(matrix.data) + row * matrix.row_stride,
         matrix.device, bits.size() * sizeof(bits[0]));
    for (const std::uint16_t& element : bits) values.push_back(load_float(&element, matrix.dtype, 0));
  }
  return values;
}

/// The sum of all ranks' parts, worked out on the host.
class SumCheck {
 public:
  SumCheck(const Meeting& meeting, const ConstMatrix& part) : ranks_(meeting.ranks()) {
    const std::vector<float> own = sample_rows(part);
    parts_.resize(own.size() * ranks_);
    meeting.gather(std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(parts_)));
  }

  /// NCCL may round after every addition. The other transports must give the very bits.
  void operator()(const ConstMatrix& y, Transport transport) const {
    const std::vector<float> sums = sample_rows(y);
    const double roundoff = transport == Transport::nccl ? ranks_ * unit_roundoff(y.dtype) : 0;
    for (std::size_t index = 0; index < sums.size(); ++index) {
      float sum = 0;
      double magnitude = 0;
      for (std::size_t part = index; part < parts_.size(); part += sums.size()) {
        sum += parts_[part];
        magnitude += std::fabs(parts_[part]);
      }
      const bool is_right = std::fabs(sums[index] - round_to(y.dtype, sum)) <= roundoff * magnitude;
      if (!is_right)
        fail(ErrorCode::internal, "a sum over ", ranks_, " ranks is wrong for ", y.rows, " rows");
    }
  }

 private:
  int ranks_;
  std::vector<float> parts_;
};

/// One rank's share of the benchmark.
class RankBench {
 public:
  RankBench(const Group& group, const Weights& shard, DType dtype, std::int64_t max_tokens,
            const LinearOptions& options)
      : meeting_(group, meeting_seconds),
        shard_(shard),
        packed_(shard, dtype, shard.device().is_cuda() ? short_calls : 1),
        layer_(LayerSpec::of(shard, dtype), packed_[0], shard.device(), options),
        workspace_(layer_.workspace_size(max_tokens), shard.device()),
        communicator_(group, shard.device(), max_tokens, shard.outputs()) {
    if (communicator_.transport() != Transport::peer_memory) {
      plain_.push_back(communicator_);
      return;
    }
    constexpr std::int64_t most_one_shot_tokens = 256;
    for (const std::int64_t limit : {most_one_shot_tokens, std::int64_t{0}})
      plain_.emplace_back(group, shard.device(), max_tokens, shard.outputs(),
                          CommunicatorOptions{.one_shot_tokens = limit});
  }

  [[nodiscard]] const std::string& transport() const { return communicator_.description(); }

  [[nodiscard]] RanksTiming time(std::int64_t tokens) const {
    const Trial trial(shard_, layer_.spec().activation_dtype, shard_.device(), tokens);
    const Buffer memory(2 * tokens * shard_.outputs(), shard_.device());
    Matrix y = trial.y();
    y.data = memory.data();
    const auto layer = [this](std::int64_t index) { return layer_.with_buffer(packed_[index]).settled(); };
    const auto forward = [&](std::int64_t index, Stream stream) {
      layer(index).forward(trial.x(), trial.y(), workspace_.bytes(), stream);
    };

    RanksTiming timing{.tactic = layer_.tactic(tokens).name()};
    trial.poison();
    timing.forward_us = slowest_us(tokens, forward);
    if (!trial.judge().passed)
      fail(ErrorCode::internal, timing.tactic, " gave a wrong result for ", tokens, " rows");

    const SumCheck check_sum(meeting_, trial.y());
    const auto checked_us = [&](const Communicator& communicator, const TimedCall& call) {
      backend_of(y.device).memory().fill(y.data, 0xFF, memory.size(), nullptr);
      synchronize(y.device);
      const double us = slowest_us(tokens, call);
      communicator.check();
      check_sum(y, communicator.transport());
      return us;
    };
    timing.fused_us = checked_us(communicator_, [&](std::int64_t index, Stream stream) {
      communicator_.forward(layer(index), trial.x(), y, workspace_.bytes(), stream);
    });
    timing.all_reduce_us = timing.separate_us = std::numeric_limits<double>::infinity();
    for (const Communicator& plain : plain_) {
      const double alone_us = checked_us(
          plain, [&](std::int64_t /*index*/, Stream stream) { plain.all_reduce(trial.y(), y, stream); });
      const double after_us = checked_us(plain, [&](std::int64_t index, Stream stream) {
        layer(index).forward(trial.x(), y, workspace_.bytes(), stream);
        plain.all_reduce(y, y, stream);
      });
      timing.all_reduce_us = std::min(timing.all_reduce_us, alone_us);
      timing.separate_us = std::min(timing.separate_us, after_us);
    }
    return timing;
  }

 private:
  /// The fewest calls in a timed series on a GPU, with few tokens and with many.
  static constexpr std::int64_t short_calls = 100;
  static constexpr std::int64_t long_calls = 8;

  [[nodiscard]] double slowest_us(std::int64_t tokens, const TimedCall& call) const {
    const Device device = shard_.device();
    const std::int64_t gpu_calls =
        tokens <= 256 ? round_up(short_calls, packed_.count()) : std::max(long_calls, packed_.fewest());
    const std::int64_t calls = meeting_.gather(device.is_cuda() ? gpu_calls : 4).front();
    // A GPU's clocks sag under load, so each time starts from rest.
    if (device.is_cuda()) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    const double us =
        backend_of(device).timer().time_together_us(call, calls, [this] { meeting_.wait_for_all(); });
    return std::ranges::max(meeting_.gather(us));
  }

  Meeting meeting_;
  Weights shard_;
  ColdCopies packed_;
  Linear layer_;
  Buffer workspace_;
  Communicator communicator_;
  std::vector<Communicator> plain_;  ///< One for each way to do a plain all-reduce.
};

/// A rank needs its device to itself to tune, and finds in the cache what another like it has found.
void tune_in_turn(const Group& group, const LayerSpec& spec, Device device, const LinearOptions& options,
                  const TuneOptions& tune_options) {
  const Meeting meeting(group, meeting_seconds);
  for (int rank = 0; rank < group.ranks; ++rank) {
    meeting.wait_for_all();
    if (rank == group.rank) tune(spec, device, options, tune_options);
  }
  meeting.wait_for_all();
}

}  // namespace
}  // namespace detail

RanksBenchmark benchmark_ranks(const Weights& weights, DType activation_dtype, Device device, int ranks,
                               std::span<const std::int64_t> tokens, const LinearOptions& layer_options,
                               bool tune_shards) {
  detail::require(!tokens.empty() && std::ranges::min(tokens) >= 1, "a benchmark needs at least 1 row");
  const detail::Placement placement(device, ranks);
  RanksBenchmark result{.placement = placement.description()};
  placement.run([&](const Group& group, Device own_device) {
    const Weights part = shard(weights, Axis::inputs, group.rank, ranks).to(own_device);
    if (tune_shards) {
      constexpr double seconds_for_each = 2;
      detail::tune_in_turn(group, LayerSpec::of(part, activation_dtype), own_device, layer_options,
                           {.budget_seconds = seconds_for_each * static_cast<double>(tokens.size()),
                            .tokens = {tokens.begin(), tokens.end()}});
    }
    const detail::RankBench bench(group, part, activation_dtype, std::ranges::max(tokens), layer_options);
    for (const std::int64_t count : tokens) {
      const RanksTiming timing = bench.time(count);
      if (group.rank == 0) result.timings.push_back(timing);
    }
    if (group.rank == 0) result.transport = bench.transport();
  });
  return result;
}

}  // namespace garfish
