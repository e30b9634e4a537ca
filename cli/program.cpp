#include "program.hpp"

#include <concepts>
#include <csignal>
#include <exception>
#include <new>

#include "arguments.hpp"
#include "garfish/error.hpp"
#include "terminal.hpp"

namespace garfish::cli {
namespace {

constexpr int failure_status = 1;
constexpr int usage_status = 2;

template <class Specific>
constexpr bool takes_host = requires(Specific command, Host host) { execute(command, Device(), host); };

/// Puts the path of each model in the place of its name on the hub. No other argument is looked up there.
template <class Specific>
void find_models(Specific& command, const Host& host) {
  const auto find = [&](std::string& model) { model = host.find_model(model); };
  if constexpr (std::same_as<Specific, QuantizeCommand>) {
    find(command.model);
  } else if constexpr (std::same_as<Specific, CompareCommand>) {
    find(command.dense);
    find(command.quantized);
  } else if constexpr (std::same_as<Specific, DequantizeCommand>) {
    find(command.checkpoint);
  } else if constexpr (requires { command.checkpoint; }) {
    find(command.checkpoint.path);
  } else if constexpr (requires { command.layers; }) {
    // Without an owner, a name is one of the command's own models, or a mistyped one.
    if (command.layers.model && command.layers.model->find('/') != std::string::npos)
      find(*command.layers.model);
  }
}

bool needs_torch(const Command& command) {
  const auto* quantize = std::get_if<QuantizeCommand>(&command);
  return std::holds_alternative<CompareCommand>(command) || (quantize != nullptr && quantize->calibrates);
}

void run(Arguments& arguments, const Host& host) {
  set_warning_handler([](std::string_view message) { complain("warning: " + std::string(message)); });
  set_cpu_threads(arguments.threads);
  const Device device = arguments.device ? Device::parse(*arguments.device) : Device::preferred();
  if (needs_torch(arguments.command)) host.start_torch(arguments.threads);
  std::visit(
      [&]<class Specific>(Specific& command) {
        find_models(command, host);
        if constexpr (takes_host<Specific>) {
          execute(command, device, host);
        } else {
          execute(command, device);
        }
      },
      arguments.command);
}

}  // namespace

int run_program(int count, const char* const* values, const Host& host) {
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file sizes then gives an error, as a full disk does.
  try {
    if (std::optional<Arguments> arguments = parse_arguments(count, values)) run(*arguments, host);
    return 0;
  } catch (const UsageError& error) {
    complain(std::string(error.what()) + "; see --help");
    return usage_status;
  } catch (const std::bad_alloc&) {
    complain("out of memory");
  } catch (const std::exception& error) {
    complain(error.what());
  }
  return failure_status;
}

}  // namespace garfish::cli
