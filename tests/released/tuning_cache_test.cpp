// A cache that version 0.1 wrote must stay readable, and its entries must stay those of the same layers.

#include <gmock/gmock.h>

#include "layer/layer_plan.hpp"
#include "support/warnings.hpp"
#include "tuning/store.hpp"

namespace garfish::detail {
namespace {

/// These bytes never change.
constexpr std::string_view cache_0_1 = R"({"format": "garfish-tuning", "version": 1, "entries": [
 {"checksum": 2737696361, "problem": "linear 64x256, bf16, workspace 33554432", "environment": "Intel(R) Xeon(R) Processor, 1 thread, AVX2, kernels 1", "ranges": [
  {"first": 2, "last": 2, "tactic": "AVX2 dot 2", "ns": 5379, "untuned_ns": 5379}]},
 {"checksum": 1384968293, "problem": "linear 64x256, fp8, group 0, symmetric, per token, bf16", "environment": "Intel(R) Xeon(R) Processor, 1 thread, AVX2, kernels 1", "ranges": [
  {"first": 2, "last": 2, "tactic": "AVX2 dot 2", "ns": 9017, "untuned_ns": 9017}]},
 {"checksum": 2085460048, "problem": "linear 64x256, fp8, group 128 by 128, symmetric, per group, bf16", "environment": "Intel(R) Xeon(R) Processor, 1 thread, AVX2, kernels 1", "ranges": [
  {"first": 2, "last": 2, "tactic": "AVX2 dot 2", "ns": 8154, "untuned_ns": 8154}]},
 {"checksum": 3134434357, "problem": "linear 64x256, nvfp4, group 16, symmetric, bf16, channel scale", "environment": "Intel(R) Xeon(R) Processor, 1 thread, AVX2, kernels 1", "ranges": [
  {"first": 2, "last": 2, "tactic": "AVX2 dot 2", "ns": 8277, "untuned_ns": 8277}]},
 {"checksum": 3265944943, "problem": "linear 64x256, w4a16, group 128, symmetric, bf16", "environment": "Intel(R) Xeon(R) Processor, 1 thread, AVX2, kernels 1", "ranges": [
  {"first": 2, "last": 2, "tactic": "AVX2 dot 2", "ns": 3806, "untuned_ns": 3806}]},
 {"checksum": 2543356370, "problem": "linear 64x256, w4a8, group 64, zero points, static, f16, pre-scale in f16, order of 256, bias", "environment": "Intel(R) Xeon(R) Processor, 1 thread, AVX2, kernels 1", "ranges": [
  {"first": 2, "last": 2, "tactic": "AVX2 dot 2", "ns": 9632, "untuned_ns": 9632}]},
 {"checksum": 1556674312, "problem": "linear 64x256, w8a16, group 128, offsets, bf16, plain, portable, batch-invariant", "environment": "Intel(R) Xeon(R) Processor, 1 thread, AVX2, kernels 1", "ranges": [
  {"first": 2, "last": 2, "tactic": "portable block 4", "ns": 13597, "untuned_ns": 13597}]}]}
)";
constexpr const char* its_environment = "Intel(R) Xeon(R) Processor, 1 thread, AVX2, kernels 1";

LayerSpec layer_of(const Scheme& scheme) {
  return {.scheme = scheme, .outputs = 64, .inputs = 256};
}

/// The entries differ in their times.
std::int64_t saved_ns(const LayerSpec& spec, const LinearOptions& options = {}) {
  const TuningCache cache = TuningCache::from_bytes(cache_0_1);
  const Choices choices =
      TuningStore::of(cache).find(describe_problem(spec, options), [] { return its_environment; });
  return choices.contains(2) ? choices.at(2).ns : 0;
}

TEST(ReleasedCache, IsReadWhole) {
  testing::Warnings warnings;
  EXPECT_EQ(TuningStore::of(TuningCache::from_bytes(cache_0_1)).entries().size(), 7);
  EXPECT_THAT(warnings.take(), ::testing::IsEmpty());
}

TEST(ReleasedCache, ServesTheLayersThatItWasMadeFor) {
  EXPECT_EQ(saved_ns(layer_of(Scheme::parse("bf16"))), 5379);
  EXPECT_EQ(saved_ns(layer_of(Scheme::parse("w4a16"))), 3806);
  EXPECT_EQ(saved_ns(layer_of(Scheme::parse("fp8"))), 9017);
  EXPECT_EQ(
      saved_ns(layer_of({WeightType::fp8, 128, ZeroKind::symmetric, InputRounding::fp8_per_group, 128})),
      8154);
  EXPECT_EQ(saved_ns(layer_of({WeightType::int8, 128, ZeroKind::offset}),
                     {.dependent_launch = false, .portable = true, .batch_invariant = true}),
            13597);

  LayerSpec nvfp4 = layer_of(Scheme::parse("nvfp4"));
  nvfp4.has_channel_scale = true;
  EXPECT_EQ(saved_ns(nvfp4), 8277);

  LayerSpec with_parts = layer_of({WeightType::int4, 64, ZeroKind::point, InputRounding::fp8_static});
  with_parts.activation_dtype = with_parts.pre_scale_dtype = DType::f16;
  with_parts.has_pre_scale = with_parts.has_bias = true;
  with_parts.order_length = 256;
  EXPECT_EQ(saved_ns(with_parts), 9632);
}

}  // namespace
}  // namespace garfish::detail
