"""Runs projections that share an input as one layer, in a model whose code still calls them one by one."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from garfish._core import Weights
from garfish.torch._dense_view import LikeLinear
from garfish.torch._linear import Linear, PendingNorm, is_customized

# How transformers names such projections, and the end of their parent's name. That leaves out
# cross-attention, where the query has another input.
_FAMILIES = (
    ("self_attn", ("q_proj", "k_proj", "v_proj")),
    ("mlp", ("gate_proj", "up_proj")),
    ("shared_expert", ("gate_proj", "up_proj")),
    ("shared_experts", ("gate_proj", "up_proj")),
    ("attention.self", ("query", "key", "value")),
    ("SelfAttention", ("q", "k", "v")),
    ("DenseReluDense", ("wi_0", "wi_1")),
)


def families(layers: Collection[str]) -> Iterator[list[str]]:
    """Divides the names of layers into families that share an input, and single ones."""
    remaining = dict.fromkeys(layers)
    while remaining:
        layer = next(iter(remaining))
        family = _family_of(layer, remaining)
        for name in family:
            del remaining[name]
        yield family


def _family_of(layer: str, layers: Collection[str]) -> list[str]:
    parent = layer.rpartition(".")[0]
    for ending, children in _FAMILIES:
        family = [name for child in children if (name := f"{parent}.{child}") in layers]
        if f".{parent}".endswith(f".{ending}") and layer in family:
            return family
    return [layer]


class _Result(NamedTuple):
    x: torch.Tensor
    version: int | None
    y: torch.Tensor
    taken: list[int]
    """The first output of each part that has had its columns, and may have changed them."""


def _version_of(x: torch.Tensor) -> int | None:
    """A count of its changes in place. Inference mode keeps none, and compiled code cannot branch on it."""
    return None if torch.compiler.is_compiling() or x.is_inference() else x._version


def _leaves_input_alone(parent: torch.nn.Module) -> bool:
    """Whether only transformers and LoRA run between the parts' calls. Neither changes their input."""
    hooks = torch.nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return False
    if "forward" in parent.__dict__ and not _is_from(type(parent.forward), ("garfish.",)):
        return False
    packages = ("transformers.", "torch.nn.", "garfish.", "peft.tuners.lora.")
    return _is_from(type(parent).forward, ("transformers.models.",)) and all(
        _is_from(type(inner).forward, packages) and not is_customized(inner)
        for child in parent.children()
        for inner in child.modules()
        if not isinstance(inner, Linear)
    )


def _is_from(function: object, packages: tuple[str, ...]) -> bool:
    return function.__module__.startswith(packages)


class SharedProduct:
    """A fused layer, and its latest result during one call of the module that holds it.

    A part gets its columns of that result only once, and only for the very same tensor, known to be
    unchanged. Any other use runs the layer again, so it is slower but still right.
    """

    parent: torch.nn.Module | None = None
    """Only during its call."""

    def __init__(self, layer: Linear) -> None:
        self.layer = layer
        self.latest: _Result | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.layer.is_shared = True  # The pickles of version 0.1 do not say so.

    def open(self, parent: torch.nn.Module, *_: object) -> None:
        self.parent, self.latest = parent, None

    def close(self, *_: object) -> None:
        self.parent, self.latest = None, None

    def of(self, x: torch.Tensor | PendingNorm, part: int) -> torch.Tensor:
        if isinstance(x, PendingNorm):
            return self._of_norm(x, part)
        parent, latest, version = self.parent, self.latest, _version_of(x)
        if latest is not None and latest.x is x and latest.version == version and part not in latest.taken:
            latest.taken.append(part)
            return latest.y
        y = self.layer(x)
        if parent is not None and (version is not None or _leaves_input_alone(parent)):
            self.latest = _Result(x, version, y, [part])
        return y

    def _of_norm(self, x: PendingNorm, part: int) -> torch.Tensor:
        """No code can change such an input, and it lasts for one call, so it keeps the result itself."""
        if not isinstance(x.result, _Result) or part in x.result.taken:
            x.result = _Result(x.x, None, self.layer(x), [])
        x.result.taken.append(part)
        return x.result.y


class FusedPart(LikeLinear):
    """One projection's columns of a fused layer's result."""

    def __init__(self, product: SharedProduct, first_output: int, outputs: int) -> None:
        super().__init__()
        self.product = product
        self.first_output = first_output
        self.in_features = product.layer.in_features
        self.out_features = outputs

    def forward(self, x: torch.Tensor | PendingNorm) -> torch.Tensor:
        return self.product.of(x, self.first_output).narrow(-1, self.first_output, self.out_features)

    def weights(self) -> Weights:
        """Unpacks its part of the weights, without loss."""
        whole = self.product.layer.weights().with_gate(None)
        return whole.slice("outputs", self.first_output, self.first_output + self.out_features)

    def extra_repr(self) -> str:
        return f"outputs {self.first_output} to {self.first_output + self.out_features} of fused_proj"

    def _placeholder(self) -> torch.Tensor:
        return self.product.layer._placeholder()[: self.out_features]

    def _has_bias(self) -> bool:
        return self.product.layer._has_bias()

    def _values(self, name: str) -> torch.Tensor:
        return self.product.layer._values(name).narrow(0, self.first_output, self.out_features).clone()

    def _drop_packed_weights(self) -> None:
        del self.product

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:  # noqa: ANN401
        """As a packed layer does, it refuses what it cannot hold even if loading is not strict."""
        *_, error_msgs = others
        error_msgs += [
            f"cannot load {key} into a fused layer" for key in state_dict if key.startswith(prefix)
        ]


def has_foreign_hooks(module: torch.nn.Module) -> bool:
    """Whether it has any but the two of `install_fused`."""
    own = 2 if "fused_proj" in module._modules else 0
    return len(module._forward_hooks) + len(module._forward_pre_hooks) != own


def has_input_hooks(module: torch.nn.Module) -> bool:
    """Whether one of those can see an input that is passed by name."""
    own = 1 if "fused_proj" in module._modules else 0
    return len(module._forward_pre_hooks) != own or bool(module._forward_hooks_with_kwargs)


def install_fused(model: torch.nn.Module, layer: Linear, outputs: Mapping[str, int]) -> None:
    """Puts `layer` beside the projections that `outputs` names, and makes each stand for its part of it."""
    product, layer.is_shared = SharedProduct(layer), True
    parent = model.get_submodule(next(iter(outputs)).rpartition(".")[0])
    parent.fused_proj = layer
    parent.register_forward_pre_hook(product.open)
    parent.register_forward_hook(product.close, always_call=True)
    first_output = 0
    for name, count in outputs.items():
        model.set_submodule(name, FusedPart(product, first_output, count).train(layer.training))
        first_output += count
