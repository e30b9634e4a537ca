// Seeded random problems over scheme, shape, strides, alignment and tactic. A seed stands for a layer and its
// calls, and GARFISH_TEST_SEED runs one of them alone.

#include "api/random_problems.hpp"

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <optional>
#include <set>

#include "core/errors.hpp"
#include "core/parallel.hpp"
#include "devices/backends.hpp"
#include "diagnostics/output_check.hpp"
#include "support/environment.hpp"
#include "support/guarded_memory.hpp"
#include "support/input_scales.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

using detail::concat;

constexpr int inputs_per_layer = 4;
constexpr int problems_per_input = 4;

std::string describe(const ConstMatrix& matrix) {
  return concat(name(matrix.dtype), " [", matrix.rows, ", ", matrix.columns, "] with strides ",
                matrix.row_stride, ", ", matrix.column_stride, " at ",
                reinterpret_cast<std::uintptr_t>(matrix.data) % 256);
}

/// A layer over a dirty buffer that is aligned no better than it must be.
struct RandomLayer {
  RandomLayer(Dice& dice, const LayerSpec& spec, Device device)
      : options(random_options(dice, spec)),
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

/// Activations that have the same values wherever they are placed, and the options that go with them.
class RandomInput {
 public:
  RandomInput(Dice& dice, const LayerSpec& spec, Device device)
      : tokens_(random_tokens(dice, spec, device)),
        inputs_(spec.inputs),
        dtype_(spec.activation_dtype),
        seed_(dice.bits()),
        options_{.alpha = dice.pick({1.0F, 1.0F, 0.75F, -1.5F, 0.3F})} {
    const InputRounding rounding = spec.scheme.input_rounding;
    if (rounding == InputRounding::none || spec.has_pre_scale || spec.order_length > 0 || !dice.one_in(3))
      return;
    dtype_ = rounding == InputRounding::nvfp4 ? DType::e2m1 : DType::e4m3;
    options_.swizzled_scales = dtype_ == DType::e2m1 && dice.one_in(2);
    scales_.emplace(spec, tokens_, options_.swizzled_scales, device);
    options_.input_scales = scales_->view();
  }

  [[nodiscard]] const ForwardOptions& options() const { return options_; }

  ConstMatrix place(Dice& dice, GuardedMemory& memory) const {
    // The bytes of random e4m3 serve as pairs of e2m1.
    const bool is_fp4 = dtype_ == DType::e2m1;
    const Placement placement = is_fp4 ? random_rows(dice, DType::e4m3, tokens_, (inputs_ + 1) / 2)
                                       : random_strides(dice, dtype_, tokens_, inputs_);
    const Matrix x = memory.place(placement.shape, placement.offset);
    detail::backend_of(x.device).jobs().run(detail::FillRandom{x, 2, seed_}, nullptr);
    return is_fp4 ? Matrix(x.data, dtype_, {tokens_, inputs_}, x.device).with_row_stride(2 * x.row_stride)
                  : x;
  }

 private:
  std::int64_t tokens_;
  std::int64_t inputs_;
  DType dtype_;
  std::uint64_t seed_;
  ForwardOptions options_;
  std::optional<InputScales> scales_;
};

/// Runs the problems of any number of seeds. Threads make layers side by side, but take turns to call them,
/// so that a fault on a GPU is blamed on the right problem.
class Campaign {
 public:
  explicit Campaign(Device device) : device_(device), x_(device), y_(device), workspace_(device) {}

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
      require_that(layer.memory.guards_are_intact(), "bytes beside the packed buffer were written");
    } catch (const std::exception& error) {
      ++failures_;
      ADD_FAILURE() << "GARFISH_TEST_SEED=" << seed << ": " << testing::describe(spec) << "\n"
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

  /// `call` says at all times what is running.
  void run_input(Dice& dice, const RandomLayer& layer, std::string& call) {
    const LayerSpec& spec = layer.linear.spec();
    call = "in the reference";
    const RandomInput input(dice, spec, device_);
    const ForwardOptions& options = input.options();
    const detail::OutputCheck check(layer.weights, input.place(dice, x_),
                                    {options.input_scales, options.swizzled_scales}, spec.activation_dtype,
                                    options.alpha, every_output);
    for (int problem = 0; problem < problems_per_input; ++problem) {
      const Linear linear =
          dice.one_in(8) ? layer.linear
                         : layer.linear.with_tactic(layer.tactics[dice.below(std::ssize(layer.tactics))]);
      const ConstMatrix x = input.place(dice, x_);
      const Placement rows = random_rows(dice, spec.activation_dtype, x.rows, spec.outputs);
      const Matrix y = y_.place(rows.shape, rows.offset);
      const std::string tactic = linear.tactic(x.rows).name();
      call = concat(tactic, layer.options.dependent_launch ? "" : ", plain", "; x is ", describe(x),
                    "; y is ", describe(y), "; alpha is ", std::to_string(options.alpha));
      linear.forward(x, y, workspace_.place(linear.workspace_size(x.rows), dice.below(256)), nullptr,
                     options);
      judge(check(y));
      ++problems_;
      tactics_.insert(tactic);
      scheme_tactics_.emplace(spec.scheme.name(), tactic);
    }
  }

  void judge(Verification verdict) {
    // The test of noise is about a mean, which chance can take past its limit if there are very few outputs.
    constexpr std::int64_t fewest_outputs_for_a_mean = 32;
    if (verdict.total < fewest_outputs_for_a_mean) verdict.passed = verdict.worst_error <= 1;
    require_that(verdict.passed, passed(verdict).message());
    require_that(y_.guards_are_intact(), "bytes beside y were written");
    require_that(workspace_.guards_are_intact(), "bytes beside the workspace were written");
    worst_error_ = std::max(worst_error_, verdict.worst_error);
  }

  Device device_;
  std::atomic<int> failures_ = 0;
  std::mutex turn_;  ///< Guards all that follows.
  GuardedMemory x_;
  GuardedMemory y_;
  GuardedMemory workspace_;
  std::int64_t problems_ = 0;
  std::set<std::string> tactics_;
  std::set<std::pair<std::string, std::string>> scheme_tactics_;
  double worst_error_ = 0;
};

void expect_random_problems_right(Device device, std::int64_t problems) {
  Campaign campaign(device);
  if (const char* seed = std::getenv("GARFISH_TEST_SEED")) {
    campaign.run(std::stoull(seed));
    return;
  }
  detail::start_cpu_threads();
  detail::parallel_for(problems / (inputs_per_layer * problems_per_input), 1,
                       [&](std::int64_t begin, std::int64_t end) {
                         for (std::int64_t seed = begin; seed < end; ++seed) campaign.run(seed);
                       });
  std::cout << campaign.summary() << '\n';
  EXPECT_EQ(campaign.problems(), problems);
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
