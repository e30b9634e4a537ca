#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "garfish/checkpoint.hpp"
#include "garfish/device.hpp"
#include "garfish/error.hpp"
#include "garfish/linear.hpp"
#include "garfish/matrix.hpp"
#include "garfish/model.hpp"
#include "garfish/quantize.hpp"
#include "garfish/scheme.hpp"
#include "garfish/tensor_file.hpp"
#include "scheme_choice.hpp"

// Each command is its arguments and a function that throws on failure.

namespace garfish::cli {

class Host;

struct Output {
  std::string path;
  bool force = false;

  [[nodiscard]] IfExists if_exists() const { return force ? IfExists::replace : IfExists::fail; }
};

struct CheckpointChoice {
  std::string path;
  CheckpointOptions options;

  /// Refuses a dense model, unless it has experts.
  [[nodiscard]] Checkpoint open() const {
    Checkpoint checkpoint = Checkpoint::open(path, options);
    if (checkpoint.layers().empty() && checkpoint.expert_layers().empty())
      throw Error(ErrorCode::unsupported, "'" + path + "' is not quantized; quantize it first");
    return checkpoint;
  }
};

struct OptionsChoice {
  LinearOptions given;
  std::optional<std::string> cache_file;

  /// Reads the cache file, if one is named.
  [[nodiscard]] LinearOptions resolved() const {
    LinearOptions options = given;
    if (cache_file) options.cache = TuningCache::open(*cache_file);
    return options;
  }
};

struct WorkloadChoice {
  std::optional<std::string> model;
  CheckpointOptions checkpoint_options;
  std::vector<std::string> shapes;
  SchemeChoice scheme;
  std::optional<DType> dtype;
  bool has_bias = false;
  bool has_pre_scale = false;
  bool has_input_order = false;
};

/// The activations that a checkpoint's layer gets unless the arguments say otherwise.
inline DType usual_dtype(const Weights& weights) {
  if (weights.scheme.is_dense()) return weights.codes.dtype;
  return weights.scales.dtype == DType::f16 ? DType::f16 : DType::bf16;
}

inline DType usual_dtype(const Expert& expert) {
  return usual_dtype(expert.down.scheme.is_dense() ? expert.down : expert.up);
}

struct QuantizeCommand {
  std::string model;
  Output output;
  SchemeChoice scheme;
  QuantizeMethod method = QuantizeModelOptions().method;
  std::vector<std::string> include;
  std::vector<std::string> skip;
  bool calibrates = false;
  std::optional<std::string> text_file;  ///< Without one, the model writes its own text.
};
void execute(const QuantizeCommand& command, Device device, const Host& host);

struct CompareCommand {
  std::string dense;
  std::string quantized;
  std::optional<std::string> text_file;
  std::optional<int> windows;
};
void execute(const CompareCommand& command, Device device, const Host& host);

struct InspectCommand {
  CheckpointChoice checkpoint;
  bool json = false;
};
void execute(const InspectCommand& command, Device device);

struct RunCommand {
  CheckpointChoice checkpoint;
  std::string input;
  Output output;
  std::optional<DType> dtype;
  OptionsChoice options;
};
void execute(const RunCommand& command, Device device);

struct DequantizeCommand {
  std::string checkpoint;
  Output output;
  DType dtype = DType::f32;
};
void execute(const DequantizeCommand& command, Device device);

struct InfoCommand {};
void execute(const InfoCommand& command, Device device);

struct VerifyCommand {
  CheckpointChoice checkpoint;
  std::vector<std::int64_t> tokens;
  std::optional<DType> dtype;
  OptionsChoice options;
  bool all_tactics = false;
  int ranks = 1;
};
void execute(const VerifyCommand& command, Device device);

enum class Calls : std::uint8_t { plain, chained };

struct BenchCommand {
  WorkloadChoice layers;
  std::vector<std::int64_t> tokens;
  OptionsChoice options;
  std::optional<Calls> only;
  std::optional<int> ranks;
  bool rounded_input = false;
  bool skewed_routing = false;
  bool untuned = false;
  bool json = false;
};
void execute(const BenchCommand& command, Device device);
void bench_ranks(const BenchCommand& command, int ranks, const std::vector<std::int64_t>& tokens,
                 Device device);

struct TuneCommand {
  WorkloadChoice layers;
  OptionsChoice options;
  std::optional<std::int64_t> max_tokens;
  std::vector<std::int64_t> tokens;
  std::optional<double> budget_seconds;
  bool retune = false;
  bool verbose = false;
};
void execute(const TuneCommand& command, Device device);

struct SampleModelCommand {
  Output output;
  SampleModelOptions options;
};
void execute(const SampleModelCommand& command, Device device);

}  // namespace garfish::cli
