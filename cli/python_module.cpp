// The command as the module garfish._program, so that the one which pip installs is the same code.

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "program.hpp"

namespace garfish::cli {
namespace {

namespace nb = nanobind;
/// Arguments cross as paths, which need not be UTF-8.
using Path = std::filesystem::path;

/// Calls the functions of the same names in a Python module.
class PythonHost final : public Host {
 public:
  explicit PythonHost(nb::handle module) : module_(module) {}

  [[nodiscard]] std::string find_model(const std::string& name) const override {
    const nb::gil_scoped_acquire locked;
    return nb::cast<Path>(call("find_model", nb::bytes(name.data(), name.size())));
  }

  void start_torch(int threads) const override {
    const nb::gil_scoped_acquire locked;
    call("start_torch", threads);
  }

  void calibrate(ModelWriter& writer, const QuantizeCommand& command, Device device) const override {
    const nb::gil_scoped_acquire locked;
    const std::optional<Path> text_file(command.text_file);
    call("calibrate", nb::cast(writer, nb::rv_policy::reference), Path(command.model), text_file,
         device.name());
  }

  [[nodiscard]] Comparison compare(const CompareCommand& command, Device device) const override {
    const nb::gil_scoped_acquire locked;
    const std::optional<Path> text_file(command.text_file);
    const nb::object result = call("compare", Path(command.dense), Path(command.quantized), text_file,
                                   command.windows, device.name());
    return {.tokens = nb::cast<std::int64_t>(result.attr("tokens")),
            .kl_divergence = nb::cast<double>(result.attr("kl_divergence")),
            .dense_perplexity = nb::cast<double>(result.attr("dense_perplexity")),
            .quantized_perplexity = nb::cast<double>(result.attr("quantized_perplexity")),
            .top1_agreement = nb::cast<double>(result.attr("top1_agreement"))};
  }

 private:
  /// The command reports an error in one line, without Python's traceback.
  template <class... Arguments>
  nb::object call(const char* function, Arguments&&... arguments) const {
    try {
      return module_.attr(function)(std::forward<Arguments>(arguments)...);
    } catch (const nb::python_error& error) {
      throw std::runtime_error(nb::cast<nb::bytes>(module_.attr("describe")(error.value())).c_str());
    }
  }

  nb::handle module_;
};

int run(const std::vector<nb::bytes>& arguments, nb::handle host) {
  std::vector<const char*> values(arguments.size());
  std::ranges::transform(arguments, values.begin(), &nb::bytes::c_str);
  const nb::gil_scoped_release unlocked;
  return run_program(static_cast<int>(values.size()), values.data(), PythonHost(host));
}

}  // namespace
}  // namespace garfish::cli

NB_MODULE(_program, module) {
  module.def(
      "run", &garfish::cli::run, nanobind::arg("arguments"), nanobind::arg("host"),
      "Runs the command with these arguments, of which the first is its name. Returns its exit status.");
}
