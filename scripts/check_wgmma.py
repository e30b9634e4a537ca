"""Fails if a kernel writes a register that an unfinished `wgmma` takes its weights from.

ptxas does not guard those registers, and such a kernel is wrong only now and then. This finds the fault in
the machine code, along every path, with no GPU.
"""

import argparse
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?(\S+) ?(.*?) ?;")
WRITES_NO_REGISTER = ("ST", "BAR", "R2UR", "R2P", "WARPSYNC")

Registers = frozenset[int]


class Instruction(NamedTuple):
    address: str
    predicate: str
    operation: str
    operands: str

    def written(self) -> Registers:
        target = re.match(r"(?:U?P\w+, )?R(\d+)", self.operands)
        if target is None or self.operation.startswith(WRITES_NO_REGISTER):
            return frozenset()
        if re.search(r"\.128|M88\.4", self.operation):
            return run_of(target[1], 4)
        return run_of(target[1], 2 if re.search(r"\.64|WIDE|M88\.2|CS2R", self.operation) else 1)


def run_of(first: str, count: int) -> Registers:
    return frozenset(range(int(first), int(first) + count))


def in_flight_after(instruction: Instruction, groups: tuple[Registers, ...]) -> tuple[Registers, ...]:
    """The operands of each unfinished group of products. The last group is the one not yet committed."""
    if instruction.operation == "WARPGROUP.DEPBAR.LE":
        return groups[-1 - int(instruction.operands.split()[-1], 16) :]
    if "GMMA" not in instruction.operation:
        return groups
    weights = re.match(r"R\w+, R(\d+)", instruction.operands)
    groups = (*groups[:-1], groups[-1] | (run_of(weights[1], 4) if weights else frozenset()))
    return (*groups[-7:], frozenset()) if "gsb0" in instruction.operands else groups


def hazards(kernel: str) -> set[Instruction]:
    code = [Instruction(*parts) for parts in INSTRUCTION.findall(kernel)]
    index_of = {int(instruction.address, 16): index for index, instruction in enumerate(code)}
    found = set()
    seen = set()
    pending: list[tuple[int, tuple[Registers, ...]]] = [(0, (frozenset(),))]
    while pending:
        index, groups = state = pending.pop()
        if state in seen or index == len(code):
            continue
        seen.add(state)
        instruction = code[index]
        if any(instruction.written() & group for group in groups):
            found.add(instruction)
        groups = in_flight_after(instruction, groups)
        if instruction.operation.startswith("BRA"):
            pending.append((index_of[int(instruction.operands.split()[-1], 16)], groups))
        if (
            instruction.predicate
            or "," in instruction.operands
            or instruction.operation not in ("BRA", "EXIT")
        ):
            pending.append((index + 1, groups))
    return found


def disassemble(library: Path) -> str:
    tools = importlib.metadata.distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin")
    command = [f"{tools}/cuobjdump", "--dump-sass", "--gpu-architecture=sm_90a", str(library)]
    return subprocess.check_output(command, text=True, env=os.environ | {"NVDISASM_PATH": str(tools)})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    kernels = [
        code for code in disassemble(parser.parse_args().library).split("Function : ") if "GMMA" in code
    ]
    faults = [
        (kernel.split()[0], instruction) for kernel in kernels for instruction in sorted(hazards(kernel))
    ]
    for name, instruction in faults:
        print(name, *instruction)
    print(f"{len(faults)} writes to operands in flight, in {len(kernels)} kernels with wgmma")
    return 1 if faults or not kernels else 0


if __name__ == "__main__":
    sys.exit(main())
