#ifdef __x86_64__

// Whatever other files also use is included before AVX2 is switched on. Were the whole file compiled for
// AVX2, the linker could pick its copy of an inline function for a processor that cannot run it.
#include <immintrin.h>

#include <array>
#include <cstring>
#include <vector>

#include "core/elements.hpp"
#include "cpu/kernel.hpp"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

#include "cpu/kernels.hpp"

namespace garfish::detail::cpu {
namespace {

struct Avx2 {
  static constexpr std::string_view name = "AVX2";
  static constexpr int lanes = 8;
  static constexpr int registers = 16;
  using Floats = float __attribute__((vector_size(32)));
  using Words = std::int32_t __attribute__((vector_size(32)));

  static Floats splat(float value) { return _mm256_set1_ps(value); }

  static Floats repeat(float first, float second, float third, float fourth) {
    return _mm256_blend_ps(_mm256_blend_ps(splat(first), splat(second), 0x22),
                           _mm256_blend_ps(splat(third), splat(fourth), 0x88), 0xCC);
  }

  static Floats multiply_add(Floats left, Floats right, Floats addend) {
    return _mm256_fmadd_ps(left, right, addend);
  }

  static Floats widen(const std::byte* from, DType dtype) {
    const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    if (dtype == DType::f16) return _mm256_cvtph_ps(narrow);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(narrow), 16));
  }

  static Floats widen_bytes(const std::byte* from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
  }

  /// Moved into a half, the bits of e4m3 are 2^-8 of its value, subnormals included. NaN becomes a number.
  static Floats scaled_e4m3(const std::byte* from, float scale) {
    const __m128i doubly_signed = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7);
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), doubly_signed)) * splat(scale * 0x1p8F);
  }

  /// The magnitudes of the e2m1 codes in the low three bits of each word.
  static Floats e2m1_magnitudes(Words codes) {
    return _mm256_permutevar8x32_ps(Floats{0, 0.5F, 1, 1.5F, 2, 3, 4, 6}, vector_cast<__m256i>(codes));
  }
};

}  // namespace
}  // namespace garfish::detail::cpu

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

garfish::detail::cpu::InstructionSet garfish::detail::cpu::avx2_instructions() {
  return {Avx2::name, kernels_for<Avx2>};
}

#endif
