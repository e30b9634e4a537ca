#!/usr/bin/env python3
"""Prints the KL divergence that each way to quantize leaves, as `garfish compare` finds it on each text.

The rows that name AWQ or GPTQ need llmcompressor.
"""

import argparse
import multiprocessing
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fast_weights import round_weights

import garfish.torch
from garfish import Scheme

OWN_TEXT = "w4a16, own text"
PEERS = ("AWQ", "GPTQ", "AWQ and GPTQ")
# Each that rounds activations follows one with the same kind of weights that does not.
CALIBRATED: dict[str, Scheme | str] = {
    "w4a16": "w4a16",
    "w4a16 symmetric": Scheme("w4a16"),
    "w4a8": "w4a8",
    "w4a8-fast": "w4a8",  # `round_weights` then makes the difference.
    "nvfp4a16": "nvfp4a16",
    "nvfp4": "nvfp4",
    "mxfp4a16": "mxfp4a16",
    "fp8a16": "fp8a16",
    "fp8": "fp8",
    "fp8 static": Scheme("fp8", input_rounding="fp8_static"),
}
WITHOUT_DATA: dict[str, dict[str, Any]] = {
    **{
        f"{name}, no data": {"scheme": CALIBRATED[name]}
        for name in ("w4a16", "w4a16 symmetric", "w4a8", "w4a8-fast", "nvfp4a16", "mxfp4a16")
    },
    "w4a16, minmax": {"method": "minmax"},
    "w4a16, absmax": {"method": "absmax"},
    "w8a16, no data": {"scheme": "w8a16"},
}
ROWS = (*PEERS, OWN_TEXT, *CALIBRATED, *WITHOUT_DATA)


class Case(NamedTuple):
    model: Path
    row: str


def measure(calibration: Path, texts: list[Path], windows: int, case: Case) -> str:
    with tempfile.TemporaryDirectory() as work:
        output = Path(work, "model")
        quantize = partial(garfish.torch.quantize_model, case.model, output, progress=False)
        if case.row in PEERS:
            import peer_quantizers

            peer_quantizers.quantize(case.row, case.model, calibration, output)
        elif case.row in CALIBRATED:
            quantize(CALIBRATED[case.row], calibrate=calibration)
        else:
            quantize(**WITHOUT_DATA.get(case.row, {"calibrate": True}))
        if case.row.startswith("w4a8-fast"):
            exact, output = output, Path(work, "rounded")
            round_weights(exact, output)
        compare = partial(garfish.torch.compare, case.model, output, windows=windows, progress=False)
        cells = (f"{compare(text_file=text).kl_divergence:12.4f}" for text in texts)
        return f"{case.model.name:<26}{case.row:<26}{''.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="folders of dense models")
    parser.add_argument("--calibration", type=Path, required=True, help="the text that calibrates, in UTF-8")
    parser.add_argument("--texts", nargs="+", type=Path, required=True, help="those that are judged")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument(
        "--windows", type=int, default=6, help="how many of 1024 tokens to judge of each text"
    )
    parser.add_argument("--jobs", type=int, default=1, help="how many rows to work on at once")
    arguments = parser.parse_args()
    print(" " * 52 + "".join(f"{text.stem:>12}" for text in arguments.texts), flush=True)
    cases = [Case(model, row) for row in arguments.rows for model in arguments.models]
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        measure_case = partial(measure, arguments.calibration, arguments.texts, arguments.windows)
        for line in pool.imap_unordered(measure_case, cases):
            print(line, flush=True)


if __name__ == "__main__":
    main()
