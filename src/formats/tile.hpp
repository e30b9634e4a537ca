#pragma once

// The unit of packed weights: 16 output channels by 128 inputs, in the order in which a warp hands them to
// tensor cores. Both `mma.sync` and `wgmma` take 16 inputs at a time, a step, as four registers in each of 32
// lanes, and a register holds the weights of two neighbouring inputs.

namespace garfish::detail {

inline constexpr int tile_channels = 16;
inline constexpr int tile_inputs = 128;
inline constexpr int step_inputs = 16;
inline constexpr int tile_steps = tile_inputs / step_inputs;
inline constexpr int warp_lanes = 32;
inline constexpr int step_registers = 4;

/// Lanes load codes 16 bytes at a time, and a warp's loads are adjacent. Such a load is a chunk.
inline constexpr int chunk_words = 4;
inline constexpr int chunk_bytes = warp_lanes * chunk_words * 4;

struct TilePosition {
  int channel;
  int input;
};

/// Where one weight is when a tile has been converted.
struct FragmentSlot {
  int lane;
  int step;
  int reg;
  int half;
};

/// The hardware gives a lane rows r and r + 8. We let those be channels 2r and 2r + 1, so that its two scales
/// and its two outputs for a token are neighbours in memory, and no epilogue has to transpose.
constexpr TilePosition position_of(FragmentSlot slot) {
  return {.channel = slot.lane / 4 * 2 + slot.reg % 2,
          .input = slot.step * step_inputs + slot.reg / 2 * 8 + slot.lane % 4 * 2 + slot.half};
}

constexpr FragmentSlot slot_of(TilePosition position) {
  return {.lane = position.channel / 2 * 4 + position.input % 8 / 2,
          .step = position.input / step_inputs,
          .reg = position.input % step_inputs / 8 * 2 + position.channel % 2,
          .half = position.input % 2};
}

}  // namespace garfish::detail
