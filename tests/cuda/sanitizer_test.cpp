// A launch or two of each kind of kernel, with every edge ragged. Racecheck slows a kernel thousands of
// times, so the problems are tiny and the host does the reference.

#include <set>
#include <tuple>

#include "cuda/all_reduce/progress.hpp"
#include "cuda/all_reduce/reduction.hpp"
#include "cuda/runtime.hpp"
#include "devices/backends.hpp"
#include "diagnostics/output_check.hpp"
#include "garfish/raw_layout.hpp"
#include "parallel/signature.hpp"
#include "support/environment.hpp"
#include "support/input_scales.hpp"
#include "support/layers.hpp"
#include "weights/dense_sample.hpp"

namespace garfish::testing {
namespace {

const Device gpu = Device::cuda();

class GpuSanitizer : public GpuTest {};

/// How a tactic adds up: over the blocks of a cluster, over the warps of a block, or not at all.
std::string division_of(const std::string& tactic) {
  if (tactic.find("split 1") == std::string::npos) return "blocks";
  return tactic.find("x1, split") == std::string::npos ? "warps" : "none";
}

/// The layer held to the most promising tactic of each family and division.
std::vector<Linear> one_of_each_kind(const Linear& layer, std::int64_t tokens) {
  std::set<std::string> kinds;
  std::vector<Linear> layers;
  for (const Tactic& tactic : layer.tactics(tokens)) {
    const std::string& name = tactic.name();
    const std::string family = name.substr(0, name.rfind(' ', name.find('x')));
    if (kinds.insert(family + division_of(name)).second) layers.push_back(layer.with_tactic(tactic));
  }
  return layers;
}

Tensor copy_on(Device device, const ConstMatrix& contiguous) {
  Tensor tensor(contiguous.dtype, contiguous.rows, contiguous.columns, device);
  copy(tensor.buffer().data(), device, contiguous.data, contiguous.device, tensor.buffer().size());
  return tensor;
}

/// Every operand is an allocation of its own with no room to spare, so that memcheck sees past its end.
void expect_right(const std::vector<Linear>& layers, const Weights& weights, const Tensor& host_x) {
  const LayerSpec& spec = layers.at(0).spec();
  const std::int64_t tokens = host_x.view().rows;
  const Tensor x = copy_on(gpu, host_x.view());
  std::optional<InputScales> host_scales;
  std::optional<InputScales> scales;
  if (x.view().dtype != spec.activation_dtype) {
    host_scales.emplace(spec, tokens, false, Device::cpu());
    scales.emplace(spec, tokens, false, gpu);
  }
  const detail::OutputCheck check(weights, host_x.view(),
                                  {.input_scales = host_scales ? host_scales->view() : ConstMatrix()},
                                  spec.activation_dtype, spec.activation_dtype, every_output);
  for (const Linear& layer : layers) {
    const Tensor y(spec.activation_dtype, tokens, spec.y_columns(), gpu);
    const Buffer workspace = poisoned_buffer(layer.workspace_size(tokens), gpu);
    layer.forward(x.view(), y.view(), workspace.bytes(), nullptr,
                  {.input_scales = scales ? scales->view() : ConstMatrix()});
    EXPECT_TRUE(passed(check(copy_on(Device::cpu(), y.view()).view())))
        << spec.description() << ", " << tokens << " rows, " << layer.tactic(tokens).name();
  }
}

Tensor random_input(const LayerSpec& spec, std::int64_t tokens) {
  return Tensor::random(spec.activation_dtype, tokens, spec.inputs, Device::cpu());
}

void expect_each_kind_right(const LayerSpec& spec, std::int64_t tokens, const LinearOptions& options = {}) {
  const Weights weights = random_weights(spec);
  expect_right(one_of_each_kind({weights, spec.activation_dtype, gpu, options}, tokens), weights,
               random_input(spec, tokens));
}

/// One layer for each reader of tiles.
std::vector<LayerSpec> formats_for_16_bits() {
  return {{{WeightType::int4, 32, ZeroKind::point}, 23, 392, DType::f16},
          {{WeightType::int4, 64, ZeroKind::point}, 23, 392},
          {{WeightType::int8, 64, ZeroKind::offset}, 23, 392},
          {Scheme::parse("fp8a16"), 23, 392},
          {Scheme::parse("nvfp4a16"), 23, 392, DType::f16, DType::e4m3},
          {Scheme::parse("mxfp4a16"), 23, 392, DType::bf16, DType::e8m0}};
}

/// Without a split, these inputs take every ring round more than once.
constexpr LayerSpec deep_layer{.scheme = {}, .outputs = 23, .inputs = 3336, .has_bias = true};

TEST_F(GpuSanitizer, FourBitProducts) {
  expect_each_kind_right(deep_layer, 7);
  expect_each_kind_right({{}, 23, 3392}, 16);  // A stage of activations is one copy.
  expect_each_kind_right({{}, 23, 392, DType::f16, DType::f32, true, false, false, DType::f16}, 13);
}

TEST_F(GpuSanitizer, ProductsOfOtherFormats) {
  for (const LayerSpec& spec : formats_for_16_bits()) expect_each_kind_right(spec, 7);
}

TEST_F(GpuSanitizer, ProductsOfFp8Activations) {
  expect_each_kind_right({Scheme::parse("w4a8-fast"), 23, 392}, 7);
  expect_each_kind_right(
      {{WeightType::fp8, 128, ZeroKind::symmetric, InputRounding::fp8_per_group, 128}, 23, 392}, 7);
}

/// The first four have more patches than an H100 has room for, so that blocks take several, and in the second
/// a warpgroup sits out the last. The others take the widest tiles, whose kernels move registers between
/// warps, alone and in a pair.
TEST_F(GpuSanitizer, ProductsOfManyTokens) {
  if (detail::gpu::GpuProperties::of(gpu.index()).capability != 90)
    GTEST_SKIP() << "these tactics are Hopper's";
  for (const auto& [name, outputs, inputs, tokens] :
       {std::tuple{"batch 256x16, warps 16x1, split 1", 7, 136, 2200},
        {"batch 128x48, warps 8x1, split 1", 775, 136, 1000},
        {"mma batch 256x32, warps 8x1, split 1", 40, 136, 4400},
        {"portable mma batch 256x48, warps 8x1, split 1", 1630, 136, 1000},
        {"batch 128x256, warps 8x1, split 1", 7, 136, 250},
        {"batch 128x256, warps 8x1, split 1, paired", 135, 520, 130}}) {
    const LayerSpec spec{{}, outputs, inputs};
    const Weights weights = random_weights(spec);
    const Linear layer(weights, DType::bf16, gpu,
                       {.portable = std::string_view(name).starts_with("portable")});
    const std::vector<Tactic> tactics = layer.tactics(1);
    const auto tactic = std::ranges::find(tactics, name, &Tactic::name);
    ASSERT_NE(tactic, tactics.end()) << "there is no tactic " << name << "; name another of its kind";
    expect_right({layer.with_tactic(*tactic)}, weights, random_input(spec, tokens));
  }
}

TEST_F(GpuSanitizer, PortableProductsAndExpansion) {
  expect_each_kind_right(deep_layer, 13, {.portable = true});
  expect_each_kind_right({{}, 32, 392}, 7, {.portable = true});  // cuBLASLt stores this one's y.
  for (const LayerSpec& spec : formats_for_16_bits()) expect_each_kind_right(spec, 7, {.portable = true});
}

TEST_F(GpuSanitizer, DenseProductsAndCopiesOfRows) {
  expect_each_kind_right({Scheme::parse("bf16"), 23, 392, DType::bf16, DType::bf16, false, true}, 7);
  expect_each_kind_right({Scheme::parse("f32"), 23, 391, DType::f32, DType::f32, true}, 7);
}

/// With 35 tokens, a row that is gathered goes through shared memory.
TEST_F(GpuSanitizer, RowPassesBeforeAProduct) {
  const auto expect_pass_right = [](const LayerSpec& spec, const Tensor& x) {
    const Weights weights = random_weights(spec);
    expect_right({Linear(weights, spec.activation_dtype, gpu)}, weights, x);
  };
  const LayerSpec w4a8{Scheme::parse("w4a8"), 7, 141};
  const LayerSpec nvfp4{Scheme::parse("nvfp4"), 7, 136, DType::f16, DType::e4m3};
  const LayerSpec ordered{.scheme = w4a8.scheme, .outputs = 7, .inputs = 136, .order_length = 150};
  for (const LayerSpec& spec : {LayerSpec{{}, 7, 141}, w4a8, nvfp4, ordered})
    expect_pass_right(spec, random_input(spec, spec == ordered ? 35 : 3));
  // Those that Hopper's lean kernels take.
  const LayerSpec reordered{.scheme = {}, .outputs = 7, .inputs = 136, .order_length = 150};
  for (const std::int64_t tokens : {3, 140}) expect_pass_right(reordered, random_input(reordered, tokens));
  const LayerSpec whole_pieces{w4a8.scheme, 7, 144};
  expect_pass_right(whole_pieces, random_input(whole_pieces, 3));
  const ValueAt level = [](auto row, auto column) { return 3 * detail::random_normal(row, column); };
  expect_pass_right(w4a8, {DType::e4m3, 5, w4a8.inputs, level});
  expect_pass_right(nvfp4, {DType::e2m1, 5, nvfp4.inputs, level});
}

/// Dense layers also finish in a row pass, and portable ones after their expansion.
TEST_F(GpuSanitizer, GatesResidualsAndOutputsInF32) {
  for (const LayerSpec& plain : {LayerSpec{{}, 46, 392}, LayerSpec{Scheme::parse("bf16"), 46, 392},
                                 LayerSpec{Scheme::parse("fp8"), 46, 392}}) {
    LayerSpec spec = plain;
    spec.gate = Gate{.limit = 7};
    for (const bool portable : {false, true}) expect_each_kind_right(spec, 7, {.portable = portable});
  }
  const Weights weights = random_weights({{}, 22, 136});
  const Linear layer(weights, DType::bf16, gpu);
  for (const auto& [dtype, tokens] : {std::pair{DType::bf16, 130}, {DType::f32, 7}}) {
    const Tensor x = random_input(layer.spec(), tokens);
    const Tensor residual = Tensor::random(dtype, tokens, 22, Device::cpu(), 2);
    const detail::OutputCheck check(weights, x.view(),
                                    {.activation = Activation::gelu, .residual = residual.view()},
                                    DType::bf16, dtype, every_output);
    std::vector<Linear> layers = one_of_each_kind(layer, tokens);
    for (const Tactic& tactic : layer.tactics(tokens)) {
      if (tactic.name() == "batch 128x256, warps 8x1, split 1") layers.push_back(layer.with_tactic(tactic));
    }
    for (const Linear& held : layers) {
      const Tensor y = copy_on(gpu, residual.view());
      run(held, copy_on(gpu, x.view()).view(), y.view(),
          {.activation = Activation::gelu, .residual = y.view()});
      EXPECT_TRUE(passed(check(copy_on(Device::cpu(), y.view()).view()))) << held.tactic(tokens).name();
    }
  }
}

/// On Hopper, rows of 1544 take a cluster with one run a thread, and those of 8200 one with two. Rows of 141,
/// and those with an order, take the general kernel.
TEST_F(GpuSanitizer, Norms) {
  for (const auto& [spec, tokens] :
       {std::pair{LayerSpec{{}, 7, 1544}, 3},
        {LayerSpec{Scheme::parse("w4a8"), 7, 1544}, 3},
        {LayerSpec{{}, 7, 8200}, 2},
        {LayerSpec{Scheme::parse("w4a8"), 7, 136}, 140},
        {LayerSpec{{}, 7, 141}, 3},
        {LayerSpec{.scheme = Scheme::parse("w4a8"), .outputs = 7, .inputs = 141, .order_length = 150}, 3}}) {
    const Weights weights = random_weights(spec);
    const Tensor x = copy_on(gpu, random_input(spec, tokens).view());
    const Tensor sum = Tensor::random(DType::bf16, tokens, spec.inputs, gpu, 2);
    const Tensor weight = Tensor::random(DType::bf16, 1, spec.inputs, gpu, 3);
    const Tensor y(DType::bf16, tokens, spec.outputs, gpu);
    const RmsNorm norm{weight.view()};
    run(Linear(weights, DType::bf16, gpu), x.view(), y.view(),
        {.norm = norm, .input_residual = sum.view(), .input_sum = sum.view()});
    rms_norm(sum.view(), norm, x.view());
    EXPECT_TRUE(is_norm_of(x.view(), sum.view(), norm));
    const detail::OutputCheck check(weights, copy_on(Device::cpu(), x.view()).view(), 1, every_output);
    EXPECT_TRUE(passed(check(copy_on(Device::cpu(), y.view()).view()))) << spec.description();
  }
}

TEST_F(GpuSanitizer, UnpackingDequantizingAndTheReference) {
  const Weights weights =
      random_weights({{WeightType::int4, 32, ZeroKind::offset, InputRounding::fp8_per_token},
                      7,
                      75,
                      DType::f16,
                      DType::f32,
                      true,
                      true,
                      true,
                      DType::f32,
                      90});
  const Linear layer(weights, DType::f16, gpu);
  const Weights unpacked = layer.weights();
  const Tensor expected(DType::f32, 7, 75);
  const Tensor dense(DType::f32, 7, 75, gpu);
  dequantize(weights, expected.view());
  dequantize(unpacked, dense.view());
  EXPECT_EQ(values_of(dense.view()), values_of(expected.view()));
  EXPECT_TRUE(passed(verify(layer, unpacked, 5)));
}

TEST_F(GpuSanitizer, RawLayouts) {
  const auto converted_on = [](Device device) {
    const Tensor codes(
        DType::uint4, 8, 64, [](auto row, auto column) { return (row + column) % 16; }, device);
    const Buffer raw(codes.buffer().size(), device);
    to_raw_layout(codes.view(), RawLayout::sm80, raw.bytes());
    const Tensor swizzled(DType::e4m3, 128, 4, [](auto row, auto column) { return row + column; }, device);
    const Tensor scales(DType::e4m3, 37, 3, device);
    from_swizzled_scales(swizzled.buffer().bytes(), scales.view());
    return std::pair(bytes_of(raw), bytes_of(scales.buffer()));
  };
  EXPECT_EQ(converted_on(gpu), converted_on(Device::cpu()));
}

TEST_F(GpuSanitizer, Quantizers) {
  const auto expect_same_bytes = [](const Scheme& scheme, QuantizeMethod method, Arrangement arrangement) {
    DenseSample dense(DType::bf16, 24, 144, arrangement);
    EXPECT_TRUE(bytes_of(quantize(dense.on(gpu), scheme, method)) ==
                bytes_of(quantize(dense.matrix(), scheme, method)))
        << describe(scheme, DType::bf16);
  };
  for (const char* scheme : {"w4a16", "w8a16"}) {
    for (const Arrangement arrangement : {Arrangement::rows, Arrangement::columns})
      expect_same_bytes(Scheme::parse(scheme), QuantizeMethod::absmax, arrangement);
  }
  expect_same_bytes({.zero_kind = ZeroKind::point}, QuantizeMethod::minmax, Arrangement::scattered);
  expect_same_bytes(Scheme::parse("nvfp4"), QuantizeMethod::absmax, Arrangement::rows);

  const auto wi4a16_on = [](Device device) {
    const Tensor codes(DType::int8, 12, 128, device);
    const Tensor scales(DType::f16, 1, 24, device);
    quantize_wi4a16(Tensor::random(DType::f16, 128, 24, device).view(), codes.view(), scales.view(),
                    Tensor(DType::f16, 1, 24, device).view());
    return std::pair(bytes_of(codes.buffer()), bytes_of(scales.buffer()));
  };
  EXPECT_EQ(wi4a16_on(gpu), wi4a16_on(Device::cpu()));
}

/// Two ranks' mailboxes on one GPU. A sanitizer may run one kernel at a time, so the ranks cannot have a
/// `Communicator`, whose kernels wait for each other.
class RanksInTurn {
 public:
  RanksInTurn(const Matrix& y, int slices) {
    const int columns = static_cast<int>(detail::round_up(detail::ceil_div(y.columns, slices), 16));
    const int packets = static_cast<int>(y.rows) * columns / detail::gpu::packet_columns;
    exchange_ = {.ranks = 2,
                 .slices = slices,
                 .slice_columns = columns,
                 .slice_packets = packets,
                 .half_packets = 2 * slices * packets,
                 .signature = detail::signature_of(y, slices > 1)};
    detail::gpu::Mailbox empty{};
    std::ranges::fill(empty.epochs, 1);
    for (const int rank : {0, 1}) {
      memories_[rank] =
          poisoned_buffer(sizeof empty + 2 * sizeof(detail::gpu::Packet) * exchange_.half_packets, gpu);
      copy(memories_[rank].data(), gpu, &empty, Device::cpu(), sizeof empty);
      exchange_.mailboxes[rank] = reinterpret_cast<detail::gpu::Mailbox*>(memories_[rank].data());
    }
    detail::gpu::load_reduction();
  }

  [[nodiscard]] detail::gpu::Exchange exchange(int rank) const {
    detail::gpu::Exchange own = exchange_;
    own.rank = rank;
    return own;
  }

  /// `x` is absent if a product has pushed the rank's part.
  [[nodiscard]] detail::gpu::FaultKind reduce(int rank, const ConstMatrix& x, const Matrix& y) const {
    const auto fault = detail::gpu::make_pinned<detail::gpu::Fault>();
    detail::gpu::launch_reduction(
        {.exchange = exchange(rank), .x = x, .y = y, .timeout_ticks = 200, .fault = fault.get()}, 1, false,
        nullptr);
    synchronize(gpu);
    return fault->kind;
  }

 private:
  detail::gpu::Exchange exchange_;
  std::array<Buffer, 2> memories_;
};

/// Rank 1's product pushes, rank 0 sends an equal part and sums, and rank 1 sums. With two shots rank 0 then
/// lacks the sums of rank 1, which is a launch of the time-out too.
TEST_F(GpuSanitizer, SumsOverRanks) {
  using detail::gpu::FaultKind;
  const LayerSpec spec{{}, 39, 136};
  const Buffer packed(spec.packed_size(), gpu);
  pack(random_weights(spec), DType::bf16, packed.bytes(), gpu);
  const detail::Executors executors =
      detail::backend_of(gpu).tactics().executors(detail::PackedLayout(spec), {});
  const auto& product = static_cast<const detail::ProductExecutor&>(*executors.front());
  const Tensor x = Tensor::random(DType::bf16, 5, spec.inputs, gpu);
  const Tensor part(DType::bf16, 5, spec.outputs, gpu);
  detail::Product call{.packed = packed.data(),
                       .settled = true,
                       .x = {x.view()},
                       .alpha = 1,
                       .device_alpha = nullptr,
                       .finish = {},
                       .y = part.view(),
                       .exchange = nullptr,
                       .scratch = nullptr,
                       .dependent = false,
                       .stream = nullptr};
  product.run(call);
  std::vector<float> sums = values_of(part.view());
  for (float& sum : sums) sum *= 2;

  for (const int slices : {1, 2}) {
    const RanksInTurn ranks(part.view(), slices);
    const detail::gpu::Exchange pushed = ranks.exchange(1);
    call.exchange = &pushed;
    product.run(call);
    const Tensor y(DType::bf16, 5, spec.outputs, gpu);
    EXPECT_EQ(ranks.reduce(0, part.view(), y.view()), slices == 1 ? FaultKind::none : FaultKind::time_out);
    poison(y.buffer());
    EXPECT_EQ(ranks.reduce(1, {}, y.view()), FaultKind::none);
    EXPECT_EQ(values_of(y.view()), sums) << slices << " slices";
  }
}

TEST_F(GpuSanitizer, MarksOfProgress) {
  const Tensor y(DType::bf16, 3, 21, constant(1), gpu);
  const auto progress = detail::gpu::make_pinned<detail::gpu::Progress>();
  progress->failed = 1;
  detail::gpu::mark_progress(progress.get(), y.view(), nullptr);
  EXPECT_THAT(values_of(y.view()), ::testing::Each(::testing::IsNan()));
  EXPECT_EQ(progress->marks, 1U);
}

}  // namespace
}  // namespace garfish::testing
