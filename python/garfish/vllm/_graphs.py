"""Reads and edits the FX graphs that Inductor hands to a pass, in which every node has a fake value."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg

_aten = torch.ops.aten
RESHAPES = (
    _aten.view.default,
    _aten.reshape.default,
    _aten._unsafe_view.default,
    _aten.alias.default,
    _aten.squeeze.dim,
    _aten.squeeze.dims,
    _aten.unsqueeze.default,
)


def value_of(node: Node) -> Any:  # noqa: ANN401
    return node.meta["val"]


def arguments_of(node: Node) -> dict[str, Any]:
    """Those of an operator's call by name, in their order, with the defaults."""
    defaults = {each.name: each.default_value for each in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt)


def columns_of(node: Node) -> int:
    """Its last size, or 0 unless that is a constant."""
    shape = value_of(node).shape
    return shape[-1] if shape and isinstance(shape[-1], int) else 0


def are_alike(*nodes: object) -> bool:
    """Whether they are tensors of one shape and type."""
    values: list[Any] = [value_of(node) if isinstance(node, Node) else None for node in nodes]
    first = values[0]
    return all(
        isinstance(value, torch.Tensor)
        and (value.dtype, value.ndim) == (first.dtype, first.ndim)
        and statically_known_true(sym_eq(value.shape, first.shape))
        for value in values
    )


def keeps_rows(node: Node) -> bool:
    """Whether it only folds or unfolds the dimensions before the last."""
    return node.target in RESHAPES and columns_of(node) == columns_of(node.args[0]) > 1


def can_replace(node: Node) -> bool:
    """A reshape can work out one size that is not a constant."""
    return sum(not isinstance(size, int) for size in value_of(node).shape) <= 1


def insert(before: Node, target: Callable[..., Any], *arguments: object) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    node.meta["val"] = target(*map_arg(arguments, value_of))
    return node


def replace(old: Node, new: Node, keeping: Node | None = None) -> None:
    """They have the same rows, perhaps in other dimensions. `keeping` goes on reading the old one."""
    shape = [size if isinstance(size, int) else -1 for size in value_of(old).shape]
    old.replace_all_uses_with(
        insert(new.next, _aten.reshape.default, new, shape), lambda user: user is not keeping
    )
