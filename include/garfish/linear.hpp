#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "garfish/activation.hpp"
#include "garfish/device.hpp"
#include "garfish/export.h"
#include "garfish/matrix.hpp"
#include "garfish/norm.hpp"
#include "garfish/scheme.hpp"
#include "garfish/tuning_cache.hpp"
#include "garfish/weights.hpp"

namespace garfish {

namespace detail {
struct Call;
class Executor;
struct LayerPlan;
}  // namespace detail

/// All that decides the size and arrangement of a layer's packed buffer.
struct GARFISH_API LayerSpec {
  Scheme scheme;
  std::int64_t outputs = 0;
  std::int64_t inputs = 0;
  /// The type of y and of an unrounded x: f16 or bf16, or that of dense weights.
  DType activation_dtype = DType::bf16;
  DType scale_dtype = DType::bf16;  ///< Of `Weights::scales`, where there are any.
  bool has_pre_scale = false;
  bool has_bias = false;
  bool has_channel_scale = false;
  DType pre_scale_dtype = DType::f32;  ///< The type of any pre-scale. That of the activations is fastest.
  std::int64_t order_length = 0;       ///< Of `Weights::input_order`, or 0.
  /// `Weights::gate`. The packed bytes depend on whether there is one, but not on its formula.
  std::optional<Gate> gate = {};

  static LayerSpec of(const Weights& weights, DType activation_dtype);

  /// Bytes in the packed buffer.
  [[nodiscard]] std::size_t packed_size() const;
  /// N, or N/2 if the layer is gated.
  [[nodiscard]] constexpr std::int64_t y_columns() const { return gate ? outputs / 2 : outputs; }
  /// For people, such as "w4a16 g128 4096x4096 for bf16, bias".
  [[nodiscard]] std::string description() const;

  friend constexpr bool operator==(const LayerSpec&, const LayerSpec&) = default;
};

/// Packs `weights` into `packed`: at least `LayerSpec::packed_size()` bytes on `device`, aligned to 16.
/// If the weights are on that device too, this only enqueues work and can be captured in a graph; otherwise
/// it copies them there and waits. The packed bytes mean nothing to another version of Garfish.
GARFISH_API void pack(const Weights& weights, DType activation_dtype, std::span<std::byte> packed,
                      Device device, Stream stream = nullptr);

/// One way to run a layer: a kernel with its tile and its split of the inputs, or a cuBLASLt algorithm.
class Tactic {
 public:
  /// Words for people; their form may change in any version.
  [[nodiscard]] const std::string& name() const { return name_; }

  friend bool operator==(const Tactic&, const Tactic&) = default;

 private:
  friend class Experts;
  friend class Linear;
  explicit Tactic(std::string name) : name_(std::move(name)) {}

  std::string name_;
};

struct LinearOptions {
  /// From Hopper on, lets a call start while the kernel before it on the stream is finishing (programmatic
  /// dependent launch, or PDL).
  bool dependent_launch = true;
  /// Uses the code that serves any GPU or CPU, even where there is faster code for this one.
  bool portable = false;
  /// Gives a row the same bits in a batch of any size, at any place in it, whatever the cache holds.
  bool batch_invariant = false;
  /// Bytes of the workspace that cuBLASLt may use in a dense or fp8 layer. NVIDIA recommends the default for
  /// Hopper.
  std::size_t cublas_workspace_size = std::size_t{32} << 20;
  /// Where the layer looks, once, for tactics that `tune` has found.
  TuningCache cache = {};
};

struct ForwardOptions {
  float alpha = 1.0F;  ///< Multiplies the product, but not the bias.
  /// Takes the place of `alpha` unless it is null. It is on the layer's device, and read in stream order.
  const float* device_alpha = nullptr;
  /// For an x that is e4m3 or e2m1, being rounded already as the scheme says: [M,1] of f32 per token,
  /// [M,ceil(K/128)] of f32 per group, or [M,ceil(K/16)] of e4m3 for NVFP4. Static FP8 has none.
  ConstMatrix input_scales = {};
  /// NVFP4's `input_scales` lie in tiles of 128 rows by 4 columns, as Blackwell takes them, whatever their
  /// strides say.
  bool swizzled_scales = false;

  /// The layer multiplies the norm of x, which must not come rounded.
  RmsNorm norm = {};
  /// [M,K] of x's type. It is added to x before `norm`, and needs that and `input_sum`.
  ConstMatrix input_residual = {};
  /// Gets x + `input_residual`, and may be either of them.
  Matrix input_sum = {};

  /// Applied to each output after the bias. A gated layer has its own.
  Activation activation = Activation::none;
  /// A gated layer leaves its gate out. y is then [M,N], with the gate's outputs before the up projection's.
  bool ungated = false;
  /// Of y's shape and type. It is added last, and may be y itself. With a row stride of 0 it is a bias.
  ConstMatrix residual = {};

  /// Gives `normed` the norm of y, for the layer that follows.
  RmsNorm next_norm = {};
  Matrix normed = {};
};

/// A layer packed for one device. It is immutable and cheap to copy, and any number of threads and streams
/// may use it at once.
class GARFISH_API Linear {
 public:
  /// Packs `weights`, from any device, into memory of its own, and waits for that. Weights on a GPU must be
  /// complete, or be written on the default stream.
  Linear(const Weights& weights, DType activation_dtype, Device device, const LinearOptions& options = {});

  /// A layer over a buffer of the caller's, which `pack` fills before or after this call. The layer is not
  /// settled: it reads the buffer in stream order, so that it can be packed again between calls.
  Linear(const LayerSpec& spec, std::span<const std::byte> packed, Device device,
         const LinearOptions& options = {});

  /// A layer that has its tactics and no weights. `with_buffer` makes runnable layers from it, as many as
  /// needed.
  Linear(const LayerSpec& spec, Device device, const LinearOptions& options = {});

  /// Computes y = alpha * (x * pre_scale) * transpose(W) + bias, in stream order, for x [M,K] and y [M,N].
  /// A gated layer's y is [M,N/2]. y has the activation type, or is f32.
  /// x may have any strides, and the other matrices any row stride. What the call writes must not overlap
  /// anything else, the workspace included, except as `ForwardOptions` allows.
  /// If the scheme rounds activations and there is no pre-scale or input order, x may come rounded.
  /// The workspace may hold anything, and serves one stream at a time. Garfish itself allocates nothing,
  /// locks nothing and waits for nothing; cuBLASLt may, where a tactic uses it.
  void forward(const ConstMatrix& x, const Matrix& y, std::span<std::byte> workspace, Stream stream = nullptr,
               const ForwardOptions& options = {}) const;

  /// Bytes of workspace that are enough for every call with up to `max_tokens` rows.
  [[nodiscard]] std::size_t workspace_size(std::int64_t max_tokens) const;

  [[nodiscard]] const LayerSpec& spec() const;
  [[nodiscard]] Device device() const;

  /// Unpacks the weights on the layer's device, and waits. Values are as they were given (docs/numerics.md);
  /// integer codes come unsigned, and the channel scale and a quantized layer's bias as f32.
  [[nodiscard]] Weights weights(Stream stream = nullptr) const;

  /// This layer over another buffer packed for the same spec, not settled. Allocates nothing.
  [[nodiscard]] Linear with_buffer(std::span<const std::byte> packed) const;

  /// This layer with the caller's promise that its packing has finished and will not be repeated while it is
  /// in use. A settled layer loads weights while the kernel before it is still running.
  [[nodiscard]] Linear settled() const;

  /// The tactic that `forward` uses for this many rows.
  [[nodiscard]] Tactic tactic(std::int64_t tokens) const;
  /// Whether the tuning cache had a result for the range that holds this many rows.
  [[nodiscard]] bool is_tuned(std::int64_t tokens) const;
  /// Every tactic of this layer, the most promising for this many rows first. Each can run any number.
  [[nodiscard]] std::vector<Tactic> tactics(std::int64_t tokens) const;
  /// This layer, using one of its tactics for every number of rows. Its workspace size may differ.
  [[nodiscard]] Linear with_tactic(const Tactic& tactic) const;

 private:
  friend class Communicator;

  [[nodiscard]] const std::byte* packed() const;
  [[nodiscard]] const detail::Executor& executor(std::int64_t tokens) const;
  [[nodiscard]] detail::Call call_of(const ConstMatrix& x, const Matrix& y, Stream stream,
                                     const ForwardOptions& options) const;

  std::shared_ptr<const detail::LayerPlan> plan_;
  std::shared_ptr<const void> owner_;
  const std::byte* packed_ = nullptr;
  const detail::Executor* forced_ = nullptr;
  bool settled_ = false;
};

}  // namespace garfish
