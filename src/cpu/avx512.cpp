#ifdef __x86_64__

// As in avx2.cpp, whatever other files also use is included before AVX-512 is switched on.
#include <immintrin.h>

#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "core/elements.hpp"
#include "cpu/kernel.hpp"
#include "cpu/processor.hpp"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw")
#endif

#include "cpu/bf16_kernels.hpp"
#include "cpu/kernels.hpp"

namespace garfish::detail::cpu {
namespace {

struct Avx512 {
  static constexpr std::string_view name = "AVX-512";
  static constexpr int lanes = 16;
  static constexpr int registers = 32;
  using Floats = float __attribute__((vector_size(64)));
  using Words = std::int32_t __attribute__((vector_size(64)));

  static Floats splat(float value) { return _mm512_set1_ps(value); }

  static Floats repeat(float first, float second, float third, float fourth) {
    return _mm512_mask_blend_ps(0xCCCC, _mm512_mask_blend_ps(0x2222, splat(first), splat(second)),
                                _mm512_mask_blend_ps(0x8888, splat(third), splat(fourth)));
  }

  static Floats multiply_add(Floats left, Floats right, Floats addend) {
    return _mm512_fmadd_ps(left, right, addend);
  }

  static Floats widen(const std::byte* from, DType dtype) {
    const auto narrow = load_vector<__m256i>(from);
    if (dtype == DType::f16) return _mm512_maskz_cvtph_ps(all, narrow);
    return vector_cast<Floats>(vector_cast<Words>(_mm512_maskz_cvtepu16_epi32(all, narrow)) << 16);
  }

  static Floats widen_bytes(const std::byte* from) {
    const auto bytes = vector_cast<Words>(_mm512_maskz_cvtepu8_epi32(all, load_vector<__m128i>(from)));
    return __builtin_convertvector(bytes, Floats);
  }

  /// Moved into a half, the bits of e4m3 are 2^-8 of its value, subnormals included. NaN becomes a number.
  static Floats scaled_e4m3(const std::byte* from, float scale) {
    const __m256i doubly_signed = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_vector<__m128i>(from)), 7);
    const __m256i halves = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), doubly_signed);
    return _mm512_maskz_cvtph_ps(all, halves) * splat(scale * 0x1p8F);
  }

  /// Indexes the table by the low four bits of each word.
  static Floats look_up(Floats table, Words indices) {
    return _mm512_maskz_permutexvar_ps(all, vector_cast<__m512i>(indices), table);
  }

  /// The magnitudes of the e2m1 codes in the low three bits of each word.
  static Floats e2m1_magnitudes(Words codes) {
    return look_up(Floats{0, 0.5F, 1, 1.5F, 2, 3, 4, 6, 0, 0.5F, 1, 1.5F, 2, 3, 4, 6}, codes);
  }

  /// Indexes a table of 16-bit values by the low five bits of each half of a word.
  static Words look_up_halves(Words table, Words indices) {
    return vector_cast<Words>(
        _mm512_permutexvar_epi16(vector_cast<__m512i>(indices), vector_cast<__m512i>(table)));
  }

  /// Of each four words a, b, c, d: a, b, a, b for `Half` 0, and c, d, c, d for 1.
  template <int Half>
  static Words repeat_half(Words words) {
    constexpr _MM_PERM_ENUM order = Half == 0 ? _MM_PERM_BABA : _MM_PERM_DCDC;
    return vector_cast<Words>(_mm512_maskz_shuffle_epi32(all, vector_cast<__m512i>(words), order));
  }

  /// Adds to each lane the dot product of its own pair of bf16 with the one that all share. This alone needs
  /// AVX512_BF16. It is assembly, since the intrinsic would need the whole file to be compiled for that.
  static Floats add_pair_products(Words own, const std::int32_t& shared, Floats sums) {
    asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(own), "m"(shared));
    return sums;
  }

 private:
  /// Intrinsics without a mask give the same code, but GCC 12 warns of an uninitialized value in them.
  static constexpr __mmask16 all = 0xFFFF;
};

std::vector<Kernel> avx512_kernels(const PackedLayout& layout) {
  std::vector<Kernel> kernels = kernels_for<Avx512>(layout);
  if (!may_multiply_in_bf16(layout)) return kernels;
  if (has_avx512_bf16()) kernels.push_back(PairKernel<Avx512>::describe(layout));
  if (has_amx()) kernels.push_back(AmxKernel<Avx512>::describe(layout));
  return kernels;
}

}  // namespace
}  // namespace garfish::detail::cpu

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

garfish::detail::cpu::InstructionSet garfish::detail::cpu::avx512_instructions() {
  return {has_amx() ? "AVX-512 and AMX" : Avx512::name, avx512_kernels};
}

#endif
