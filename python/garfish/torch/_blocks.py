"""Runs a model's MLPs and pre-norm blocks with their gates, norms and residuals inside the layers' calls.

Each gets a `forward` of its own, and keeps its children. Whenever a call would skip something that was added
later, such as a hook, a setting or LoRA's wrapper, the class's `forward` runs instead.
"""

import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from garfish import _core
from garfish._core import Gate
from garfish.torch import _probes
from garfish.torch._fusion import has_foreign_hooks, has_input_hooks
from garfish.torch._linear import Linear, PendingNorm
from garfish.torch._operator import RmsNorm

# The layers that come before `down_proj`, and whether they hold a gate.
_MLP_LAYOUTS = ((["gate_proj", "up_proj"], True), (["gate_up_proj"], True), (["up_proj"], False))


class MlpForm(NamedTuple):
    name: str
    first_layers: list[str]
    """By their names in the model."""
    gate: Gate | None
    activation: str


def find_mlps(model: torch.nn.Module, layers: Collection[str]) -> Iterator[MlpForm]:
    """Those whose layers are all among these, which are yet to be replaced."""
    for down in (name for name in layers if name.rpartition(".")[2] == "down_proj"):
        prefix = down.removesuffix("down_proj")
        mlp = model.get_submodule(prefix.rstrip("."))
        for children, is_gated in _MLP_LAYOUTS:
            names = [prefix + child for child in children]
            if all(name in layers for name in names) and (
                found := _probes.mlp_formula(mlp, children, is_gated)
            ):
                if is_gated:
                    yield MlpForm(prefix.rstrip("."), names, found, "none")
                elif found == Gate(found.activation):
                    yield MlpForm(prefix.rstrip("."), names, None, found.activation)
                break


class _Snapshot:
    """What a module was when its form was found. It holds the module's children, but not the module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.forward = type(module).forward
        self.settings = {
            name: value
            for name, value in module.__dict__.items()
            if isinstance(value, int | float | str) and not name.startswith("_") and name != "training"
        }
        self.children = [
            (name, child, child.__dict__.get("forward"), _Snapshot(child))
            for name, child in module.named_children()
        ]

    def matches(self, module: torch.nn.Module) -> bool:
        if type(module).forward is not self.forward or module.training:
            return False
        return all(module.__dict__.get(name) == value for name, value in self.settings.items()) and all(
            module._modules.get(name) is child
            and child.__dict__.get("forward") is own_forward
            and not (has_input_hooks(child) if name == "self_attn" else has_foreign_hooks(child))
            and snapshot.matches(child)
            for name, child, own_forward, snapshot in self.children
        )


class _FusedForward:
    """A module's own `forward`. A strong reference back would keep its weights after `del model`."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.owner: Callable[[], Any] = weakref.ref(module)
        self.snapshot = _Snapshot(module)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"owner": self.owner()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, owner=weakref.ref(state["owner"]))

    def allows(self, x: object, dtype: torch.dtype) -> bool:
        """The fused calls have no gradients and no dropout, and leave autocast's conversions out."""
        hooks = torch.nn.modules.module
        if torch.is_grad_enabled() or hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
            return False
        if not isinstance(x, torch.Tensor) or x.dtype != dtype or torch.is_autocast_enabled(x.device.type):
            return False
        return self.snapshot.matches(self.owner())


class FusedMlp(_FusedForward):
    """An MLP in two calls."""

    def __init__(self, mlp: torch.nn.Module, first: Linear, activation: str) -> None:
        super().__init__(mlp)
        self.first, self.down = first, mlp.down_proj
        self.options: dict[str, Any] = {"ungated": False, "activation": activation}

    def __call__(self, *arguments: Any, **options: Any) -> torch.Tensor:  # noqa: ANN401
        if len(arguments) == 1 and not options and self.allows(arguments[0], self.first.dtype):
            return self.down(self.first(arguments[0], **self.options))
        mlp = self.owner()
        return type(mlp).forward(mlp, *arguments, **options)

    def after_add_norm(
        self, x: torch.Tensor, h: torch.Tensor, norm: RmsNorm
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The input of `down` for the norm of x + h, and that sum."""
        return self.first.add_norm(x, h, norm, **self.options)


class FusedBlock(_FusedForward):
    """A pre-norm block, which besides attention takes four calls."""

    def __init__(self, block: torch.nn.Module, mlp: FusedMlp, form: _probes.BlockForm) -> None:
        super().__init__(block)
        self.mlp, self.form = mlp, form
        self.defers_norm = bool(_probes.takes_pending_norm(block.self_attn, form.attention_norm.of(block)))

    def __call__(self, *arguments: Any, **options: Any) -> torch.Tensor:  # noqa: ANN401
        block, form = self.owner(), self.form
        are_known = all(name in form.defaults or name in _probes.FURTHER_ARGUMENTS for name in options)
        if not (len(arguments) == 1 and are_known and self.allows(arguments[0], self.mlp.first.dtype)):
            return type(block).forward(block, *arguments, **options)

        (h,) = arguments
        norm = form.attention_norm
        normed = PendingNorm(h, norm.of(block)) if self.defers_norm else getattr(block, norm.name)(h)
        update = block.self_attn(hidden_states=normed, **{**form.defaults, **options})[0]
        if form.after_attention is not None:
            update = getattr(block, form.after_attention)(update)
        inner, h = self.mlp.after_add_norm(update, h, form.mlp_norm.of(block))
        if form.after_mlp is None:
            return self.mlp.down(inner, residual=h)
        return h + getattr(block, form.after_mlp)(self.mlp.down(inner))


def fuse_mlp(model: torch.nn.Module, form: MlpForm, first: Linear) -> None:
    """`first` has taken the place of the form's first layers, and has its gate."""
    mlp = model.get_submodule(form.name)
    if form.gate is not None:
        first._leave_gate_out()
    mlp.forward = FusedMlp(mlp, first, form.activation)


def fuse_blocks(model: torch.nn.Module) -> None:
    """Those whose MLPs are fused. Their layers and norms must be on the devices where they will run."""
    for block in model.modules():
        mlp = getattr(block._modules.get("mlp"), "forward", None)
        if (
            isinstance(mlp, FusedMlp)
            and mlp.first.in_features <= _core.RmsNorm.max_columns
            and (form := _probes.block_form(block))
        ):
            block.forward = FusedBlock(block, mlp, form)
