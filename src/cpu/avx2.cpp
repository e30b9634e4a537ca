#ifdef __x86_64__

// Whatever other files also use is included before AVX2 is switched on. Were the whole file compiled for
// AVX2, the linker could pick its copy of an inline function for a processor that cannot run it.
#include <immintrin.h>

#include <array>
#include <cstring>
#include <vector>

#include "core/elements.hpp"
#include "cpu/kernel.hpp"
#include "formats/integer.hpp"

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
