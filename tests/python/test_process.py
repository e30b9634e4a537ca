"""Ctrl-C, and the end of the process, while a thread is inside the library."""

import signal
import subprocess
import sys
import time

import pytest

START = """
import signal, threading, time, garfish, numpy as np
signal.signal(signal.SIGINT, signal.default_int_handler)
x = np.ones((4, 512), "f2")
def connect(group): return garfish.Communicator(group, "cpu", 4, 512)
"""
TWO_RANKS = """
groups, others = garfish.Group.of_threads(2), []
threading.Thread(target=lambda: others.append(connect(groups[1])), daemon=True).start()
communicator = connect(groups[0])
"""
OVER_GLOO = """
import torch.distributed as dist, garfish.torch
store, others = dist.HashStore(), []
threading.Thread(target=lambda: others.append(dist.ProcessGroupGloo(store, 1, 2)), daemon=True).start()
group = dist.ProcessGroupGloo(store, 0, 2)
import torch
work = group.allgather([[torch.zeros(1), torch.zeros(1)]], [torch.zeros(1)])
"""
WAITS = {
    "directory": ("", "connect(garfish.Group.in_directory('group', 0, 2))"),
    "threads": ("groups = garfish.Group.of_threads(2)", "connect(groups[0])"),
    "callback": ("", "connect(garfish.Group(0, 2, lambda own, seconds: time.sleep(seconds)))"),
    "sum": (TWO_RANKS, "communicator.all_reduce(x)"),
    "gloo": (OVER_GLOO, "garfish.torch._parallel._wait(work, 300)"),
}


@pytest.mark.parametrize("kind", WAITS)
def test_ctrl_c_ends_a_wait_for_another_rank(kind, tmp_path, monkeypatch):
    if kind == "gloo":
        pytest.importorskip("torch")
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    preparation, wait = WAITS[kind]
    report = "except KeyboardInterrupt: print('interrupted', flush=True)"
    program = f"{START}{preparation}\ntry: print(flush=True); {wait}\n{report}\nimport os; os._exit(0)"
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline() == b"\n"
            time.sleep(0.3)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[0] == b"interrupted\n"  # The rank itself would wait longer.
        finally:
            child.kill()


@pytest.mark.parametrize(
    "work",
    [
        "layer(x)",
        "garfish.quantize(x)",
        "connect(groups[0])",
        "connect(garfish.Group(0, 2, lambda own, seconds: [time.sleep(0.001) for _ in range(10**6)]))",
    ],
)
def test_the_process_ends_while_a_daemon_thread_works(work):
    program = f"""{START}
layer = garfish.Linear(garfish.quantize(np.ones((512, 512), "f2")), "f16")
groups = garfish.Group.of_threads(2)
def serve():
    while True: {work}
threading.Thread(target=serve, daemon=True).start()
class SlowToEnd:
    def __del__(self, sleep=time.sleep): sleep(0.1)
slow = SlowToEnd()
time.sleep(0.2)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
