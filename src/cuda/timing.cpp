#include "cuda/timing.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "cuda/runtime.hpp"

namespace garfish::detail::gpu {
namespace {

using OwnedGraph = Owned<cudaGraph_t, cudaGraphDestroy>;
using OwnedExecutable = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

OwnedExecutable capture(const TimedCall& call, std::int64_t calls, cudaStream_t stream) {
  cudaGraph_t captured = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "start capturing");
  try {
    for (std::int64_t index = 0; index < calls; ++index) call(index, stream);
  } catch (...) {
    cudaStreamEndCapture(stream, &captured);
    const OwnedGraph discarded(captured);
    throw;
  }
  check(cudaStreamEndCapture(stream, &captured), "finish capturing");
  const OwnedGraph graph(captured);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph.get()), "instantiate a graph");
  return OwnedExecutable(executable);
}

OwnedEvent record_event(cudaStream_t stream) {
  cudaEvent_t created = nullptr;
  check(cudaEventCreate(&created), "create an event");
  OwnedEvent event(created);
  check(cudaEventRecord(event.get(), stream), "record an event");
  return event;
}

/// One replay warms up, and the timed ones are enqueued right behind it, so that none waits for the host.
template <std::size_t Replays>
double median_replay_us(const OwnedExecutable& graph, cudaStream_t stream) {
  std::array<OwnedEvent, Replays + 1> ends;
  for (OwnedEvent& end : ends) {
    check(cudaGraphLaunch(graph.get(), stream), "launch a graph");
    end = record_event(stream);
  }
  check(cudaStreamSynchronize(stream), "replay a graph");
  std::array<float, Replays> milliseconds{};
  for (std::size_t replay = 0; replay < Replays; ++replay) {
    check(cudaEventElapsedTime(&milliseconds[replay], ends[replay].get(), ends[replay + 1].get()),
          "read an event");
  }
  std::ranges::sort(milliseconds);
  return 1000.0 * milliseconds[Replays / 2];
}

}  // namespace

double time_in_graph(const TimedCall& call, std::int64_t period, Effort effort) {
  const OwnedStream stream = make_stream();
  if (effort == Effort::quick)
    return median_replay_us<3>(capture(call, period, stream.get()), stream.get()) /
           static_cast<double>(period);
  const double period_us = median_replay_us<1>(capture(call, period, stream.get()), stream.get());
  const std::int64_t calls = period * static_cast<std::int64_t>(std::ceil(shortest_replay_us / period_us));
  return median_replay_us<5>(capture(call, calls, stream.get()), stream.get()) / static_cast<double>(calls);
}

double time_together_in_graph(const TimedCall& call, std::int64_t calls, const std::function<void()>& meet) {
  const OwnedExecutable graph = capture(call, calls, make_stream().get());
  // Use the default stream. Other streams of different partitions may share a hardware queue, where one rank
  // would be stuck behind another that is waiting for it.
  Stream default_stream = nullptr;
  check(cudaGraphUpload(graph.get(), default_stream), "upload a graph");
  meet();
  const double us = median_replay_us<5>(graph, default_stream) / static_cast<double>(calls);
  meet();
  return us;
}

}  // namespace garfish::detail::gpu
