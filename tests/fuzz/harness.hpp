// What the fuzzers share. Each is a program that defines `fuzz`.
#pragma once

#include <filesystem>
#include <string_view>

namespace garfish::fuzzing {

/// Gives one input to a parser. It may throw an `Error`, which must be one line and not `internal`.
void fuzz(std::string_view input);

/// Ends the program, so that libFuzzer keeps the input.
void expect(bool holds, std::string_view claim);

/// An empty folder, until the next call.
const std::filesystem::path& fresh_folder();

}  // namespace garfish::fuzzing
