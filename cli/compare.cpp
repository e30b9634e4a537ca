#include "host.hpp"
#include "terminal.hpp"

namespace garfish::cli {

void execute(const CompareCommand& command, Device device, const Host& host) {
  announce(device);
  const Comparison result = host.compare(command, device);
  say("Text: {} of {}", counted(result.tokens, "token"),
      command.text_file.value_or("the dense model's own writing"));
  say("KL divergence: {:.4g}", result.kl_divergence);
  say("Perplexity: {:.3f} -> {:.3f} ({:+.2f}%)", result.dense_perplexity, result.quantized_perplexity,
      100 * (result.quantized_perplexity / result.dense_perplexity - 1));
  say("Top-1 agreement: {:.2f}%", 100 * result.top1_agreement);
}

}  // namespace garfish::cli
