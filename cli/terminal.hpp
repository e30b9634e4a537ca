#pragma once

#include <fmt/format.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "garfish/device.hpp"
#include "garfish/experts.hpp"
#include "garfish/scheme.hpp"

// Results go to standard output; progress and errors go to standard error.

namespace garfish::cli {

/// Arguments that make no sense, whatever the files hold.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Prints a line at once. Control characters are escaped, so text from a file cannot act on the terminal.
void print_line(std::string_view line);

template <class... Values>
void say(fmt::format_string<Values...> format, Values&&... values) {
  print_line(fmt::format(format, std::forward<Values>(values)...));
}

/// Prints "garfish: MESSAGE" as one line of standard error.
void complain(std::string_view message);

/// "cuda:0 (NVIDIA H100 80GB HBM3)". Throws if the device is unusable.
std::string describe(Device device);
/// Prints which device is in use. Throws if it is unusable.
void announce(Device device);
/// For a command that would seem to cover every layer: prints a line if there are some that it skips.
void mention_skipped(const std::vector<std::string>& layers);
/// "12.3 MB", in powers of 1000.
std::string describe_bytes(std::int64_t bytes);
/// "1 layer" or "2 layers".
std::string counted(std::size_t count, std::string_view noun);
/// "2 quantized layers and 1 dense layer", and then the layers of experts if there are any.
std::string count_layers(std::size_t quantized, std::size_t dense, std::size_t of_experts);
/// "128 experts, top 8, H 2048, I 768".
std::string describe_shape(const ExpertsSpec& spec);
/// That of both projections of an expert, or of each if they differ.
std::string describe_schemes(const Scheme& up, const Scheme& down);

/// Rows of text in aligned columns.
class Table {
 public:
  /// `alignments` has '<' or '>' for each column.
  Table(std::string_view alignments, std::vector<std::string> headings)
      : alignments_(alignments), rows_{std::move(headings)} {}

  void add(std::vector<std::string> cells) { rows_.push_back(std::move(cells)); }
  void print() const;

 private:
  std::string alignments_;
  std::vector<std::vector<std::string>> rows_;
};

/// Shows which step is running: on one line that is erased afterwards if standard error is a terminal, and
/// otherwise on a line for each step.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress(Progress&&) = delete;
  Progress& operator=(const Progress&) = delete;
  Progress& operator=(Progress&&) = delete;
  ~Progress();

  void show(std::string_view step, std::size_t done, std::size_t total);

 private:
  bool needs_erasing_ = false;
};

}  // namespace garfish::cli
