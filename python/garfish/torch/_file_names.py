"""Finds what a model's files call its layers, by giving stand-ins to transformers' own renaming.

Importing this imports transformers.
"""

import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from garfish.torch._stored_experts import DOWN_NAMES, GATE_NAMES, UP_NAMES

_MATRIX_OF_AN_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.weight")


class Rows(NamedTuple):
    """Consecutive outputs of one of the model's layers."""

    module: str
    begin: int
    end: int


def stored_layers(model: PreTrainedModel, outputs: Mapping[str, int]) -> dict[str, list[Rows]]:
    """The layers that hold these modules' weights in a file, which may join, split or reorder their rows.

    `outputs` has the modules' sizes. Each stand-in has two columns, which tell its module and its row.
    """
    modules = list(outputs)
    stand_ins = {
        f"{module}.weight": torch.stack((torch.full((size,), -1 - index), torch.arange(size)), 1)
        for index, (module, size) in enumerate(outputs.items())
    }
    layers = {}
    for name, marks in revert_weight_conversion(model, stand_ins).items():
        if not (name.endswith(".weight") and marks.shape[1:] == (2,) and (marks[:, 0] < 0).all()):
            raise ValueError(f"save_pretrained cannot store {name!r}, which is no linear layer in the files")
        starts = torch.cat((torch.tensor([True]), (marks.diff(dim=0) != torch.tensor([0, 1])).any(1)))
        bounds = [*starts.nonzero().flatten().tolist(), len(marks)]
        layers[name.removesuffix(".weight")] = [
            Rows(modules[-1 - int(marks[first, 0])], int(marks[first, 1]), int(marks[last - 1, 1]) + 1)
            for first, last in itertools.pairwise(bounds)
        ]
    return layers


def layers_of_experts(stored_names: list[str], count: int, has_gate: bool) -> list[list[str]]:
    """Each expert's layers, in the order gate, up and down, given the file's names for their tensors."""
    matrices = [match for name in stored_names if (match := _MATRIX_OF_AN_EXPERT.fullmatch(name))]
    projections, others = zip(*(GATE_NAMES, UP_NAMES, DOWN_NAMES)[0 if has_gate else 1 :], strict=True)
    if matrices:
        parent = matrices[0][1]
        projections = others if matrices[0][2] in others else projections
    else:
        # A checkpoint has a layer for each matrix of a stack, in a module that Granite's files lack.
        parent = (
            stored_names[0].removesuffix(".weight").rpartition(".")[0].removesuffix(".experts") + ".experts"
        )
    return [[f"{parent}.{index}.{projection}" for projection in projections] for index in range(count)]
