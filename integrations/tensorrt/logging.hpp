#pragma once

#include <NvInferRuntime.h>

#include <atomic>
#include <cstdio>
#include <exception>
#include <string>
#include <string_view>
#include <type_traits>

namespace garfish::tensorrt {

using Severity = nvinfer1::ILogger::Severity;

inline std::atomic<nvinfer1::ILoggerFinder*> logger_finder = nullptr;

inline void log(Severity severity, const std::string& message) {
  nvinfer1::ILoggerFinder* finder = logger_finder;
  if (nvinfer1::ILogger* logger = finder != nullptr ? finder->findLogger() : nullptr) {
    logger->log(severity, message.c_str());
  } else if (severity == Severity::kERROR) {
    // An application can make a plugin before it has a logger, and must still learn why that failed.
    std::fprintf(stderr, "%s\n", message.c_str());
  }
}

inline void warn(std::string_view message) {
  log(Severity::kWARNING, "Garfish: " + std::string(message));
}

/// Turns an exception into an entry in the log and the result `failure`.
template <class Action, class Result = std::invoke_result_t<Action>>
Result guarded(const std::string& label, std::type_identity_t<Result> failure,
               const Action& action) noexcept {
  try {
    return action();
  } catch (const std::exception& error) {
    try {
      log(Severity::kERROR, label + ": " + error.what());
    } catch (const std::exception&) {
      std::fputs("Garfish: a plugin failed, and there is no memory to say why\n", stderr);
    }
    return failure;
  }
}

}  // namespace garfish::tensorrt
