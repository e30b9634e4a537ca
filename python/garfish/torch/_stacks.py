"""Finds a model's dense experts, which transformers stacks in one module, and proves what they compute.

As in `_probes`, the proof runs the model's own code on a shallow copy, here with small stacks of test values.
"""

import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from garfish._core import Gate, Mixture
from garfish.torch._formulas import apply_gate, find_gate
from garfish.torch._probes import copy_with, is_as_its_class_says, probe

Matrix = tuple[torch.Tensor, torch.Tensor | None]
"""[N,K] of weights, and any bias."""

# What a module of experts has beside it to weigh them. Rounding those weights would change the routing.
_ROUTERS = ("gate", "router", "shared_expert_gate")
_TOP_K_SETTINGS = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk")
_TEST_HIDDEN_SIZE, _TEST_INTERMEDIATE_SIZE = 6, 5


class Layout(NamedTuple):
    """How a module arranges its stacks."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    is_concatenated: bool
    """Otherwise the gate's outputs alternate with the up projection's."""

    @property
    def up_name(self) -> str:
        return "gate_up_proj" if self.has_gate else "up_proj"

    def shapes(self, experts: int, hidden_size: int, intermediate_size: int) -> dict[str, tuple[int, ...]]:
        """Those of all parameters."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, outputs, inputs in (
            (self.up_name, intermediate_size * (2 if self.has_gate else 1), hidden_size),
            ("down_proj", hidden_size, intermediate_size),
        ):
            shapes[name] = (experts, inputs, outputs) if self.is_transposed else (experts, outputs, inputs)
            if self.has_bias:
                shapes[f"{name}_bias"] = (experts, outputs)
        return shapes

    def matrices(self, stacks: Mapping[str, torch.Tensor], index: int) -> list[Matrix]:
        """Views of one expert's gate, if it has one, and of its up and down projections."""

        def rows(name: str, which: slice) -> Matrix:
            weights = stacks[name][index].T if self.is_transposed else stacks[name][index]
            return weights[which], stacks[f"{name}_bias"][index, which] if self.has_bias else None

        whole = slice(None)
        down = rows("down_proj", whole)
        if not self.has_gate:
            return [rows(self.up_name, whole), down]
        size = down[0].shape[1]
        halves = (
            (slice(size), slice(size, None))
            if self.is_concatenated
            else (slice(0, None, 2), slice(1, None, 2))
        )
        return [*(rows(self.up_name, half) for half in halves), down]


_LLAMA4_LAYOUT = Layout(has_gate=True, has_bias=False, is_transposed=True, is_concatenated=True)


class ExpertsForm(NamedTuple):
    layout: Layout
    mixture: Mixture
    gate: Gate | None


def dense_experts(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The modules that seem to hold experts, of any form, other than as `torch.nn.Linear` layers."""

    def has_matrices(module: torch.nn.Module) -> bool:
        others = (each for each in module.modules() if not isinstance(each, torch.nn.Linear))
        return any(parameter.ndim > 1 for each in others for parameter in each.parameters(recurse=False))

    return {
        name: module
        for name, module in model.named_modules()
        if name and (name.rpartition(".")[2] == "experts" or type(module).__name__.endswith("Experts"))
        if has_matrices(module)
    }


def routers_in(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Its children that weigh experts."""
    for name, child in module.named_children():
        if "Router" in type(child).__name__ or (name in _ROUTERS and "experts" in module._modules):
            yield child


def layout_of(module: torch.nn.Module) -> Layout | None:
    """What the module says of itself. A decorator of transformers sets these flags, but not in Llama 4."""
    if _is_llama4s(module, "Llama4TextExperts"):
        return _LLAMA4_LAYOUT
    flags = [getattr(module, name, None) for name in Layout._fields]
    return None if None in flags else Layout(*map(bool, flags))


@probe
def experts_form(model: torch.nn.Module, name: str) -> ExpertsForm | None:
    """The form of the module with that name, if Garfish has its formula. This reads none of its weights."""
    module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    layout = layout_of(module)
    if layout is None or not all(map(is_as_its_class_says, module.modules())):
        return None
    count, *sizes = module.down_proj.shape
    hidden_size, intermediate_size = reversed(sizes) if layout.is_transposed else sizes
    tensors = (*module.named_parameters(), *module.named_buffers())
    if {key: tensor.shape for key, tensor in tensors} != layout.shapes(count, hidden_size, intermediate_size):
        return None
    top_k = _top_k(module, parent)
    fits = count <= Mixture.max_experts and top_k <= Mixture.max_top_k
    if not fits or count != getattr(module, "num_experts", count):
        return None

    twin = copy_with(module, {})
    # Its class's own code. The other implementations follow the flags and `_apply_gate`, as the form does.
    twin.config = types.SimpleNamespace(_experts_implementation="eager")
    found = find_gate(functools.partial(_activate, twin, layout), intermediate_size)
    if found is None or not (layout.has_gate or found == Gate(found.activation)):
        return None
    is_llama4 = _is_llama4s(module, "Llama4TextExperts")
    if is_llama4 and not (_is_llama4s(parent, "Llama4TextMoe") and "forward" not in parent.__dict__):
        return None
    mixture = Mixture(
        count, top_k, activation="none" if layout.has_gate else found.activation, weights_on_input=is_llama4
    )
    form = ExpertsForm(layout, mixture, found if layout.has_gate else None)
    run = functools.partial(_run_llama4, parent, twin) if is_llama4 else twin
    return form if _computes(form, twin, run) else None


def _is_llama4s(module: torch.nn.Module, class_name: str) -> bool:
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("transformers.models.llama4.modeling_llama4", class_name)


def _top_k(module: torch.nn.Module, parent: torch.nn.Module) -> int:
    """The experts themselves take any number. A wrong one here would fail in the first call."""
    holders = (*routers_in(parent), parent, getattr(module, "config", None))
    settings = (getattr(holder, name, None) for holder in holders for name in _TOP_K_SETTINGS)
    return next(setting for setting in settings if isinstance(setting, int))


def _activate(twin: Any, layout: Layout, halves: torch.Tensor) -> torch.Tensor:  # noqa: ANN401
    """What comes between the projections, for `find_gate`. A plain activation is found as its gate."""
    gate, up = halves.chunk(2, -1)
    if not (layout.has_gate and hasattr(twin, "_apply_gate")):
        return twin.act_fn(gate) * up
    return twin._apply_gate(halves if layout.is_concatenated else torch.stack((gate, up), -1).flatten(-2))


def _run_llama4(
    parent: torch.nn.Module,
    twin: Any,  # noqa: ANN401
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """Its experts take every token, already weighted, so their parent's code is part of the formula."""
    scores = weights.new_zeros(len(x), len(twin.down_proj)).scatter_(1, ids, weights)
    logits = object()
    stand_ins = {
        "experts": twin,
        "router": lambda _: (scores, logits),
        "shared_expert": lambda rows: rows.flip(-1),
    }
    whole = copy_with(parent, stand_ins)
    whole.hidden_dim = twin.hidden_size = x.shape[1]
    y, passed_on = whole(x)
    if passed_on is not logits:
        raise ValueError("the module does not return its router's logits")
    return y - x.flip(-1)


def _computes(form: ExpertsForm, twin: torch.nn.Module, run: Callable[..., torch.Tensor]) -> bool:
    """Gives `twin` stacks of test values, and compares `run` with the form, for rows of every size."""
    layout, mixture, gate = form
    generator = torch.Generator().manual_seed(0)
    random = functools.partial(torch.randn, generator=generator, dtype=torch.float64, device="cpu")
    shapes = layout.shapes(mixture.experts, _TEST_HIDDEN_SIZE, _TEST_INTERMEDIATE_SIZE)
    stacks = twin.__dict__["_parameters"] = {name: random(shape) for name, shape in shapes.items()}

    # Each expert gets a row of each size.
    sizes = torch.tensor([0.1, 1, 10, 1e5], dtype=torch.float64, device="cpu")
    sizes = sizes.repeat_interleave(-(-mixture.experts // mixture.top_k))[:, None]
    x, weights = random(len(sizes), _TEST_HIDDEN_SIZE) * sizes, random(len(sizes), mixture.top_k).exp()
    ids = torch.arange(weights.numel(), device="cpu").view_as(weights) % mixture.experts

    def multiply(rows: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        return torch.nn.functional.linear(rows, *matrix)

    expected = torch.zeros_like(x)
    for index in range(mixture.experts):
        tokens, routes = torch.where(ids == index)
        weight = weights[tokens, routes, None]
        before, after = (weight, 1) if mixture.weights_on_input else (1, weight)
        *first, down = layout.matrices(stacks, index)
        halves = [multiply(x[tokens] * before, matrix) for matrix in first]
        inner = apply_gate(gate or Gate(mixture.activation), halves[0], halves[1] if gate else x.new_ones(()))
        expected.index_add_(0, tokens, multiply(inner, down) * after)
    errors = (run(x.clone(), ids, weights.clone()) - expected).norm(dim=-1)
    # A row whose gates are all shut is nearly 0, and has no relative accuracy.
    return bool((errors <= 1e-5 * expected.norm(dim=-1) + 1e-9 * x.norm(dim=-1)).all())
