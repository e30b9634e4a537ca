#include "terminal.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

namespace garfish::cli {
namespace {

constexpr const char* erase_line = "\r\033[K";

/// Escapes the control characters of ASCII, and those of Unicode that UTF-8 spells as C2 80 to C2 9F.
std::string printable(std::string_view text) {
  std::string result;
  for (std::size_t index = 0; index < text.size(); ++index) {
    const auto byte = static_cast<unsigned char>(text[index]);
    if (byte < 0x20 || byte == 0x7F) {
      result += fmt::format("\\x{:02x}", byte);
    } else if (byte == 0xC2 && index + 1 < text.size() && (text[index + 1] & 0xE0) == 0x80) {
      result += fmt::format("\\u{:04x}", static_cast<unsigned char>(text[++index]));
    } else {
      result += text[index];
    }
  }
  return result;
}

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

std::string describe(const Scheme& scheme) {
  std::string text = scheme.name();
  if (scheme.is_dense() || scheme.dtype() == DType::e2m1) return text;
  const bool is_whole_row = scheme.group_size == Scheme::whole_row;
  if (scheme.group_outputs == 1) {
    text += is_whole_row ? " row" : fmt::format(" g{}", scheme.group_size);
  } else if (scheme.group_outputs == Scheme::all_outputs && is_whole_row) {
    text += " tensor";
  } else {
    const auto side = [](std::int32_t size) { return size == 0 ? "all" : std::to_string(size); };
    text += fmt::format(" {}x{}", side(scheme.group_outputs), side(scheme.group_size));
  }
  if (scheme.zero_kind != ZeroKind::symmetric)
    text += scheme.zero_kind == ZeroKind::point ? " zp" : " offset";
  if (scheme.input_rounding == InputRounding::fp8_static) text += " x-static";
  if (scheme.input_rounding == InputRounding::fp8_per_group) text += " x-g128";
  if (scheme.input_rounding == InputRounding::fp8_per_group_pow2) text += " x-g128-pow2";
  return text;
}

std::string describe_bytes(std::int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (size >= 1e9) return fmt::format("{:.2f} GB", size / 1e9);
  return size >= 1e6 ? fmt::format("{:.1f} MB", size / 1e6) : fmt::format("{:.1f} kB", size / 1e3);
}

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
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
