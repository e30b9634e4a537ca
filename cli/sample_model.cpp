#include "commands.hpp"
#include "terminal.hpp"

namespace garfish::cli {

void execute(const SampleModelCommand& command, Device /*device*/) {
  SampleModelOptions options = command.options;
  options.if_exists = command.output.if_exists();
  write_sample_model(command.output.path, options);
  say("Wrote a Llama model with random weights, hidden size {} and {} to {}", options.hidden_size,
      counted(options.blocks, "block"), command.output.path);
}

}  // namespace garfish::cli
