#pragma once

#include <cstdint>

#include "core/sizes.hpp"
#include "cuda/all_reduce/exchange.hpp"
#include "cuda/ptx/control.cuh"
#include "cuda/ptx/pairs.cuh"
#include "garfish/matrix.hpp"

namespace garfish::detail::gpu {

inline constexpr std::uint32_t nan_pair = 0x7FFF7FFF;

__device__ __forceinline__ Packet packet_of(std::uint32_t word) {
  return {word, word, word, word};
}

/// Only 32-bit words are written atomically, so each is checked.
__device__ __forceinline__ bool has_arrived(const Packet& packet) {
  return packet.x != empty_word && packet.y != empty_word && packet.z != empty_word && packet.w != empty_word;
}

/// Replaces any pair of NaNs that equals `empty_word` by other NaNs.
__device__ __forceinline__ Packet sendable(const Packet& packet) {
  const auto word = [](std::uint32_t pair) { return pair == empty_word ? nan_pair : pair; };
  return {word(packet.x), word(packet.y), word(packet.z), word(packet.w)};
}

__device__ __forceinline__ Packet poll(const Packet* from) {
  Packet packet;
  asm volatile("ld.relaxed.sys.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(packet.x), "=r"(packet.y), "=r"(packet.z), "=r"(packet.w)
               : "l"(from)
               : "memory");
  return packet;
}

__device__ __forceinline__ void post(Packet* to, const Packet& packet) {
  asm volatile("st.relaxed.sys.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(packet.x), "r"(packet.y),
               "r"(packet.z), "r"(packet.w)
               : "memory");
}

/// The sum of the packet in all memory behind a multicast address.
template <class Element>
__device__ __forceinline__ Packet sum_in_switch(const Packet* from) {
  Packet sum = packet_of(nan_pair);
  if constexpr (since_hopper && is_half<Element>) {
    asm volatile("multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v4.f16x2 {%0, %1, %2, %3}, [%4];"
                 : "=r"(sum.x), "=r"(sum.y), "=r"(sum.z), "=r"(sum.w)
                 : "l"(from)
                 : "memory");
  } else if constexpr (since_hopper) {
    asm volatile("multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v4.bf16x2 {%0, %1, %2, %3}, [%4];"
                 : "=r"(sum.x), "=r"(sum.y), "=r"(sum.z), "=r"(sum.w)
                 : "l"(from)
                 : "memory");
  }
  return sum;
}

__device__ __forceinline__ void post_to_all([[maybe_unused]] Packet* to,
                                            [[maybe_unused]] const Packet& packet) {
  if constexpr (since_hopper) {
    asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(packet.x),
                 "r"(packet.y), "r"(packet.z), "r"(packet.w)
                 : "memory");
  }
}

/// Orders accesses to one memory through its own address and through the multicast one.
__device__ __forceinline__ void fence_multicast() {
  asm volatile("fence.proxy.alias; fence.acq_rel.sys; fence.proxy.alias;" ::: "memory");
}

template <class Element>
class PacketSum {
 public:
  __device__ __forceinline__ void add(const Packet& packet) {
    const std::uint32_t pairs[] = {packet.x, packet.y, packet.z, packet.w};
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float2 terms = floats_from_pair<Element>(pairs[index]);
      sums_[index] = {sums_[index].x + terms.x, sums_[index].y + terms.y};
    }
  }

  [[nodiscard]] __device__ __forceinline__ Packet rounded() const {
    const auto pair = [](float2 sums) { return pair_from_floats<Element>(sums.x, sums.y); };
    return {pair(sums_[0]), pair(sums_[1]), pair(sums_[2]), pair(sums_[3])};
  }

 private:
  /// Starting from -0 keeps the sign of a sum of negative zeros, which +0 would lose.
  float2 sums_[4] = {{-0.0F, -0.0F}, {-0.0F, -0.0F}, {-0.0F, -0.0F}, {-0.0F, -0.0F}};
};

struct Position {
  int row;
  int column;
};

__device__ __forceinline__ bool is_whole_packet(const void* address, int columns_left) {
  return columns_left >= packet_columns && reinterpret_cast<std::uintptr_t>(address) % sizeof(Packet) == 0;
}

/// Columns past the last are zero.
__device__ __forceinline__ Packet read_packet(const ConstMatrix& matrix, Position at) {
  const auto* first = static_cast<const std::uint16_t*>(matrix.data) + at.row * matrix.row_stride + at.column;
  const int left = static_cast<int>(matrix.columns) - at.column;
  if (is_whole_packet(first, left)) return *reinterpret_cast<const Packet*>(first);
  Packet packet{};
#pragma unroll 1
  for (int column = min(left, packet_columns) - 1; column >= 0; --column) {
    packet = {packet.x << 16 | first[column], __funnelshift_l(packet.x, packet.y, 16),
              __funnelshift_l(packet.y, packet.z, 16), __funnelshift_l(packet.z, packet.w, 16)};
  }
  return packet;
}

/// Columns past the last are dropped.
__device__ __forceinline__ void write_packet(const Matrix& matrix, Position at, Packet packet) {
  auto* first = static_cast<std::uint16_t*>(matrix.data) + at.row * matrix.row_stride + at.column;
  const int left = static_cast<int>(matrix.columns) - at.column;
  if (is_whole_packet(first, left)) {
    *reinterpret_cast<Packet*>(first) = packet;
    return;
  }
#pragma unroll 1
  for (int column = 0; column < min(left, packet_columns); ++column) {
    first[column] = static_cast<std::uint16_t>(packet.x);
    packet = {__funnelshift_r(packet.x, packet.y, 16), __funnelshift_r(packet.y, packet.z, 16),
              __funnelshift_r(packet.z, packet.w, 16), packet.w >> 16};
  }
}

}  // namespace garfish::detail::gpu
