#include "core/elements.hpp"
#include "cpu/kernels.hpp"

namespace garfish::detail::cpu {
namespace {

/// The compiler's own vectors, which become SSE2 on x86-64 and NEON on aarch64.
struct Portable {
  static constexpr std::string_view name = "portable";
  static constexpr int lanes = 4;
  static constexpr int registers = 16;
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

  static Floats widen_bytes(const std::byte* from) { return __builtin_convertvector(bytes_at(from), Floats); }

  /// NaN becomes a number.
  static Floats scaled_e4m3(const std::byte* from, float scale) {
    const Words codes = bytes_at(from);
    const auto bits = vector_cast<Words>(magnitudes<SmallFloat<4, 3>>(codes));
    return vector_cast<Floats>(bits | (codes << 24 & INT32_MIN)) * scale;
  }

  /// The magnitudes of the e2m1 codes in the low three bits of each word.
  static Floats e2m1_magnitudes(Words codes) { return magnitudes<SmallFloat<2, 1>>(codes); }

 private:
  static Words bytes_at(const std::byte* from) {
    Words values{};
    for (int lane = 0; lane < lanes; ++lane) values[lane] = load<std::uint8_t>(from, lane);
    return values;
  }

  /// Reads every code as a normal number and then corrects the subnormals, since multiplying a subnormal
  /// float is very slow on some processors.
  template <class Type>
  static Floats magnitudes(Words codes) {
    const auto normal =
        vector_cast<Floats>(((codes & int{Type::sign_bit - 1}) << Type::dropped_bits) + int{Type::rebias});
    const Floats subnormal = normal + normal - Type::least_normal;
    return subnormal < normal ? subnormal : normal;
  }
};

}  // namespace

InstructionSet portable_instructions() {
  return {Portable::name, kernels_for<Portable>};
}

}  // namespace garfish::detail::cpu
