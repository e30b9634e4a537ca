// How a `wgmma` kernel's channels are cut into patches. This is host code, so it needs no GPU.

#include "cuda/tactics/geometry.hpp"

#include <gmock/gmock.h>

#include <random>

namespace garfish::testing {
namespace {

using detail::PackedLayout;
using detail::gpu::KernelTactic;
using detail::gpu::LoadedKernel;
using detail::gpu::Schedule;

KernelTactic batch_tactic(int tokens, int warpgroups, int multiprocessors, bool paired = false) {
  LoadedKernel kernel{};
  kernel.tokens = tokens;
  kernel.consumer_warps = 4 * warpgroups;
  kernel.team_warps = 4;
  kernel.warp_tiles = 1;
  kernel.has_fixed_tile = kernel.is_persistent = true;
  kernel.clusters_at_once = {0, multiprocessors, multiprocessors / 2};
  return {.kernel = kernel, .warp_columns = 4 * warpgroups, .shared_budget = 200 << 10, .paired = paired};
}

/// The sizes of the patches that the first block takes in turn, with one block of tokens.
std::vector<int> tiles_by_round(const KernelTactic& tactic, std::int64_t outputs) {
  const Schedule schedule = plan_geometry(tactic, PackedLayout({{}, outputs, 256}), 1).schedule;
  std::vector<int> tiles;
  for (int patch = 0; patch < schedule.channel_blocks; patch += schedule.clusters)
    tiles.push_back(schedule.channel_tiles[patch].count);
  return tiles;
}

TEST(Patches, TaperWhereThatSparesAWarpgroup) {
  EXPECT_THAT(tiles_by_round(batch_tactic(128, 2, 10), 280 * 16), ::testing::ElementsAre(8, 8, 8, 4));
  EXPECT_THAT(tiles_by_round(batch_tactic(64, 4, 10), 280 * 16), ::testing::ElementsAre(16, 12));
}

TEST(Patches, AreEvenOtherwise) {
  EXPECT_THAT(tiles_by_round(batch_tactic(128, 2, 10), 140 * 16), ::testing::ElementsAre(7, 7));
  EXPECT_THAT(tiles_by_round(batch_tactic(32, 4, 10), 280 * 16), ::testing::ElementsAre(14, 14));
}

TEST(Patches, HoldEachChannelOnce) {
  std::mt19937 random(2026);
  const auto up_to = [&](int most) { return static_cast<int>(random() % most) + 1; };
  for (int round = 0; round < 2000; ++round) {
    const KernelTactic tactic = batch_tactic(16 * up_to(16), up_to(4), 1 + up_to(140), up_to(2) == 1);
    const PackedLayout layout({{}, up_to(1 << (7 + up_to(9))), 256});
    if (!fits(tactic, layout)) continue;
    const Schedule schedule = plan_geometry(tactic, layout, up_to(1 << up_to(11))).schedule;
    ASSERT_LE(schedule.channel_tiles.largest(), tactic.tile_capacity()) << "round " << round;
    int end = 0;
    for (int patch = 0; patch < schedule.channel_blocks * tactic.cluster_patches(); ++patch) {
      const auto [begin, count] = schedule.channel_tiles[patch];
      ASSERT_TRUE(begin == end && count > 0 && count <= schedule.channel_tiles.largest())
          << "round " << round << ", patch " << patch;
      end += count;
    }
    ASSERT_EQ(end, layout.channel_tiles) << "round " << round;
  }
}

}  // namespace
}  // namespace garfish::testing
