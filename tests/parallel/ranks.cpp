#include "parallel/ranks.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "parallel/placement.hpp"
#include "support/layers.hpp"

#if GARFISH_WITH_CUDA
#include "cuda/runtime.hpp"
#endif

namespace garfish::testing {

Rank::Rank(Group group, const Group& side_group, Device device, [[maybe_unused]] RankStream stream)
    : group_(std::move(group)), device_(device), meeting_(side_group, 120) {
#if GARFISH_WITH_CUDA
  if (!device.is_cuda() || stream != RankStream::own) return;
  const detail::gpu::DeviceScope scope(device.index());
  stream_ = detail::gpu::make_stream();
#endif
}

Communicator Rank::connect(std::int64_t max_tokens, std::int64_t max_outputs,
                           const CommunicatorOptions& options) const {
  return {group_, device_, max_tokens, max_outputs, options};
}

void Rank::together(const std::function<void(Stream)>& enqueue) const {
  synchronize(device_);
  meeting_.wait_for_all();
  enqueue(stream_.get());
  synchronize(device_, stream_.get());
  meeting_.wait_for_all();
}

std::vector<float> Rank::sum_of(const ConstMatrix& part) const {
  std::vector<float> sums = values_of(part);
  std::vector<float> parts(sums.size() * group_.ranks);
  meeting_.gather(std::as_bytes(std::span(sums)), std::as_writable_bytes(std::span(parts)));
  for (std::size_t index = 0; index < sums.size(); ++index) {
    float sum = parts[index];
    for (int rank = 1; rank < group_.ranks; ++rank) sum += parts[rank * sums.size() + index];
    sums[index] = part.dtype == DType::f16 ? detail::Half::from(sum).to_float()
                                           : detail::BFloat16::from(sum).to_float();
  }
  return sums;
}

void on_ranks(Device device, int ranks, const std::function<void(const Rank&)>& body) {
  const std::vector<Group> groups = Group::of_threads(ranks);
  detail::Placement(device, ranks).run([&](const Group& side, Device own) {
    body(Rank(groups[side.rank], side, own, RankStream::of_partition));
  });
}

ShardCall::ShardCall(const Rank& rank, const Weights& shard, Linear shard_layer, std::int64_t tokens,
                     bool rounded_input)
    : layer(std::move(shard_layer)),
      trial(shard, layer.spec().activation_dtype, rank.device(), tokens, detail::Effort::quick,
            rounded_input),
      workspace(poisoned_buffer(layer.workspace_size(tokens), rank.device())),
      alpha(DType::f32, 1, 1, constant(1 / static_cast<float>(2 + rank.index())), rank.device()),
      options{.input_scales = trial.input_scales()} {
  layer.forward(trial.x(), trial.y(), workspace.bytes(), nullptr, options);
  EXPECT_TRUE(passed(trial.judge())) << layer.spec().description() << ", " << tokens << " rows";
  // Every rank has an alpha of its own, and every other one gives it by pointer.
  if (rank.index() % 2 == 0) {
    options.alpha = values_of(alpha.view()).front();
  } else {
    options.device_alpha = static_cast<const float*>(alpha.view().data);
  }
  layer.forward(trial.x(), trial.y(), workspace.bytes(), nullptr, options);
  expected = rank.sum_of(trial.y());
}

void ShardCall::enqueue(const Communicator& communicator, const Matrix& y, Stream stream) const {
  communicator.forward(layer, trial.x(), y, workspace.bytes(), stream, options);
}

std::vector<LayerSpec> operand_types(std::int64_t outputs, std::int64_t inputs) {
  const Scheme static_fp8{WeightType::fp8, Scheme::whole_row, ZeroKind::symmetric, InputRounding::fp8_static,
                          Scheme::all_outputs};
  return {{Scheme::parse("w4a16"), outputs, inputs, DType::bf16, DType::bf16, false, true},
          {Scheme::parse("w8a16"), outputs, inputs, DType::f16, DType::f16, true, true},
          {Scheme::parse("w4a8"), outputs, inputs, DType::bf16, DType::bf16, false, true},
          {Scheme::parse("f16"), outputs, inputs, DType::f16, DType::f16, false, true},
          {Scheme::parse("bf16"), outputs, inputs, DType::bf16, DType::bf16, false, true},
          {static_fp8, outputs, inputs, DType::bf16, DType::f32, false, true},
          {Scheme::parse("nvfp4"), outputs, inputs, DType::bf16, DType::e4m3, false, true}};
}

bool is_all_nan(const ConstMatrix& matrix) {
  return std::ranges::all_of(values_of(matrix), [](float value) { return std::isnan(value); });
}

}  // namespace garfish::testing
