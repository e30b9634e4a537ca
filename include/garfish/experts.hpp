#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "garfish/device.hpp"
#include "garfish/expert_weights.hpp"
#include "garfish/export.h"
#include "garfish/linear.hpp"
#include "garfish/matrix.hpp"
#include "garfish/norm.hpp"

namespace garfish {

namespace detail {
class Executor;
struct ExpertsCall;
class ExpertsPipeline;
struct ExpertsPlan;
class ExpertsTrial;
}  // namespace detail

/// All that decides the packed buffer of a layer of experts, and what a call does with it.
struct GARFISH_API ExpertsSpec {
  Mixture mixture;
  LayerSpec up;
  LayerSpec down;

  /// Reads the first expert.
  static ExpertsSpec of(const ExpertWeights& weights, DType activation_dtype);

  /// Bytes of one expert. They lie in the packed buffer in order, with no gaps.
  [[nodiscard]] std::size_t expert_size() const;
  /// Bytes in the packed buffer.
  [[nodiscard]] std::size_t packed_size() const;
  /// H.
  [[nodiscard]] constexpr std::int64_t hidden_size() const { return up.inputs; }
  /// I.
  [[nodiscard]] constexpr std::int64_t intermediate_size() const { return down.inputs; }
  /// For people, such as "8 experts, top 2, of w4a16 g128 256x512 for bf16, gated, and ...".
  [[nodiscard]] std::string description() const;

  friend constexpr bool operator==(const ExpertsSpec&, const ExpertsSpec&) = default;
};

/// Packs the expert with this index into its place in `packed`, the buffer of the whole layer. Otherwise it
/// is as `pack` of a layer. Throws, naming the difference, unless the expert is as the spec says.
GARFISH_API void pack(const Expert& expert, const ExpertsSpec& spec, std::int32_t index,
                      std::span<std::byte> packed, Device device, Stream stream = nullptr);

/// What a router has chosen for each of M tokens. Both are [M,top_k] on the layer's device, with any strides.
struct Routing {
  /// Of int32 or int64, in any order, and perhaps repeated. One that is not among the layer's experts adds
  /// nothing, whatever its weight.
  ConstMatrix ids;
  ConstMatrix weights;  ///< Of f32, f16 or bf16.
};

/// Each is as in `ForwardOptions`. A shared expert's output can be the `residual`.
struct ExpertsForwardOptions {
  ConstMatrix residual = {};
  RmsNorm next_norm = {};
  Matrix normed = {};
};

/// A mixture of experts packed for one device. It is immutable and cheap to copy, and any number of threads
/// and streams may use it at once. Members with no comment are as those of `Linear`.
class GARFISH_API Experts {
 public:
  /// Packs the experts, from any device, into memory of its own, and waits for that.
  Experts(const ExpertWeights& weights, DType activation_dtype, Device device,
          const LinearOptions& options = {});
  Experts(const ExpertsSpec& spec, std::span<const std::byte> packed, Device device,
          const LinearOptions& options = {});
  Experts(const ExpertsSpec& spec, Device device, const LinearOptions& options = {});

  /// Gives each row of y [M,H] the weighted sum of its token's experts, applied to its row of x [M,H], in
  /// stream order. The host never reads the routing, so a captured call serves any.
  ///
  /// x has the activation type, and any strides. y has that type or is f32, has contiguous rows, and may be
  /// x. The workspace may hold anything, and serves one stream at a time. The call allocates nothing, locks
  /// nothing and waits for nothing.
  void forward(const ConstMatrix& x, const Routing& routing, const Matrix& y, std::span<std::byte> workspace,
               Stream stream = nullptr, const ExpertsForwardOptions& options = {}) const;

  [[nodiscard]] std::size_t workspace_size(std::int64_t max_tokens) const;

  [[nodiscard]] const ExpertsSpec& spec() const;
  [[nodiscard]] Device device() const;

  /// Unpacks the expert with this index, as `Linear::weights` does.
  [[nodiscard]] Expert expert(std::int32_t index, Stream stream = nullptr) const;

  /// Experts have no `settled`: which weights a call reads depends on the routing, and so on the work before
  /// it.
  [[nodiscard]] Experts with_buffer(std::span<const std::byte> packed) const;

  [[nodiscard]] Tactic tactic(std::int64_t tokens) const;
  [[nodiscard]] bool is_tuned(std::int64_t tokens) const;
  [[nodiscard]] std::vector<Tactic> tactics(std::int64_t tokens) const;
  [[nodiscard]] Experts with_tactic(const Tactic& tactic) const;

 private:
  friend class Communicator;
  friend class detail::ExpertsTrial;

  [[nodiscard]] const std::byte* packed() const;
  [[nodiscard]] const detail::Executor& executor(std::int64_t tokens) const;
  [[nodiscard]] detail::ExpertsPipeline pipeline(std::int64_t tokens) const;
  /// Checks the arguments.
  [[nodiscard]] detail::ExpertsCall call_of(const ConstMatrix& x, const Routing& routing, const Matrix& y,
                                            std::span<std::byte> workspace, Stream stream,
                                            const ExpertsForwardOptions& options) const;

  std::shared_ptr<const detail::ExpertsPlan> plan_;
  std::shared_ptr<const void> owner_;
  const std::byte* packed_ = nullptr;
  const detail::Executor* forced_ = nullptr;
};

}  // namespace garfish
