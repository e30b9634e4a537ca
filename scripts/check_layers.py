"""Checks that the given C, C++ and CUDA files include only what their layer may.

The names are relative to the checkout. docs/architecture.md describes the layers.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PUBLIC = "include"

# A layer may include itself, the layers that it names, and whatever those may. Each names only layers that
# stand before it, so there is no cycle. A file belongs to the innermost folder or file that is listed.
LAYERS = {
    PUBLIC: [],
    "src/core": [PUBLIC],
    "src/files": ["src/core"],
    "src/formats": ["src/core"],
    "src/weights": ["src/formats"],
    "src/quantizer": ["src/weights"],
    "src/reference": ["src/weights"],
    "src/checkpoint": ["src/weights", "src/files"],
    "src/backend": ["src/quantizer", "src/reference"],
    "src/tuning": ["src/backend", "src/files"],
    "src/cpu": ["src/backend"],
    "src/cuda/ptx": ["src/core"],
    "src/cuda/all_reduce/exchange.hpp": ["src/formats"],
    "src/cuda/all_reduce/exchange.cuh": ["src/cuda/all_reduce/exchange.hpp", "src/cuda/ptx"],
    "src/cuda/kernels": ["src/cuda/all_reduce/exchange.cuh", "src/weights"],
    "src/cuda": ["src/cuda/kernels", "src/tuning"],
    "src/devices": ["src/cpu", "src/cuda"],
    "src/transforms": ["src/devices"],
    "src/layer": ["src/devices"],
    "src/parallel": ["src/layer"],
    "src/diagnostics": ["src/parallel", "src/transforms"],
    "src/model": ["src/transforms", "src/checkpoint"],
    "src/c": ["src/weights"],
    "cli": [PUBLIC],
    "python": [PUBLIC],
    "integrations/mpi": [PUBLIC],
    "integrations/paddle": [PUBLIC],
    "integrations/tensorrt": [PUBLIC],
    "examples": ["integrations/mpi"],
}
UNRESTRICTED = ("tests", "benchmarks")
INCLUDE_PATH = ("include", "src", "integrations/mpi/include", "integrations/tensorrt/include")


def reach_of_layers() -> dict[str, set[str]]:
    reach: dict[str, set[str]] = {}
    for layer, below in LAYERS.items():
        reach[layer] = {layer}.union(*(reach[each] for each in below))
    return reach


def layer_of(file: Path) -> str | None:
    return next((str(place) for place in (file, *file.parents) if str(place) in LAYERS), None)


def find_header(name: str, includer: Path) -> Path | None:
    """None for the headers of other projects."""
    for folder in (includer.parent, *INCLUDE_PATH):
        header = (CHECKOUT / folder / name).resolve()
        if header.is_file() and header.is_relative_to(CHECKOUT):
            return header.relative_to(CHECKOUT)
    return None


def faults_in(file: Path, reach: dict[str, set[str]]) -> Iterator[str]:
    layer = layer_of(file)
    if layer is None:
        yield f"{file}: is in no layer; add its folder to {Path(__file__).name}"
        return
    for number, line in enumerate((CHECKOUT / file).read_text().splitlines(), 1):
        directive = re.match(r'\s*#\s*include\s*["<]([^">]+)', line)
        if directive is None:
            continue
        name = directive[1]
        if header := find_header(name, file):
            if layer_of(header) not in reach[layer]:
                yield f"{file}:{number}: {layer} may not include {header}"
        elif layer == PUBLIC and not re.fullmatch(r"[a-z_]+|std\w+\.h", name):
            yield f"{file}:{number}: a public header may not include {name}, which is not standard"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    files = [file for file in parser.parse_args().files if file.parts[0] not in UNRESTRICTED]
    reach = reach_of_layers()
    faults = [fault for file in files for fault in faults_in(file, reach)]
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
