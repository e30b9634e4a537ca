"""Runs clang-tidy on the given sources, with the flags that a configured build folder has for each.

Unlike LLVM's run-clang-tidy, this also reads files that the build compiles with nvcc.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EXTRA_FLAGS = (
    # Warnings are the real compiler's business, and clang's differ.
    "-w",
    # With its usual 225000 steps for each function, the analyzer takes longer than all other checks.
    *("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=20000"),
)

NOT_FOR_CUDA = (
    "-misc-const-correctness",  # Would have the outputs of inline assembly declared const.
    "-bugprone-branch-clone",  # Takes any two lines of inline assembly for the same.
    "-bugprone-dynamic-static-initializers",  # Takes shared memory for such a variable.
)


def cuda_flags(nvcc_command: list[str], stubs: Path) -> list[str]:
    """Clang's flags for Hopper's pass over a CUDA file, which parses the host functions too."""
    nvcc = next(Path(word) for word in nvcc_command if Path(word).name == "nvcc")
    toolkit = nvcc.resolve().parent.parent
    return [
        *("-xcuda", "-std=c++20", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-nocudalib"),
        *(f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl", f"-idirafter{stubs}"),
        # Clang takes a CUDA that it does not know for one with the launch calls of CUDA 9.
        *("-Xclang", "-target-sdk-version=12.5"),
        *(word for word in nvcc_command if word.startswith(("-D", "-I"))),
    ]


def write_stubs(folder: Path) -> None:
    """Clang includes these in every CUDA file. CUDA 13 dropped the first; the second is cuRAND's."""
    for name in ("texture_fetch_functions.h", "curand_mtgp32_kernel.h"):
        (folder / name).touch()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("build", type=Path)
    parser.add_argument("sources", type=Path, nargs="+")
    arguments = parser.parse_args()
    database = json.loads((arguments.build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): shlex.split(entry["command"]) for entry in database}

    def passes(source: Path, stubs: Path) -> bool:
        command = commands.get(source.resolve())
        if command is None:
            print(f"{source}: skipped, since {arguments.build} does not compile it", flush=True)
            return True
        flags = [f"-p={arguments.build}"]
        if source.suffix == ".cu":
            flags = [f"--checks={','.join(NOT_FOR_CUDA)}", "--", *cuda_flags(command, stubs)]
        tidy = ["clang-tidy-22", "--quiet", *(f"--extra-arg={flag}" for flag in EXTRA_FLAGS), str(source)]
        result = subprocess.run([*tidy, *flags], capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout or result.stderr, end="", flush=True)
        return result.returncode == 0

    with tempfile.TemporaryDirectory() as stubs, ThreadPoolExecutor(arguments.jobs) as pool:
        write_stubs(Path(stubs))
        results = list(pool.map(lambda source: passes(source, Path(stubs)), arguments.sources))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
