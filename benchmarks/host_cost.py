"""Times what an eager call of one row costs the host, for `garfish.torch.Linear` and for `nn.Linear`."""

import argparse
import statistics
import time

import torch

import garfish.torch

ROUNDS = 50
CALLS = 200  # So few that the host never waits for the GPU to take more work.


def microseconds_a_call(layer: torch.nn.Module, x: torch.Tensor) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        y = layer(x)
    seconds = time.perf_counter() - start
    y.cpu()
    return seconds / CALLS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", type=int, default=4096, help="N and K")
    arguments = parser.parse_args()
    size, device = arguments.size, arguments.device

    dense = torch.nn.Linear(size, size, bias=False, device=device, dtype=torch.bfloat16)
    layers = (dense, garfish.torch.Linear.from_linear(dense, "w4a16"))
    x = torch.randn(1, 1, size, device=device, dtype=torch.bfloat16)
    with torch.no_grad():
        rounds = [[microseconds_a_call(layer, x) for layer in layers] for _ in range(ROUNDS)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"The host's time for a call: nn.Linear {theirs:.1f} us, garfish.torch.Linear {ours:.1f} us")


if __name__ == "__main__":
    main()
