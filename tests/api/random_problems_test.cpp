// Seeded random problems over scheme, shape, options, strides, alignment and tactic. A seed stands for a
// layer and its calls, and GARFISH_TEST_SEED chooses which to run.

#include "api/random_problems.hpp"

#include <atomic>
#include <iostream>
#include <mutex>
#include <set>

#include "api/random_call.hpp"
#include "core/errors.hpp"
#include "core/parallel.hpp"
#include "support/environment.hpp"
#include "support/guarded_memory.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

using detail::concat;

constexpr int inputs_per_layer = 4;
constexpr int problems_per_input = 4;

/// A layer over a dirty buffer that is aligned no better than it must be.
struct RandomLayer {
  RandomLayer(Dice& dice, const LayerSpec& spec, Device device)
      : options(random_options(dice, spec, device)),
        weights(random_weights(spec, dice.bits()).to(device)),
        memory(device),
        packed(memory.place(spec.packed_size(), 16 * dice.below(16))),
        linear(spec, packed, device, options),
        tactics(linear.tactics(1)) {
    pack(weights, spec.activation_dtype, packed, device);
    synchronize(device);
    if (dice.one_in(2)) linear = linear.settled();
  }

  LinearOptions options;
  Weights weights;
  GuardedMemory memory;
  std::span<std::byte> packed;
  Linear linear;
  std::vector<Tactic> tactics;
};

/// Runs the problems of any number of seeds. Threads make layers side by side, but take turns to call them,
/// so that a fault on a GPU is blamed on the right problem.
class Campaign {
 public:
  explicit Campaign(Device device) : device_(device), memory_(device) {}

  void run(std::uint64_t seed) {
    constexpr int most_reported_failures = 10;
    if (failures_ >= most_reported_failures) return;
    Dice dice(seed);
    const LayerSpec spec = random_spec(dice, device_);
    std::string call = "before any call";
    try {
      const RandomLayer layer(dice, spec, device_);
      const std::scoped_lock lock(turn_);
      for (int input = 0; input < inputs_per_layer; ++input) run_input(dice, layer, call);
      if (layer.options.batch_invariant) check_row_alone(dice, layer, call);
      require_that(layer.memory.guards_are_intact(), "bytes beside the packed buffer were written");
    } catch (const std::exception& error) {
      ++failures_;
      ADD_FAILURE() << "GARFISH_TEST_SEED=" << seed << ": " << spec.description() << "\n"
                    << call << "\n"
                    << error.what();
    }
  }

  [[nodiscard]] std::int64_t problems() const { return problems_; }

  [[nodiscard]] std::string summary() const {
    return concat(problems_, " problems passed, with ", tactics_.size(), " distinct tactics and ",
                  scheme_tactics_.size(), " pairs of scheme and tactic; the worst error is ",
                  std::to_string(worst_error_), " of its bound");
  }

 private:
  static void require_that(bool holds, const std::string& otherwise) {
    if (!holds) throw std::runtime_error(otherwise);
  }

  /// `description` says at all times what is running.
  void run_input(Dice& dice, const RandomLayer& layer, std::string& description) {
    const LayerSpec& spec = layer.linear.spec();
    description = "in the reference";
    RandomCall call(dice, layer.weights, spec, memory_);
    for (int problem = 0; problem < problems_per_input; ++problem) {
      const Tactic tactic = dice.one_in(8) ? layer.linear.tactic(call.tokens())
                                           : layer.tactics[dice.below(std::ssize(layer.tactics))];
      worst_error_ = std::max(worst_error_, call.run(dice, layer.linear.with_tactic(tactic), description));
      ++problems_;
      tactics_.insert(tactic.name());
      scheme_tactics_.emplace(spec.scheme.name(), tactic.name());
    }
  }

  void check_row_alone(Dice& dice, const RandomLayer& layer, std::string& description) const {
    const LayerSpec& spec = layer.linear.spec();
    const std::int64_t tokens = random_tokens(dice, spec, device_);
    const std::int64_t row = dice.below(tokens);
    description = concat("row ", row, " of ", tokens, ", and then alone");
    const Tensor x = Tensor::random(spec.activation_dtype, tokens, spec.inputs, device_, dice.bits());
    const Tensor y(spec.activation_dtype, tokens, spec.y_columns(), device_);
    testing::run(layer.linear.with_tactic(layer.tactics[dice.below(std::ssize(layer.tactics))]), x.view(),
                 y.view());
    const auto same = are_identical(outputs_of(layer.linear, x.view().row_range(row, 1)),
                                    values_of(y.view().row_range(row, 1)));
    require_that(same, same.message());
  }

  Device device_;
  std::atomic<int> failures_ = 0;
  std::mutex turn_;  ///< Guards all that follows.
  CallMemory memory_;
  std::int64_t problems_ = 0;
  std::set<std::string> tactics_;
  std::set<std::pair<std::string, std::string>> scheme_tactics_;
  double worst_error_ = 0;
};

void expect_random_problems_right(Device device, std::int64_t problems) {
  constexpr int problems_per_seed = inputs_per_layer * problems_per_input;
  const Seeds seeds = seeds_to_run(problems / problems_per_seed);
  Campaign campaign(device);
  detail::start_cpu_threads();
  detail::parallel_for(seeds.count, 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t index = begin; index < end; ++index) campaign.run(seeds.first + index);
  });
  std::cout << campaign.summary() << '\n';
  EXPECT_EQ(campaign.problems(), seeds.count * problems_per_seed);
}

class RandomProblems : public DeviceTest {};
GARFISH_ON_EACH_DEVICE(RandomProblems);

TEST_P(RandomProblems, AreRight) {
  expect_random_problems_right(device(), 800);
}

TEST_P(RandomProblems, LongTwentyThousandAreRight) {
  expect_random_problems_right(device(), 20'000);
}

}  // namespace
}  // namespace garfish::testing
