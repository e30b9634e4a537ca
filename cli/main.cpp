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

void run_program(int count, const char* const* values) {
  const std::optional<Arguments> arguments = parse_arguments(count, values);
  if (!arguments) return;
  set_warning_handler([](std::string_view message) { complain("warning: " + std::string(message)); });
  set_cpu_threads(arguments->threads);
  const Device device = arguments->device ? Device::parse(*arguments->device) : Device::preferred();
  std::visit([device](const auto& command) { execute(command, device); }, arguments->command);
}

}  // namespace
}  // namespace garfish::cli

int main(int count, char** values) {
  namespace cli = garfish::cli;
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file sizes then gives an error, as a full disk does.
  try {
    cli::run_program(count, values);
    return 0;
  } catch (const cli::UsageError& error) {
    cli::complain(std::string(error.what()) + "; see --help");
    return cli::usage_status;
  } catch (const std::bad_alloc&) {
    cli::complain("out of memory");
  } catch (const std::exception& error) {
    cli::complain(error.what());
  }
  return cli::failure_status;
}
