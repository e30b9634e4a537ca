// Seeded random layers of experts. Each is verified, and must then give the same bits for operands that lie
// anyhow, with any options. GARFISH_TEST_SEED chooses which seeds to run.

#include <algorithm>
#include <iostream>
#include <set>

#include "api/random_problems.hpp"
#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"
#include "diagnostics/experts_trial.hpp"
#include "experts/mixtures.hpp"
#include "support/environment.hpp"
#include "support/guarded_memory.hpp"
#include "support/layers.hpp"
#include "weights/mixture.hpp"

namespace garfish::testing {
namespace {

constexpr int problems_per_seed = 3;

Mixture random_mixture(Dice& dice, Device device, bool is_gated) {
  const bool is_gpu = device.is_cuda();
  const std::int64_t held = is_gpu && dice.one_in(40) ? dice.size(64, 4) : dice.size(2, is_gpu ? 3 : 2);
  const std::int64_t before = dice.one_in(3) ? dice.below(4) : 0;
  const std::int64_t all = before + held + dice.pick({0, 0, 1, 1, 30});
  return {.experts = static_cast<int>(held),
          .top_k = static_cast<int>(dice.size(2, 3)),
          .activation = is_gated ? Activation::none : random_activation(dice),
          .weights_on_input = dice.one_in(6),
          .first_expert = static_cast<int>(before),
          .all_experts = all == held && dice.one_in(2) ? 0 : static_cast<int>(all)};
}

ExpertsSpec random_experts(Dice& dice, Device device) {
  const LayerSpec model = random_spec(dice, Device::cpu());
  const auto gate = dice.one_in(4) ? std::nullopt : std::optional(model.gate.value_or(Gate{}));
  const Mixture mixture = random_mixture(dice, device, gate.has_value());
  const int doublings = device.is_cuda() && mixture.experts <= 16 ? 5 : 1;
  const std::int64_t hidden = dice.size(24, doublings) * dice.pick({1, 1, 8});
  // Some kernels take only whole tiles of intermediates.
  const std::int64_t intermediate = detail::round_up(dice.size(24, doublings), dice.pick({1, 1, 1, 64}));
  ExpertsSpec spec = experts_like(model, mixture, hidden, intermediate, gate);
  const LayerSpec other = random_spec(dice, Device::cpu());
  if (other.activation_dtype == model.activation_dtype && dice.one_in(3))
    spec.down = experts_like(other, mixture, hidden, intermediate, gate).down;
  return spec;
}

/// A copy of a contiguous matrix of any type, with random strides.
Matrix scattered(Dice& dice, const ConstMatrix& from, GuardedMemory& memory) {
  const Placement placement = random_strides(dice, from.dtype, from.rows, from.columns);
  const Matrix to = memory.place(placement.shape, placement.offset);
  const std::int64_t width = bit_width(from.dtype) / 8;
  std::vector<std::byte> given(detail::extent_bytes(from));
  std::vector<std::byte> placed(detail::extent_bytes(to), std::byte{0xFF});
  copy(given.data(), Device::cpu(), from.data, from.device, given.size());
  for (std::int64_t index = 0; index < from.rows * from.columns; ++index) {
    const std::int64_t place = index / from.columns * to.row_stride + index % from.columns * to.column_stride;
    std::copy_n(&given[index * width], width, &placed[place * width]);
  }
  copy(to.data, to.device, placed.data(), Device::cpu(), placed.size());
  return to;
}

/// The same ids, with any other that the layer does not hold in the place of each such one.
Ids with_other_foreign_ids(Dice& dice, Ids ids, const Mixture& mixture) {
  for (std::vector<std::int64_t>& own : ids) {
    for (std::int64_t& id : own) {
      if (id < mixture.first_expert || id >= mixture.first_expert + mixture.experts)
        id = dice.pick<std::int64_t>({id, -1, 0x7FFFFFFF});
    }
  }
  return ids;
}

/// y, and what else a call does with it.
struct Output {
  Output(Dice& dice, const Matrix& x, std::span<GuardedMemory> memory) {
    const auto place = [&](GuardedMemory& room, DType dtype) {
      const Placement rows = random_rows(dice, dtype, x.rows, x.columns);
      return room.place(rows.shape, rows.offset);
    };
    if (dice.one_in(6)) {
      y = place(memory[0], DType::f32);
      return;
    }
    const bool is_over_x = x.column_stride == 1 && dice.one_in(6);
    y = is_over_x ? x : place(memory[0], x.dtype);
    if (dice.one_in(2)) {
      const Matrix residual = !is_over_x && dice.one_in(3) ? y : place(memory[1], x.dtype);
      convert(Tensor::random(x.dtype, x.rows, x.columns, x.device, dice.bits()).view(), residual);
      const bool is_one_row = residual.data != y.data && dice.one_in(3);
      options.residual = residual.with_row_stride(is_one_row ? 0 : residual.row_stride);
    }
    if (dice.one_in(4)) {
      options.next_norm = random_norm(dice, x.dtype, x.columns, x.device, norm_weight);
      options.normed = place(memory[2], x.dtype);
    }
  }

  Matrix y;
  ExpertsForwardOptions options;
  std::optional<Tensor> norm_weight;
};

void expect_same_bits_anyhow(Dice& dice, const Experts& layer, const RoutedCall& call) {
  const Device device = layer.device();
  const Mixture& mixture = layer.spec().mixture;
  std::vector<GuardedMemory> memory(7, GuardedMemory(device));
  const Ids listed_ids = with_other_foreign_ids(dice, call.listed_ids, mixture);
  const Tensor ids = tensor_of(listed_ids, mixture.top_k, dice.pick({DType::int32, DType::int64}), device);
  const Matrix x = scattered(dice, call.x.view(), memory[0]);
  const Routing routing{scattered(dice, ids.view(), memory[1]),
                        scattered(dice, call.weights.view(), memory[2])};
  const auto [y, options, norm_weight] = Output(dice, x, std::span(memory).subspan(4));

  const Tensor plain(x.dtype, x.rows, x.columns, device);
  call.run(layer, plain.view());
  const std::vector<float> expected =
      options.residual.data != nullptr ? sums_of(plain.view(), options.residual) : values_of(plain.view());
  layer.forward(x, routing, y, memory[3].place(layer.workspace_size(x.rows), dice.below(256)), nullptr,
                options);
  convert(y, plain.view());
  EXPECT_TRUE(are_identical(values_of(plain.view()), expected));
  EXPECT_TRUE(memory[3].guards_are_intact() && (y.data == x.data || memory[4].guards_are_intact()));
  if (norm_weight) {
    EXPECT_TRUE(is_norm_of(options.normed, y, options.next_norm));
    EXPECT_TRUE(memory[6].guards_are_intact());
  }
}

void expect_first_row_the_same_alone(const Experts& layer, const Experts& held, const RoutedCall& call) {
  const RoutedCall alone(layer.spec(), {call.listed_ids.front()}, layer.device());
  convert(call.x.view().row_range(0, 1), alone.x.view());
  convert(call.weights.view().row_range(0, 1), alone.weights.view());
  std::vector<float> outputs = call.outputs(held);
  outputs.resize(layer.spec().hidden_size());
  EXPECT_TRUE(are_identical(alone.outputs(layer), outputs));
}

/// Adds the tactics that it has run to `tactics_run`.
void run_seed(Device device, std::uint64_t seed, std::set<std::string>& tactics_run) {
  Dice dice(seed);
  const ExpertsSpec spec = random_experts(dice, device);
  SCOPED_TRACE(::testing::Message() << "GARFISH_TEST_SEED=" << seed << ": " << spec.description());
  const ExpertWeights weights = held_experts(spec, device);
  const LinearOptions options = random_options(dice, spec.up, device);
  const Experts layer(weights, spec.up.activation_dtype, device, options);
  for (int problem = 0; problem < problems_per_seed; ++problem) {
    const std::int64_t tokens = dice.size(2, device.is_cuda() ? 8 : 2);
    // Most tactics are variants of the narrowest kernel, so the choice favours those that suit many rows.
    const std::vector<Tactic> tactics = layer.tactics(dice.pick({1, 4096}));
    const Experts held =
        dice.one_in(8) ? layer : layer.with_tactic(tactics[(dice.size(4, 4) - 1) % tactics.size()]);
    SCOPED_TRACE(::testing::Message() << tokens << " rows, " << held.tactic(tokens).name());
    tactics_run.insert(held.tactic(tokens).name());
    const bool is_skewed = dice.one_in(3);
    detail::ExpertsTrial trial(weights, spec, device, tokens, 1, is_skewed);
    trial.prepare(held);
    trial.run(held, 0, nullptr);
    ASSERT_TRUE(passed(trial.judge(held, 16)));

    const int top_k = spec.mixture.top_k;
    RoutedCall call(spec, random_ids(tokens, top_k, detail::count_all_experts(spec.mixture), dice.bits()),
                    device);
    call.weights = Tensor::random(dice.pick({DType::f32, DType::f16, DType::bf16}), tokens, top_k, device, 2);
    expect_same_bits_anyhow(dice, held, call);
    if (options.batch_invariant) expect_first_row_the_same_alone(layer, held, call);
  }
}

void run_seeds(Device device, std::int64_t usual_count) {
  const Seeds seeds = seeds_to_run(usual_count);
  std::set<std::string> tactics;
  std::int64_t passed_seeds = 0;
  for (; passed_seeds < seeds.count; ++passed_seeds) {
    const std::int64_t seed = seeds.first + passed_seeds;
    EXPECT_NO_THROW(run_seed(device, seed, tactics)) << "GARFISH_TEST_SEED=" << seed;
    if (::testing::Test::HasFailure()) break;
  }
  std::cout << passed_seeds * problems_per_seed << " problems passed, with " << tactics.size()
            << " distinct tactics\n";
}

class RandomExperts : public DeviceTest {};
GARFISH_ON_EACH_DEVICE(RandomExperts);

TEST_P(RandomExperts, AreRight) {
  run_seeds(device(), 60);
}

TEST_P(RandomExperts, LongTwoThousandAreRight) {
  run_seeds(device(), 2000);
}

}  // namespace
}  // namespace garfish::testing
