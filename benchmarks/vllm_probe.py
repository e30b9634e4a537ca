"""Methods that vllm_serving.py adds to a worker of vLLM, to time it from inside."""

import statistics
import time
from typing import Any

import torch


class Probe:
    model_runner: Any
    graph_ms: float | None

    def attach_probe(self) -> None:
        execute, replay = self.model_runner.execute_model, torch.cuda.CUDAGraph.replay
        self.steps: list[tuple[float, int]] = []

        def logged_execute(schedule: Any, *arguments: object, **options: object) -> object:  # noqa: ANN401
            requests, tokens = len(schedule.num_scheduled_tokens), schedule.total_num_scheduled_tokens
            self.steps.append((time.perf_counter(), requests if requests == tokens else 0))
            return execute(schedule, *arguments, **options)

        def timed_replay(graph: torch.cuda.CUDAGraph) -> None:
            replay(graph)
            if len(self.steps) == self.timed_step:
                events = [torch.cuda.Event(enable_timing=True) for _ in range(31)]
                for event in events:
                    replay(graph)
                    event.record()
                torch.cuda.synchronize()
                self.graph_ms = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))

        self.model_runner.execute_model, torch.cuda.CUDAGraph.replay = logged_execute, timed_replay
        self.start_run(None)

    def start_run(self, timed_step: int | None) -> None:
        """The graph of that step will also be replayed alone, which shows it without the host's work."""
        self.steps, self.timed_step, self.graph_ms = [], timed_step, None

    def step_ms(self, batch: int) -> float:
        """The mean interval between the steps in which the whole batch decoded, but for four at each end."""
        times = [start for start, decoding in self.steps if decoding == batch][4:-4]
        return 1000 * (times[-1] - times[0]) / (len(times) - 1)

    def timed_graph_ms(self) -> float | None:
        return self.graph_ms

    def loading_costs(self) -> dict[str, float]:
        return {"weights_gb": self.model_runner.model_memory_usage / 1e9}
