#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <vector>

#include "diagnostics/trial.hpp"
#include "garfish/communicator.hpp"
#include "parallel/meeting.hpp"
#include "support/tensor.hpp"

namespace garfish::testing {

enum class RankStream {
  own,
  /// Up to eight partitions' default streams each have one of the GPU's queues. Other streams may share one,
  /// where a rank's work can be stuck behind a kernel that waits for it.
  of_partition,
};

/// One rank of a test.
class Rank {
 public:
  /// The test talks through `side_group`, since a failed communicator may leave its own out of step.
  Rank(Group group, const Group& side_group, Device device, RankStream stream = RankStream::own);

  [[nodiscard]] int index() const { return group_.rank; }
  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] Device device() const { return device_; }

  /// Its time-out is short enough that a defect cannot hang the tests.
  [[nodiscard]] Communicator connect(std::int64_t max_tokens, std::int64_t max_outputs,
                                     const CommunicatorOptions& options = {.timeout_seconds = 20}) const;

  /// Enqueues work while no rank does anything else, such as freeing memory, which waits for the whole GPU.
  /// It returns when all ranks have finished.
  void together(const std::function<void(Stream)>& enqueue) const;

  void wait_for_all() const { meeting_.wait_for_all(); }

  /// What a communicator should make of every rank's part, worked out on the host.
  [[nodiscard]] std::vector<float> sum_of(const ConstMatrix& part) const;

 private:
  Group group_;
  Device device_;
  detail::Meeting meeting_;
  std::shared_ptr<CUstream_st> stream_;
};

/// Runs `body` on threads, which on a GPU each have a partition of it, or a GPU of their own.
void on_ranks(Device device, int ranks, const std::function<void(const Rank&)>& body);

/// A rank's call of its shard, and the sum that all ranks' calls should give.
struct ShardCall {
  /// Checks the rank's own part against the reference.
  ShardCall(const Rank& rank, const Weights& shard, Linear shard_layer, std::int64_t tokens,
            bool rounded_input = false);

  void enqueue(const Communicator& communicator, const Matrix& y, Stream stream) const;

  Linear layer;
  detail::Trial trial;
  Buffer workspace;
  Tensor alpha;
  ForwardOptions options;
  std::vector<float> expected;
};

/// A layer of each type of operand, with a bias.
std::vector<LayerSpec> operand_types(std::int64_t outputs, std::int64_t inputs);

bool is_all_nan(const ConstMatrix& matrix);

}  // namespace garfish::testing
