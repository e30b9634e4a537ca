// The kernel that packs in one pass, against the plain jobs.

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <random>

#include "core/elements.hpp"
#include "core/matrix_checks.hpp"
#include "core/sizes.hpp"
#include "cuda/streams.hpp"
#include "garfish/raw_layout.hpp"
#include "support/environment.hpp"
#include "support/guarded_memory.hpp"
#include "support/layers.hpp"

namespace garfish::testing {
namespace {

const Device gpu = Device::cuda();

class GpuPackingKernel : public GpuTest {
 protected:
  template <class Value>
  Value any_of(const std::vector<Value>& values) {
    return values[random_() % values.size()];
  }
  bool one_in(unsigned count) { return random_() % count == 0; }

  /// With any of the options that the kernel takes.
  Weights any_weights(LayerSpec& spec) {
    spec.scale_dtype = spec.scheme.scale_dtype(
        any_of<DType>({spec.activation_dtype, spec.activation_dtype, DType::f16, DType::f32}));
    spec.has_pre_scale = one_in(2);
    spec.pre_scale_dtype = any_of<DType>({DType::f32, DType::f16, DType::bf16});
    spec.has_bias = one_in(2);
    spec.has_channel_scale = one_in(3);
    if (spec.outputs % 2 == 0 && one_in(4)) spec.gate = Gate{};
    return random_weights(spec, random_());
  }

  /// Into memory with the least alignment that is allowed. Bytes that packing skips stay 0xFF.
  std::vector<std::byte> packed_on_gpu(const Weights& weights, const LayerSpec& spec,
                                       std::optional<RawLayout> layout = {}) {
    const std::span packed = memory_.place(spec.packed_size(), 16);
    layout ? pack_raw(weights, *layout, spec.activation_dtype, packed)
           : pack(weights, spec.activation_dtype, packed, gpu);
    std::vector<std::byte> bytes(packed.size());
    copy(bytes.data(), Device::cpu(), packed.data(), gpu, bytes.size());
    EXPECT_TRUE(memory_.guards_are_intact());
    return bytes;
  }

 private:
  std::mt19937_64 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  GuardedMemory memory_{gpu};
};

std::vector<std::byte> packed_on_cpu(const Weights& weights, const LayerSpec& spec) {
  const Buffer packed = poisoned_buffer(spec.packed_size(), Device::cpu());
  pack(weights, spec.activation_dtype, packed.bytes(), Device::cpu());
  return bytes_of(packed);
}

::testing::AssertionResult are_same(const std::vector<std::byte>& bytes,
                                    const std::vector<std::byte>& expected) {
  if (std::memcmp(bytes.data(), expected.data(), bytes.size()) == 0) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "byte " << std::ranges::mismatch(bytes, expected).in1 - bytes.begin() << " of " << bytes.size()
         << " differs";
}

struct Placement {
  bool is_transposed = false;
  int gap = 0;     ///< Elements between rows, or columns if it is transposed.
  int offset = 0;  ///< Bytes before the first element.
};

/// Gives `to` a copy of a part of `from`, which is on the host.
void place(const Weights& from, Weights& to, ConstMatrix Weights::* part, Placement placement) {
  if ((from.*part).data == nullptr) return;
  const ConstMatrix given = placement.is_transposed ? (from.*part).transposed() : from.*part;
  ConstMatrix placed = given.with_row_stride(given.columns + placement.gap);
  placed.column_stride = 1;
  const int bits = bit_width(given.dtype);
  std::vector<std::uint8_t> bytes(placement.offset + detail::extent_bytes(placed));
  std::uint8_t* const first = bytes.data() + placement.offset;
  for (std::int64_t row = 0; row < given.rows; ++row) {
    for (std::int64_t column = 0; column < given.columns; ++column) {
      const std::int64_t source = row * given.row_stride + column * given.column_stride;
      const std::int64_t bit = (row * placed.row_stride + column) * bits;
      if (bits == 4) {
        first[bit / 8] |=
            static_cast<std::uint8_t>(detail::load_bits(given.data, given.dtype, source) << bit % 8);
      } else {
        std::memcpy(first + bit / 8, static_cast<const std::byte*>(given.data) + source * bits / 8, bits / 8);
      }
    }
  }
  const Buffer memory(bytes.size(), gpu);
  copy(memory.data(), gpu, bytes.data(), Device::cpu(), bytes.size());
  placed.data = memory.data() + placement.offset;
  placed.device = gpu;
  to.*part = placement.is_transposed ? placed.transposed() : placed;
  to.owners.push_back(memory.owner());
}

/// On the GPU, with the codes in a raw layout.
Weights raw_weights(const Weights& weights, RawLayout layout) {
  Weights result = weights.to(gpu);
  const Tensor raw(weights.codes.dtype, weights.outputs(), weights.inputs(), gpu);
  to_raw_layout(result.codes, layout, raw.buffer().bytes());
  set_part(result, &Weights::codes, raw);
  return result;
}

/// The same bits stand for other codes, which is as good for a test.
void make_signed(Weights& weights) {
  const int bits = weights.scheme.weight_bits();
  weights.codes.dtype = bits == 4 ? DType::int4 : DType::int8;
  if (weights.scheme.zero_kind != ZeroKind::point) return;
  const std::vector<float> points = values_of(weights.zeros);
  const std::int64_t groups = weights.zeros.columns;
  set_part(weights, &Weights::zeros, {DType::int8, weights.outputs(), groups, [&](auto row, auto group) {
                                        return points[row * groups + group] -
                                               static_cast<float>(1 << (bits - 1));
                                      }});
}

std::vector<LayerSpec> integer_schemes() {
  return all_schemes(1, 1, {16, 32, 64, 128, 256, Scheme::whole_row});
}

TEST_F(GpuPackingKernel, GivesTheBytesThatTheCpuDoesForAnyShapeStridesAndOptions) {
  // Some end inside a tile, some have several strips, and some leave the layer to the plain jobs.
  const std::vector<std::pair<int, int>> shapes{{1, 32},  {8, 160},   {21, 416}, {22, 1056}, {136, 96},
                                                {40, 48}, {24, 2080}, {8, 4384}, {16, 301}};
  std::vector<LayerSpec> specs = integer_schemes();
  for (int repeat = 0; repeat < 3; ++repeat) {
    std::ranges::copy(all_schemes(1, 1, {128}), std::back_inserter(specs));
    std::ranges::copy_if(float_schemes(1, 1), std::back_inserter(specs),
                         [](const LayerSpec& spec) { return spec.scheme.weight_bits() == 4; });
  }
  for (LayerSpec spec : specs) {
    std::tie(spec.outputs, spec.inputs) = any_of(shapes);
    Weights weights = any_weights(spec);
    if (spec.scheme.dtype() != DType::e2m1 && one_in(2)) make_signed(weights);
    Weights placed = weights;
    const bool is_awkward = one_in(5);
    place(weights, placed, &Weights::codes,
          {one_in(3), is_awkward ? any_of<int>({0, 1, 8}) : any_of<int>({0, 32}),
           is_awkward ? any_of<int>({0, 1, 4}) : any_of<int>({0, 16})});
    for (const auto part :
         {&Weights::scales, &Weights::zeros, &Weights::pre_scale, &Weights::bias, &Weights::channel_scale})
      place(weights, placed, part, {one_in(2), any_of<int>({0, 3}), any_of<int>({0, 4})});
    ASSERT_TRUE(are_same(packed_on_gpu(placed, spec), packed_on_cpu(weights, spec))) << spec.description();
  }
}

TEST_F(GpuPackingKernel, GivesTheBytesThatTheCpuDoesFromEachRawLayout) {
  const std::vector<LayerSpec> schemes = integer_schemes();
  for (const auto& [layout, multiple] : {std::pair{RawLayout::row_major, 32},
                                         {RawLayout::plain, 32},
                                         {RawLayout::sm80, 64},
                                         {RawLayout::sm90, 32},
                                         {RawLayout::sm80_w4a8, 128},
                                         {RawLayout::sm90_w4a8, 32}}) {
    for (int trial = 0; trial < 10; ++trial) {
      LayerSpec spec = any_of(schemes);
      spec.scheme.weight_type =
          trial % 2 == 0 || layout >= RawLayout::sm80_w4a8 ? WeightType::int4 : WeightType::int8;
      spec.outputs = any_of<int>({4, 8, 24, 40});
      spec.inputs = multiple * (trial < 2 ? 4224 / multiple + 1 : any_of<int>({1, 3, 6, 9}));
      const Weights weights = any_weights(spec);
      ASSERT_TRUE(
          are_same(packed_on_gpu(raw_weights(weights, layout), spec, layout), packed_on_cpu(weights, spec)))
          << spec.description() << " in layout " << static_cast<int>(layout);
    }
  }
}

TEST_F(GpuPackingKernel, TakesWideRows) {
  for (const WeightType type : {WeightType::int4, WeightType::int8}) {
    LayerSpec spec{{type, 64, ZeroKind::offset}, 3, 53'248, DType::f16};
    const Weights weights = any_weights(spec);
    EXPECT_TRUE(are_same(packed_on_gpu(weights.to(gpu), spec), packed_on_cpu(weights, spec)))
        << spec.description();
  }
}

/// The CPU refuses such values. Codes that are not aligned make the GPU run the plain jobs.
TEST_F(GpuPackingKernel, TreatsBadAndExtremeGroupsAsThePlainJobsDo) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const std::vector<float> odd{std::nanf(""), infinity,  -infinity, 0,          -1,
                               0x1p-24F,      0x1p-130F, 65504,     0x1.FFp127F};
  std::vector<LayerSpec> specs = all_schemes(10, 4352, {128});
  specs.push_back({{WeightType::nvfp4, 16}, 10, 4352});
  specs.push_back({{WeightType::mxfp4, 32}, 10, 4352});
  for (LayerSpec spec : specs) {
    Weights weights = any_weights(spec);
    const auto spoil = [&](ConstMatrix Weights::* part, const std::vector<float>& with) {
      const ConstMatrix given = weights.*part;
      std::vector<float> values = values_of(given);
      for (std::size_t row = 0; row < with.size(); ++row)
        values[row * given.columns + any_of<std::int64_t>({0, 7, given.columns - 1})] = with[row];
      set_part(weights, part, {given.dtype, given.rows, given.columns, [&](auto row, auto group) {
                                 return values[row * given.columns + group];
                               }});
    };
    spoil(&Weights::scales, odd);
    if (spec.scheme.zero_kind == ZeroKind::offset) spoil(&Weights::zeros, {odd.rbegin(), odd.rend()});
    if (spec.scheme.zero_kind == ZeroKind::point) spoil(&Weights::zeros, {0, 0, 0, 16, 255, 15});
    const Weights aligned = weights.to(gpu);
    Weights shifted = aligned;
    place(weights, shifted, &Weights::codes, {.offset = 1});
    ASSERT_TRUE(are_same(packed_on_gpu(aligned, spec), packed_on_gpu(shifted, spec))) << spec.description();
  }
}

TEST_F(GpuPackingKernel, IsOneLaunch) {
  const LayerSpec spec{.scheme = {.zero_kind = ZeroKind::offset},
                       .outputs = 24,
                       .inputs = 384,
                       .activation_dtype = DType::f16,
                       .has_pre_scale = true,
                       .has_bias = true};
  const Weights weights = random_weights(spec).to(gpu);
  const Buffer packed(spec.packed_size(), gpu);
  EXPECT_EQ(Graph([&](Stream stream) { pack(weights, DType::f16, packed.bytes(), gpu, stream); }).nodes(), 1);
  for (const RawLayout layout : {RawLayout::row_major, RawLayout::plain, RawLayout::sm80, RawLayout::sm90,
                                 RawLayout::sm80_w4a8, RawLayout::sm90_w4a8}) {
    EXPECT_EQ(
        Graph([&](Stream stream) { pack_raw(weights, layout, DType::f16, packed.bytes(), stream); }).nodes(),
        1);
  }
}

TEST_F(GpuPackingKernel, KeepsItsPlaceInAChainOfProductsThatShareOneBuffer) {
  constexpr std::int64_t calls = 24;
  constexpr std::int64_t tokens = 4;
  for (const bool has_pre_scale : {false, true}) {
    const LayerSpec spec{.scheme = {}, .outputs = 1024, .inputs = 4096, .has_pre_scale = has_pre_scale};
    const Tensor x = Tensor::random(DType::bf16, tokens, spec.inputs, gpu);
    std::vector<Weights> raw;
    std::vector<float> expected;
    for (const int seed : {1, 2}) {
      const Weights weights = random_weights(spec, seed).to(gpu);
      raw.push_back(raw_weights(weights, RawLayout::sm90));
      std::ranges::copy(outputs_of({weights, DType::bf16, gpu}, x.view()), std::back_inserter(expected));
    }
    const Buffer packed = poisoned_buffer(spec.packed_size(), gpu);
    const Linear layer(spec, packed.bytes(), gpu);
    const Buffer workspace(layer.workspace_size(tokens), gpu);
    const Tensor y(DType::bf16, calls * tokens, spec.outputs, gpu);
    const Graph chain([&](Stream stream) {
      for (std::int64_t call = 0; call < calls; ++call) {
        pack_raw(raw[call % 2], RawLayout::sm90, DType::bf16, packed.bytes(), stream);
        layer.forward(x.view(), row_block(y, call, tokens), workspace.bytes(), stream);
      }
    });
    chain.launch(nullptr);
    EXPECT_TRUE(are_identical(values_of(row_block(y, 0, 2 * tokens)), expected));
    EXPECT_TRUE(repeats(y.buffer(), calls / 2));
  }
}

}  // namespace
}  // namespace garfish::testing
