#include "terminal.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "garfish/error.hpp"

namespace garfish::cli {
namespace {

constexpr const char* erase_line = "\r\033[K";

}  // namespace

void print_line(std::string_view line) {
  if (std::puts(printable(line).c_str()) < 0 || std::fflush(stdout) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
  }
}

void complain(std::string_view message) {
  std::fprintf(stderr, "garfish: %s\n", printable(message).c_str());
}

std::string describe(Device device) {
  return fmt::format("{} ({})", device.name(), device.description());
}

void announce(Device device) {
  say("Device: {}", describe(device));
}

void mention_skipped(const std::vector<std::string>& layers) {
  if (layers.empty()) return;
  say("Skipped {} that cannot be read and need not be, such as {}; see garfish inspect",
      counted(layers.size(), "layer"), layers.front());
}

std::string describe_bytes(std::int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (size >= 1e9) return fmt::format("{:.2f} GB", size / 1e9);
  return size >= 1e6 ? fmt::format("{:.1f} MB", size / 1e6) : fmt::format("{:.1f} kB", size / 1e3);
}

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string count_layers(std::size_t quantized, std::size_t dense, std::size_t of_experts) {
  const std::string linear = fmt::format("{}{} {}", counted(quantized, "quantized layer"),
                                         of_experts > 0 ? "," : " and", counted(dense, "dense layer"));
  return of_experts > 0 ? fmt::format("{} and {} of experts", linear, counted(of_experts, "layer")) : linear;
}

std::string describe_shape(const ExpertsSpec& spec) {
  return fmt::format("{}, top {}, H {}, I {}", counted(spec.mixture.experts, "expert"), spec.mixture.top_k,
                     spec.hidden_size(), spec.intermediate_size());
}

std::string describe_schemes(const Scheme& up, const Scheme& down) {
  return up == down ? up.description() : fmt::format("{}, down {}", up.description(), down.description());
}

void Table::print() const {
  std::vector<std::size_t> widths(alignments_.size());
  for (const auto& row : rows_) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths.at(column) = std::max(widths.at(column), row[column].size());
    }
  }
  for (const auto& row : rows_) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      line += alignments_[column] == '<' ? fmt::format("{:<{}}  ", row[column], widths[column])
                                         : fmt::format("{:>{}}  ", row[column], widths[column]);
    }
    print_line(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

Progress::~Progress() {
  if (needs_erasing_) std::fputs(erase_line, stderr);
}

void Progress::show(std::string_view step, std::size_t done, std::size_t total) {
  needs_erasing_ = isatty(STDERR_FILENO) != 0;
  const std::string line = fmt::format("[{}/{}] {}", done + 1, total, printable(step));
  // A line that wrapped could not be erased.
  std::fputs((needs_erasing_ ? fmt::format("{}{:.79}", erase_line, line) : line + "\n").c_str(), stderr);
}

}  // namespace garfish::cli
