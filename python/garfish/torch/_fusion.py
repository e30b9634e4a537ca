"""Runs projections that share an input as one layer, in a model whose code still calls them one by one."""

from collections.abc import Collection, Iterator, Mapping

import torch

from garfish.torch._linear import Linear

# How transformers names such projections, and the end of their parent's name. That leaves out
# cross-attention, where the query has another input.
_FAMILIES = (
    ("self_attn", ("q_proj", "k_proj", "v_proj")),
    ("mlp", ("gate_proj", "up_proj")),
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


class SharedProduct:
    """A fused layer, and its latest result during one call of the module that holds it.

    The result is reused only for the very same tensor, so any other use is slower but still right.
    """

    def __init__(self, layer: Linear) -> None:
        self.layer = layer
        self.is_open = False
        self.latest: tuple[torch.Tensor, torch.Tensor] | None = None

    def open(self, *_: object) -> None:
        self.is_open, self.latest = True, None

    def close(self, *_: object) -> None:
        self.is_open, self.latest = False, None

    def of(self, x: torch.Tensor) -> torch.Tensor:
        latest = self.latest
        if latest is not None and latest[0] is x:
            return latest[1]
        y = self.layer(x)
        if self.is_open:
            self.latest = (x, y)
        return y


class FusedPart(torch.nn.Module):
    """One projection's columns of a fused layer's result."""

    weight = Linear.weight

    def __init__(self, product: SharedProduct, first_output: int, outputs: int) -> None:
        super().__init__()
        self.product = product
        self.first_output = first_output
        self.in_features = product.layer.in_features
        self.out_features = outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.product.of(x).narrow(-1, self.first_output, self.out_features)

    def extra_repr(self) -> str:
        return f"outputs {self.first_output} to {self.first_output + self.out_features} of fused_proj"


def install_fused(model: torch.nn.Module, layer: Linear, outputs: Mapping[str, int]) -> None:
    """Puts `layer` beside the projections that `outputs` names, and makes each stand for its part of it."""
    product = SharedProduct(layer)
    parent = model.get_submodule(next(iter(outputs)).rpartition(".")[0])
    parent.fused_proj = layer
    parent.register_forward_pre_hook(product.open)
    parent.register_forward_hook(product.close, always_call=True)
    first_output = 0
    for name, count in outputs.items():
        model.set_submodule(name, FusedPart(product, first_output, count).train(layer.training))
        first_output += count
