#include "garfish/communicator.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <bit>
#include <cstring>

#include "calls.hpp"
#include "interpreter.hpp"

namespace garfish::python {
namespace {

using PythonGather = nb::typed<nb::callable, std::vector<nb::bytes>(nb::bytes own, double timeout_seconds)>;

[[noreturn]] void fail_to_gather(const std::string& reason) {
  throw Error(ErrorCode::communication, "the group's all_gather " + reason);
}

std::vector<nb::bytes> gather_in_python(const SharedCallable& gather, std::span<const std::byte> own,
                                        double timeout_seconds) {
  try {
    const nb::object messages = gather(nb::make_tuple(nb::bytes(own.data(), own.size()), timeout_seconds));
    return nb::cast<std::vector<nb::bytes>>(messages);
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_Exception))
      fail_to_gather(std::string("raised ") + nb::repr(error.value()).c_str());
    keep_interrupt(std::current_exception());
    throw Error(ErrorCode::interrupted, "the group's all_gather was interrupted");
  } catch (const nb::cast_error&) {
    fail_to_gather("must return a sequence of bytes objects");
  }
}

void construct_group(Group* self, int rank, int ranks, const PythonGather& callable) {
  const auto all_gather = [gather = SharedCallable(callable)](std::span<const std::byte> own,
                                                              std::span<std::byte> all, double timeout) {
    const nb::gil_scoped_acquire locked;
    const std::vector<nb::bytes> messages = gather_in_python(gather, own, timeout);
    if (messages.size() * own.size() != all.size()) fail_to_gather("must return one message for each rank");
    for (std::size_t index = 0; index < messages.size(); ++index) {
      if (messages[index].size() != own.size()) fail_to_gather("returned messages of different sizes");
      std::memcpy(all.subspan(index * own.size()).data(), messages[index].data(), own.size());
    }
  };
  new (self) Group(Group::joined_by(all_gather, rank, ranks));
}

void construct(Communicator* self, const Group& group, const std::string& device, std::int64_t max_tokens,
               std::int64_t max_outputs, double timeout_seconds, double setup_timeout_seconds,
               int multiprocessors, bool peer_memory, std::optional<std::int64_t> one_shot_tokens) {
  new (self) Communicator(group, Device::parse(device), max_tokens, max_outputs,
                          {.timeout_seconds = timeout_seconds,
                           .setup_timeout_seconds = setup_timeout_seconds,
                           .multiprocessors = multiprocessors,
                           .peer_memory = peer_memory,
                           .one_shot_tokens = one_shot_tokens});
}

nb::object all_reduce(const Communicator& communicator, const ArrayLike& x, const OptionalArray& out,
                      std::uintptr_t stream_handle) {
  auto* const stream = std::bit_cast<Stream>(stream_handle);
  const Borrowed input("x", x, Access::read, stream);
  const Output output("out", out, input.matrix().dtype, input.shape_with(input.matrix().columns),
                      communicator.device(), stream);
  {
    const nb::gil_scoped_release unlocked;
    communicator.all_reduce(input.matrix(), output.matrix(), stream);
    if (!out) communicator.wait(stream);
  }
  return output.to_python();
}

std::string_view transport_of(const Communicator& communicator) {
  static constexpr auto names =
      std::to_array<std::string_view>({"none", "all_gather", "peer_memory", "multicast", "nccl"});
  return names.at(static_cast<std::size_t>(communicator.transport()));
}

void bind_group(nb::module_& module) {
  nb::class_<Group>(module, "Group", "The ranks that share a layer, as one of them sees it.")
      .def("__init__", &construct_group, "rank"_a, "ranks"_a, "all_gather"_a,
           "`all_gather(own, timeout_seconds)` returns every rank's `own`, in the order of the ranks. It\n"
           "should raise if that takes longer than the time-out.")
      .def_static("in_directory", &Group::in_directory, "folder"_a, "rank"_a, "ranks"_a, WithoutGil(),
                  nb::sig("def in_directory(folder: str | os.PathLike[str], rank: int, ranks: int) -> Group"),
                  "Ranks that meet through files in a folder, which is made if need be. It serves one group\n"
                  "at a time, and other users must not be able to write to it.")
      .def_static("of_threads", &Group::of_threads, "ranks"_a,
                  "Every rank of a group whose members are threads of this process.")
      .def_ro("rank", &Group::rank, "This one's number, from 0.")
      .def_ro("ranks", &Group::ranks, "How many there are.");
}

}  // namespace

void bind_communicator(nb::module_& module) {
  bind_group(module);
  const CommunicatorOptions defaults;
  nb::class_<Communicator>(
      module, "Communicator",
      "Sums results over the ranks of a group. Every rank makes the same calls, with the same shapes and\n"
      "types, in the same order and one at a time, and finishes them before it lets go of this object.")
      .def(
          "__init__", &construct, "group"_a, "device"_a, "max_tokens"_a, "max_outputs"_a, nb::kw_only(),
          "timeout_seconds"_a = defaults.timeout_seconds,
          "setup_timeout_seconds"_a = defaults.setup_timeout_seconds,
          "multiprocessors"_a = defaults.multiprocessors, "peer_memory"_a = defaults.peer_memory,
          "one_shot_tokens"_a = nb::none(), WithoutGil(),
          "Every rank calls this, with the same limits on the rows and columns of a result. It fails on all\n"
          "if it does on any. `multiprocessors` are those that this rank can count on; 0 is all. If any\n"
          "rank clears `peer_memory`, GPUs use NCCL. Over peer memory, calls with up to `one_shot_tokens`\n"
          "rows take one shot, and others two.")
      .def("forward", &multiply, "layer"_a, GARFISH_MULTIPLY_ARGUMENTS("def forward(self, layer: Linear, "),
           "The sum of every rank's `layer(x, ...)`. The layers are shards along the inputs, so only that\n"
           "of rank 0 may have a bias. Each rank passes its copy of a `residual`, which is added once.")
      .def("forward", &mix, "layer"_a, GARFISH_MIX_ARGUMENTS("def forward(self, layer: Experts, "),
           "The same for shards of experts, along either axis. Every rank passes the same x and routing.")
      .def("all_reduce", &all_reduce, "x"_a, nb::kw_only(), "out"_a = nb::none(), "stream"_a = 0,
           nb::sig("def all_reduce(self, x: garfish._protocols.SupportsDLPack, *, "
                   "out: garfish._protocols.SupportsDLPack | None = None, stream: int = 0) -> typing.Any"),
           "The sum of every rank's x, which is f16 or bf16 with contiguous rows. Given `out`, which may be\n"
           "x, a call to a GPU only enqueues work; otherwise it allocates an Array and waits.")
      .def(
          "check", &Communicator::check, WithoutGil(),
          "Raises if a call that has run met a time-out, or ranks that disagree. Such a call leaves NaN for\n"
          "the sums that it lacks, and all later ones raise too. This does not wait.")
      .def_prop_ro("rank", &Communicator::rank, "This one's number in the group, from 0.")
      .def_prop_ro("ranks", &Communicator::ranks, "How many the group has.")
      .def_prop_ro(
          "device", [](const Communicator& communicator) { return communicator.device().name(); },
          "cpu or cuda:INDEX.")
      .def_prop_ro("transport", &transport_of, "none for one rank, all_gather on CPUs, peer_memory or nccl.")
      .def_prop_ro("description", &Communicator::description,
                   "The transport in words, with the reason for passing over any faster one.");
}

}  // namespace garfish::python
