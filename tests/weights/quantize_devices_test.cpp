#include <limits>

#include "cuda/quantize/grid_encoder.hpp"
#include "support/environment.hpp"
#include "weights/dense_sample.hpp"

// Every device and every arrangement in memory gives the bytes that the CPU gives for a row-major matrix.

namespace garfish::testing {
namespace {

constexpr std::array arrangements{Arrangement::rows, Arrangement::columns, Arrangement::padded_rows,
                                  Arrangement::padded_columns, Arrangement::scattered};

class QuantizeAnywhere : public DeviceTest {
 protected:
  static void expect_same_bytes(const DenseSample& row_major, const ConstMatrix& other, QuantizeMethod method,
                                const Scheme& scheme) {
    EXPECT_TRUE(bytes_of(quantize(other, scheme, method)) ==
                bytes_of(quantize(row_major.matrix(), scheme, method)))
        << describe(scheme, other.dtype) << ", method " << static_cast<int>(method) << ", [" << other.rows
        << ", " << other.columns << "] with strides " << other.row_stride << ", " << other.column_stride;
  }

  static void expect_same_unclipped(const DenseSample& row_major, const ConstMatrix& other) {
    for (const Scheme& scheme : every_scheme())
      expect_same_bytes(row_major, other, unclipped_method(scheme), scheme);
  }
};
GARFISH_ON_EACH_DEVICE(QuantizeAnywhere);

TEST_P(QuantizeAnywhere, EveryMethodOnAwkwardValues) {
  for (const DType dtype : float_types) {
    for (const auto& [inputs, arrangement] : {std::pair(304, Arrangement::padded_rows),
                                              {304, Arrangement::columns},
                                              {77, Arrangement::scattered}}) {
      const DenseSample row_major = awkward_sample(dtype, inputs);
      DenseSample arranged = awkward_sample(dtype, inputs, arrangement);
      const ConstMatrix other = arranged.on(device());
      for (const Scheme& scheme : every_scheme()) {
        expect_same_bytes(row_major, other, unclipped_method(scheme), scheme);
        expect_same_bytes(row_major, other, QuantizeMethod::search, scheme);
      }
    }
  }
}

TEST_P(QuantizeAnywhere, UnclippedAcrossTheEdgesOfBlocks) {
  for (const auto& [outputs, inputs] : {std::pair(1, 1), {8, 16}, {13, 1040}, {136, 1296}, {72, 264}}) {
    for (const DType dtype : {DType::f16, DType::bf16}) {
      const DenseSample row_major(dtype, outputs, inputs);
      for (const Arrangement arrangement : arrangements) {
        expect_same_unclipped(row_major, DenseSample(dtype, outputs, inputs, arrangement).on(device()));
      }
    }
  }
}

TEST_P(QuantizeAnywhere, SidesPastTheHeightOfAGrid) {
  for (const auto& [outputs, inputs] : {std::pair(8, 65664), {65664, 16}}) {
    const DenseSample row_major(DType::bf16, outputs, inputs);
    for (const Arrangement arrangement : {Arrangement::rows, Arrangement::columns, Arrangement::scattered}) {
      expect_same_bytes(row_major, DenseSample(DType::bf16, outputs, inputs, arrangement).on(device()),
                        QuantizeMethod::absmax, {});
    }
  }
}

TEST_P(QuantizeAnywhere, NamesTheFirstWeightThatIsNotFinite) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  for (const DType dtype : float_types) {
    for (const Arrangement arrangement : arrangements) {
      for (const float fault : {infinity, -infinity, std::numeric_limits<float>::quiet_NaN()}) {
        DenseSample dense(dtype, 80, 400, arrangement);
        for (const auto& [output, input] :
             {std::pair(5, 275), {5, 277}, {5, 300}, {5, 399}, {6, 0}, {79, 3}}) {
          dense.set(output, input, fault);
        }
        const ConstMatrix matrix = dense.on(device());
        const auto names_the_place = throws_error("output 5, input 275 is not finite");
        EXPECT_THAT([&] { quantize(matrix, {}, QuantizeMethod::absmax); }, names_the_place);
        for (const QuantizeMethod method : {QuantizeMethod::minmax, QuantizeMethod::search})
          EXPECT_THAT([&] { quantize(matrix, {.zero_kind = ZeroKind::point}, method); }, names_the_place);
      }
    }
  }
}

using GpuQuantize = GpuTest;

TEST_F(GpuQuantize, ReachesElementsPastTwoToThe31) {
  constexpr std::int64_t side = 128;
  constexpr std::int64_t stride = std::int64_t{17} << 20;
  DenseSample dense(DType::bf16, side, side);
  const Buffer memory(side * stride * sizeof(detail::BFloat16), Device::cuda());
  const Matrix spread =
      Matrix(memory.data(), DType::bf16, {side, side}, Device::cuda()).with_row_stride(stride);
  for (const Matrix& matrix : {spread, spread.transposed()}) {
    convert(dense.on(Device::cuda()), matrix);
    for (const QuantizeMethod method : {QuantizeMethod::absmax, QuantizeMethod::search}) {
      EXPECT_TRUE(bytes_of(quantize(matrix, {}, method)) == bytes_of(quantize(dense.matrix(), {}, method)));
    }
  }
}

/// Counts the weights, up to every `step`th largest magnitude, that the GPU's shortcut would give another
/// level.
template <class Element>
int count_disagreements(WeightType type, int step) {
  const detail::GridRule rule{{.weight_type = type}, Element::dtype};
  const detail::GridRule pointed_rule{{.weight_type = type, .zero_kind = ZeroKind::point}, Element::dtype};
  const auto value = [](int bits) { return Element{static_cast<std::uint16_t>(bits)}.to_float(); };
  int disagreements = 0;
  for (int largest = 0; largest < 0x8000 && std::isfinite(value(largest)); largest += step) {
    const detail::Grid grid = rule.absmax(value(largest));
    const detail::gpu::GridEncoder encoder(grid);
    const detail::Grid pointed = pointed_rule.covering({-value(largest), value(largest) / 3});
    const detail::gpu::GridEncoder pointed_encoder(pointed);
    // Weights more than 2^9 times smaller are far from any rounding boundary.
    const int binade = Element::from(2).bits - Element::from(1).bits;
    for (int bits = std::max(largest - 9 * binade, 0); bits <= largest; ++bits) {
      if (encoder.absmax_level(-value(bits)) != grid.level(-value(bits), rule.max_code())) ++disagreements;
      if (pointed.nearest_level(pointed_encoder.quotient(-value(bits)), rule.max_code()) !=
          pointed.level(-value(bits), rule.max_code())) {
        ++disagreements;
      }
    }
  }
  return disagreements;
}

void expect_exact_encoder(int step) {
  for (const WeightType type : {WeightType::int4, WeightType::int8}) {
    EXPECT_EQ(count_disagreements<detail::Half>(type, step), 0);
    EXPECT_EQ(count_disagreements<detail::BFloat16>(type, step), 0);
  }
}

TEST(GridEncoder, AgreesWithDivision) {
  expect_exact_encoder(251);
}

TEST(LongGridEncoder, AgreesWithDivisionForEveryGroup) {
  expect_exact_encoder(1);
}

}  // namespace
}  // namespace garfish::testing
