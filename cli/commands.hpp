#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "garfish/device.hpp"
#include "garfish/matrix.hpp"
#include "garfish/model.hpp"
#include "garfish/quantize.hpp"
#include "garfish/scheme.hpp"
#include "garfish/tensor_file.hpp"

// Each command is its arguments and a function that throws on failure.

namespace garfish::cli {

struct Output {
  std::string path;
  bool force = false;

  [[nodiscard]] IfExists if_exists() const { return force ? IfExists::replace : IfExists::fail; }
};

struct SchemeChoice {
  std::optional<std::string> name;
  std::optional<std::int32_t> group_size;

  /// `usual`, changed as the arguments ask.
  [[nodiscard]] Scheme applied_to(Scheme usual) const {
    if (name) usual.weight_type = Scheme::parse(*name).weight_type;
    usual.group_size = group_size.value_or(usual.group_size);
    return usual;
  }
};

struct QuantizeCommand {
  std::string model;
  Output output;
  SchemeChoice scheme;
  QuantizeMethod method = QuantizeModelOptions().method;
  bool symmetric = false;
  std::vector<std::string> include;
  std::vector<std::string> skip;
};
void execute(const QuantizeCommand& command, Device device);

struct RunCommand {
  std::string checkpoint;
  std::string input;
  Output output;
  std::optional<DType> dtype;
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
  std::string checkpoint;
  std::vector<std::int64_t> tokens;
  std::optional<DType> dtype;
  bool portable = false;
  bool all_tactics = false;
};
void execute(const VerifyCommand& command, Device device);

struct BenchCommand {
  std::optional<std::string> model;
  std::vector<std::string> shapes;
  std::vector<std::int64_t> tokens;
  SchemeChoice scheme;
  DType dtype = DType::bf16;
  int tactics = 1;
  bool portable = false;
  bool json = false;
};
void execute(const BenchCommand& command, Device device);

struct SampleModelCommand {
  Output output;
  SampleModelOptions options;
};
void execute(const SampleModelCommand& command, Device device);

}  // namespace garfish::cli
