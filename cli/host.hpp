#pragma once

#include <cstdint>
#include <string>

#include "commands.hpp"

namespace garfish::cli {

struct Comparison {
  std::int64_t tokens = 0;  ///< Those that were predicted.
  double kl_divergence = 0;
  double dense_perplexity = 0;
  double quantized_perplexity = 0;
  double top1_agreement = 0;
};

/// What the command leaves to the process that runs it, since it takes Python's libraries. The Python package
/// overrides all of this. The plain program can only say what to install.
class Host {
 public:
  Host() = default;
  Host(const Host&) = delete;
  Host(Host&&) = delete;
  Host& operator=(const Host&) = delete;
  Host& operator=(Host&&) = delete;
  virtual ~Host() = default;

  /// The path of a model that is named by its path, or by its name on the Hugging Face hub.
  [[nodiscard]] virtual std::string find_model(const std::string& name) const;
  /// Comes before the two below, and before any download. 0 threads leaves the choice to PyTorch.
  virtual void start_torch(int threads) const;
  /// Writes layers, and does not commit.
  virtual void calibrate(ModelWriter& writer, const QuantizeCommand& command, Device device) const;
  [[nodiscard]] virtual Comparison compare(const CompareCommand& command, Device device) const;
};

}  // namespace garfish::cli
