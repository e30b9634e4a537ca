#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "garfish/device.hpp"
#include "garfish/experts.hpp"
#include "garfish/export.h"
#include "garfish/group.hpp"
#include "garfish/linear.hpp"
#include "garfish/matrix.hpp"

namespace garfish {

namespace detail {
struct Connection;
}

/// How the ranks' partial results travel between them.
enum class Transport : std::int32_t {
  none = 0,         ///< There is one rank.
  all_gather = 1,   ///< CPU ranks use their group's.
  peer_memory = 2,  ///< Up to 8 ranks on one node write to each other's GPU memory.
  multicast = 3,    ///< The same for few tokens; for many, NVSwitch does the sums.
  nccl = 4,
};

/// Memory of each rank that is bound to one multicast object, as NCCL's windows and PyTorch's symmetric
/// memory are. Nothing else may use it while the communicator exists.
struct MulticastWindow {
  void* local = nullptr;      ///< This rank's memory, aligned to 16 bytes.
  void* multicast = nullptr;  ///< The address that stands for that of all ranks.
  std::size_t size = 0;       ///< At least 6 * max_tokens * (max_outputs + 16 * ranks).
};

struct CommunicatorOptions {
  /// How long a call waits for another rank before the communicator fails.
  double timeout_seconds = 60;
  /// The same for each step of the set-up.
  double setup_timeout_seconds = 300;
  /// The multiprocessors that this rank can count on. 0 is all of the current CUDA context's.
  int multiprocessors = 0;
  /// If any rank clears this, GPUs use NCCL.
  bool peer_memory = true;
  /// Over peer memory, calls with up to this many rows use a one-shot all-reduce, and others a two-shot one.
  /// If it is unset, the choice depends on the bytes and the number of ranks. It must be the same on every
  /// rank.
  std::optional<std::int64_t> one_shot_tokens = {};
  MulticastWindow multicast = {};
};

/// Sums matrices over the ranks of a group. Copies share it, and any number of layers may use it.
///
/// Every rank makes the same calls, with the same shapes and types, in the same order. A rank's calls must
/// not overlap: keep them on one stream, or order the streams. Finish them, and destroy the graphs that hold
/// them, before the last copy is destroyed.
class GARFISH_API Communicator {
 public:
  /// Every rank of the group calls this, with the same limits on the rows and columns of a result. It fails
  /// on all of them if it does on any.
  Communicator(const Group& group, Device device, std::int64_t max_tokens, std::int64_t max_outputs,
               const CommunicatorOptions& options = {});

  /// `layer.forward`, but y gets the sum of all ranks' results, each rounded to its type first. The layers
  /// are shards along the inputs, so only that of rank 0 may have a bias. Their tactics may differ.
  ///
  /// Every rank passes its own copy of a `residual`, which is added once, to the sum. `next_norm` follows
  /// that. `norm`, `activation` and gated layers are refused, since a part of a sum cannot apply them.
  void forward(const Linear& layer, const ConstMatrix& x, const Matrix& y, std::span<std::byte> workspace,
               Stream stream = nullptr, const ForwardOptions& options = {}) const;

  /// The same for experts, which the ranks have divided along either `ExpertAxis`. All pass the same x and
  /// routing.
  void forward(const Experts& layer, const ConstMatrix& x, const Routing& routing, const Matrix& y,
               std::span<std::byte> workspace, Stream stream = nullptr,
               const ExpertsForwardOptions& options = {}) const;

  /// Gives y the sum of all ranks' x, in stream order. Both are f16 or bf16 with contiguous rows, and they
  /// are either the same view or apart.
  void all_reduce(const ConstMatrix& x, const Matrix& y, Stream stream = nullptr) const;

  /// Throws `ErrorCode::communication` if a call that has run met a time-out, or ranks that disagree. Such a
  /// call leaves NaN for the sums that it lacks, and all later ones throw too. This does not wait.
  void check() const;
  /// Waits for the work on `stream`, and then does what `check` does. Unlike `synchronize`, it can be
  /// interrupted (`set_interrupt_check`), which also ends the calls that are waiting on the GPU.
  void wait(Stream stream = nullptr) const;

  [[nodiscard]] int rank() const;
  [[nodiscard]] int ranks() const;
  [[nodiscard]] Device device() const;
  /// The same on every rank.
  [[nodiscard]] Transport transport() const;
  /// The transport in words, with the reason for passing over any faster one.
  [[nodiscard]] const std::string& description() const;

 private:
  std::shared_ptr<const detail::Connection> connection_;
};

}  // namespace garfish

/// What a handle of the C interface points to, so that C and C++ can share a communicator.
struct garfish_communicator {
  garfish::Communicator value;
};
