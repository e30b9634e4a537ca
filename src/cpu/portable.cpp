#include "core/elements.hpp"
#include "cpu/kernels.hpp"

namespace garfish::detail::cpu {
namespace {

/// The compiler's own vectors, which become SSE2 on x86-64 and NEON on aarch64.
struct Portable {
  static constexpr std::string_view name = "portable";
  static constexpr int lanes = 4;
  using Floats = float __attribute__((vector_size(16)));
  using Words = std::int32_t __attribute__((vector_size(16)));

  static Floats repeat(float first, float second, float third, float fourth) {
    return Floats{first, second, third, fourth};
  }

  static Floats splat(float value) { return repeat(value, value, value, value); }

  static Floats multiply_add(Floats left, Floats right, Floats addend) { return left * right + addend; }

  static Floats widen(const std::byte* from, DType dtype) {
    Floats values{};
    for (int lane = 0; lane < lanes; ++lane) values[lane] = load_float(from, dtype, lane);
    return values;
  }

  static Floats widen_bytes(const std::byte* from) {
    Words values{};
    for (int lane = 0; lane < lanes; ++lane) values[lane] = load<std::uint8_t>(from, lane);
    return __builtin_convertvector(values, Floats);
  }
};

}  // namespace

InstructionSet portable_instructions() {
  return {Portable::name, kernels_for<Portable>};
}

}  // namespace garfish::detail::cpu
