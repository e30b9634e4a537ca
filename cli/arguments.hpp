#pragma once

#include <optional>
#include <string>
#include <variant>

#include "commands.hpp"

namespace garfish::cli {

using Command = std::variant<InfoCommand, QuantizeCommand, CompareCommand, InspectCommand, RunCommand,
                             DequantizeCommand, VerifyCommand, BenchCommand, TuneCommand, SampleModelCommand>;

struct Arguments {
  Command command;
  std::optional<std::string> device;
  int threads = 0;
};

/// Absent if the arguments only asked for help or the version, which has been printed.
std::optional<Arguments> parse_arguments(int count, const char* const* values);

}  // namespace garfish::cli
