// Seeded random layers of experts. Each is verified, and must then give the same bits for operands that lie
// anyhow. GARFISH_TEST_SEED runs one seed alone.

#include <cstdlib>

#include "api/random_problems.hpp"
#include "core/matrix_checks.hpp"
#include "experts/mixtures.hpp"
#include "support/environment.hpp"
#include "support/guarded_memory.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

ExpertsSpec random_experts(Dice& dice, Device device) {
  const int doublings = device.is_cuda() ? 5 : 1;
  const LayerSpec model = random_spec(dice, Device::cpu());
  const auto held = static_cast<int>(dice.size(2, device.is_cuda() ? 3 : 2));
  const auto before = static_cast<int>(dice.one_in(3) ? dice.below(4) : 0);
  const bool is_gated = !dice.one_in(4);
  const Mixture mixture{.experts = held,
                        .top_k = static_cast<int>(dice.size(2, 3)),
                        .activation = is_gated ? Activation::none : random_activation(dice),
                        .weights_on_input = dice.one_in(6),
                        .first_expert = before,
                        .all_experts = before + held + static_cast<int>(dice.below(2))};
  const std::int64_t hidden = dice.size(24, doublings) * dice.pick({1, 1, 8});
  const std::int64_t intermediate = dice.size(24, doublings);
  return experts_like(model, mixture, hidden, intermediate,
                      is_gated ? std::optional(model.gate.value_or(Gate{})) : std::nullopt);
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

void expect_same_bits_anyhow(Dice& dice, const Experts& layer, std::int64_t tokens) {
  const Mixture& mixture = layer.spec().mixture;
  const Device device = layer.device();
  const RoutedCall call(layer.spec(), random_ids(tokens, mixture.top_k, mixture.all_experts, dice.bits()),
                        device);
  std::vector<GuardedMemory> memory(5, GuardedMemory(device));
  const Tensor ids =
      tensor_of(call.listed_ids, mixture.top_k, dice.pick({DType::int32, DType::int64}), device);
  const Matrix x = scattered(dice, call.x.view(), memory[0]);
  const Routing routing{scattered(dice, ids.view(), memory[1]),
                        scattered(dice, call.weights.view(), memory[2])};
  const Placement rows = random_rows(dice, x.dtype, tokens, x.columns);
  const Matrix y = memory[3].place(rows.shape, rows.offset);
  layer.forward(x, routing, y, memory[4].place(layer.workspace_size(tokens), dice.below(256)));
  EXPECT_TRUE(are_identical(values_of(y), call.outputs(layer)));
  EXPECT_TRUE(memory[3].guards_are_intact() && memory[4].guards_are_intact());
}

void run_seed(Device device, std::uint64_t seed) {
  Dice dice(seed);
  const ExpertsSpec spec = random_experts(dice, device);
  const ExpertWeights weights = held_experts(spec, device);
  const Experts layer(weights, spec.up.activation_dtype, device, random_options(dice, spec.up));
  for (int call = 0; call < 3; ++call) {
    const std::int64_t tokens = dice.size(2, device.is_cuda() ? 8 : 2);
    // Most tactics are variants of the narrowest kernel, so the choice favours those that suit many rows.
    const std::vector<Tactic> tactics = layer.tactics(dice.pick({1, 4096}));
    const Experts held = layer.with_tactic(tactics[(dice.size(4, 4) - 1) % tactics.size()]);
    SCOPED_TRACE(::testing::Message() << "GARFISH_TEST_SEED=" << seed << ": " << spec.description() << ", "
                                      << tokens << " rows, " << held.tactic(1).name());
    ASSERT_TRUE(passed(verify(held, weights, tokens)));
    expect_same_bits_anyhow(dice, held, tokens);
  }
}

void run_seeds(Device device, std::uint64_t count) {
  if (const char* seed = std::getenv("GARFISH_TEST_SEED")) {
    run_seed(device, std::stoull(seed));
    return;
  }
  for (std::uint64_t seed = 0; seed < count && !::testing::Test::HasFailure(); ++seed) run_seed(device, seed);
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
