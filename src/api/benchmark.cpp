#include <algorithm>
#include <chrono>
#include <limits>
#include <thread>
#include <vector>

#include "api/backends.hpp"
#include "api/output_check.hpp"
#include "core/errors.hpp"
#include "core/sizes.hpp"
#include "garfish/diagnostics.hpp"

namespace garfish {
namespace detail {
namespace {

/// Copies of one block of memory, enough that none is still in a cache when its turn comes again.
class ColdCopies {
 public:
  ColdCopies(std::size_t size, Device device)
      : size_(round_up(size, 256)),
        count_(std::min(ceil_div(rotated_bytes, size_), most_copies)),
        memory_(size_ * count_, device) {}

  [[nodiscard]] std::int64_t count() const { return static_cast<std::int64_t>(count_); }

  [[nodiscard]] std::span<std::byte> operator[](std::int64_t index) const {
    return memory_.bytes().subspan(static_cast<std::size_t>(index) % count_ * size_, size_);
  }

  void replicate_first() const {
    const Backend& backend = backend_of(memory_.device());
    for (std::int64_t index = 1; index < count(); ++index) {
      backend.copy((*this)[index].data(), memory_.data(), size_, nullptr);
    }
    backend.synchronize(nullptr);
  }

 private:
  static constexpr std::size_t rotated_bytes = std::size_t{256} << 20;
  static constexpr std::size_t most_copies = 2048;  // Keeps the graph of a tiny layer a sensible length.

  std::size_t size_;
  std::size_t count_;
  Buffer memory_;
};

double time_checked(const Trial& trial, const std::string& what, const TimedCall& call, std::int64_t period) {
  trial.poison();
  const double us = backend_of(trial.y().device).time_us(call, period);
  if (!trial.judge().passed)
    fail(ErrorCode::internal, what, " gave a wrong result for ", trial.x().rows, " rows");
  return us;
}

/// A GPU's clocks sag under load, so each reported time starts from rest.
void rest(Device device) {
  if (device.is_cuda()) std::this_thread::sleep_for(std::chrono::milliseconds(80));
}

struct Fastest {
  double us = std::numeric_limits<double>::infinity();
  std::string tactic;
};

Fastest time_tactics(const Linear& layer, const ColdCopies& packed, const Trial& trial, int count) {
  const std::int64_t tokens = trial.x().rows;
  const auto time_tactic = [&](const Tactic& tactic) {
    const Linear forced = layer.with_tactic(tactic);
    const Buffer workspace(forced.workspace_size(tokens), layer.device());
    const auto call = [&](std::int64_t index, Stream stream) {
      forced.with_buffer(packed[index]).settled().forward(trial.x(), trial.y(), workspace.bytes(), stream);
    };
    return time_checked(trial, tactic.name(), call, packed.count());
  };

  const std::vector<Tactic> tactics = layer.tactics(tokens);
  const Tactic* best = &tactics.front();
  if (count > 1) {
    double least = std::numeric_limits<double>::infinity();
    for (const Tactic& tactic :
         std::span(tactics).first(std::min(tactics.size(), static_cast<std::size_t>(count)))) {
      if (const double us = time_tactic(tactic); us < least) {
        least = us;
        best = &tactic;
      }
    }
  }
  // The least of many noisy times would flatter, so the winner is timed afresh.
  rest(layer.device());
  return {time_tactic(*best), best->name()};
}

std::optional<double> time_vendor_product(const Weights& weights, const Trial& trial) {
  const Matrix& x = trial.x();
  const DenseProduct product = backend_of(x.device).vendor_product(x, trial.y());
  if (!product) return std::nullopt;
  const ColdCopies dense(static_cast<std::size_t>(weights.outputs() * weights.inputs()) * sizeof(Half),
                         x.device);
  dequantize(weights, Matrix(dense[0].data(), x.dtype, {weights.outputs(), weights.inputs()}, x.device));
  dense.replicate_first();
  const auto call = [&](std::int64_t index, Stream stream) { product(dense[index].data(), stream); };
  rest(x.device);
  return time_checked(trial, "cuBLASLt", call, dense.count());
}

std::optional<double> floor_us(const LayerSpec& spec, Device device, std::int64_t tokens) {
  const std::optional<DeviceRates> rates = backend_of(device).rates();
  if (!rates) return std::nullopt;
  const auto weights = static_cast<double>(spec.outputs * spec.inputs);
  const auto groups = static_cast<double>(spec.outputs * spec.scheme.group_count(spec.inputs));
  const double group_bytes = static_cast<double>(PackedLayout(spec).record_bytes) / tile_channels;
  return std::max((weights * spec.scheme.weight_bits() / 8 + groups * group_bytes) / rates->bytes_per_us,
                  2 * weights * static_cast<double>(tokens) / rates->operations_per_us);
}

}  // namespace
}  // namespace detail

Timing benchmark(const Weights& weights, DType activation_dtype, Device device, std::int64_t tokens,
                 const BenchmarkOptions& options) {
  detail::require(tokens >= 1, "a benchmark needs at least 1 row, not ", tokens);
  detail::require(options.tactics >= 1, "a benchmark needs at least 1 tactic, not ", options.tactics);
  const LayerSpec spec = LayerSpec::of(weights, activation_dtype);
  const Weights local = weights.to(device);
  const detail::ColdCopies packed(spec.packed_size(), device);
  pack(local, activation_dtype, packed[0], device);
  packed.replicate_first();
  const detail::Trial trial(local, activation_dtype, device, tokens);
  const auto time_layer = [&](bool chained) {
    const Linear layer(spec, packed[0], device, {.dependent_launch = chained, .portable = options.portable});
    return detail::time_tactics(layer, packed, trial, options.tactics);
  };

  const detail::Fastest plain = time_layer(false);
  const detail::Fastest chained = device.is_cuda() ? time_layer(true) : plain;
  Timing timing{.plain_us = plain.us,
                .chained_us = chained.us,
                .cublas_us = std::nullopt,
                .floor_us = detail::floor_us(spec, device, tokens),
                .tactic = chained.tactic};
  if (device.is_cuda()) {
    Weights bare = local;  // The baseline is the product alone.
    bare.bias = bare.pre_scale = {};
    timing.cublas_us =
        detail::time_vendor_product(bare, detail::Trial(bare, activation_dtype, device, tokens));
  }
  return timing;
}

}  // namespace garfish
