"""A pass over a compiled graph, which moves norms, residuals and gates into the calls of Garfish's layers.

It only takes values that nothing else reads. So an adapter or a hook, which reads or changes them, keeps its
part of the graph as it is.
"""

import operator
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.node import map_arg

import garfish
from garfish import Gate
from garfish.torch import Operator, find_gate
from garfish.vllm import _graphs
from garfish.vllm._graphs import arguments_of, columns_of, insert, replace, value_of

_aten = torch.ops.aten
_LINEAR, _ADD_NORM_LINEAR = torch.ops.garfish.linear.default, torch.ops.garfish.add_norm_linear.default
_CONVERT = torch.ops.prims.convert_element_type.default
_PICKS_OF_COLUMNS = (_aten.slice.Tensor, _aten.split.Tensor, _aten.split_with_sizes.default)
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def fuse(graph: Graph) -> Counter[str]:
    """Returns how many of each kind it has fused."""
    counts: Counter[str] = Counter()
    for fuse_into in (_fuse_gate, _fuse_norm):
        for linear in graph.find_nodes(op="call_function", target=_LINEAR):
            counts.update(fuse_into(linear))
        graph.eliminate_dead_code()
    return counts


def _fuse_gate(linear: Node) -> list[str]:
    arguments = arguments_of(linear)
    if not arguments["ungated"] or arguments["residual"] is not None:
        return []
    spec = Operator.described_by(arguments["description"]).spec
    for region in _regions_after(linear):
        end = region[-1]
        is_result = (columns_of(end), value_of(end).dtype) == (spec.y_columns, value_of(linear).dtype)
        if is_result and _graphs.can_replace(end) and (gate := _gate_of(linear, region, spec.y_columns)):
            gated = Operator.described_by(arguments["description"], spec.with_gate(gate))
            arguments |= {"description": gated.description, "ungated": False}
            replace(end, insert(linear, _LINEAR, *arguments.values()))
            return ["gates"]
    return []


def _regions_after(linear: Node) -> list[list[Node]]:
    """Runs of nodes that compute from its result alone, and of which only the last is read outside.

    The longest comes first.
    """
    inside, waiting, regions = [linear], set(linear.users), []
    while waiting:
        node = min(waiting)
        if not _is_elementwise(node) or any(
            each not in inside and not _graphs.is_size(each) for each in node.all_input_nodes
        ):
            break
        inside.append(node)
        waiting.remove(node)
        if not waiting and isinstance(value_of(node), torch.Tensor):
            regions.append(inside[1:])
        waiting |= set(node.users)
    return regions[::-1]


def _is_elementwise(node: Node) -> bool:
    """Whether it treats all rows alike, and each element of one alone, but for picking columns."""
    if node.target in _graphs.RESHAPES:
        return _graphs.keeps_rows(node)
    if any(map(_graphs.is_size, node.all_input_nodes)):
        return False
    if node.target in _PICKS_OF_COLUMNS:
        return arguments_of(node)["dim"] in (-1, value_of(node.args[0]).ndim - 1)
    if node.target is _CONVERT:
        return value_of(node).dtype in _FLOATS
    return node.target is operator.getitem or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _gate_of(linear: Node, region: list[Node], columns: int) -> Gate | None:
    def run(halves: torch.Tensor) -> torch.Tensor:
        values: dict[Node, Any] = {linear: halves}
        for node in region:
            # Every value stays float64, in two dimensions.
            if node.target is _CONVERT or node.target in _graphs.RESHAPES:
                values[node] = values[node.args[0]]
            elif node.target in _PICKS_OF_COLUMNS:
                values[node] = node.target(
                    *map_arg([*(arguments_of(node) | {"dim": -1}).values()], values.get)
                )
            else:
                values[node] = node.target(
                    *map_arg(node.args, values.get), **map_arg(node.kwargs, values.get)
                )
        return values[region[-1]]

    with unset_fake_temporarily():  # A pass runs among tensors that have no values.
        return find_gate(run, columns)


class _Sum(NamedTuple):
    """What a norm adds up first. Others read the sum from `total`, and the norm through `reader`."""

    x: Node
    residual: Node
    total: Node | None
    reader: Node | None = None


def _fuse_norm(linear: Node) -> list[str]:
    arguments = arguments_of(linear)
    norm = _norm_before(arguments["x"])
    if norm is None or arguments["norm_weight"] is not None or arguments["out_dtype"] is not None:
        return []
    of_norm = arguments_of(norm)
    weight, columns = of_norm["weight"], columns_of(arguments["x"])
    if weight is None or of_norm["variance_size"] is not None or value_of(weight).shape != (columns,):
        return []
    if columns > garfish.RmsNorm.max_columns or not _graphs.can_replace(linear):
        return []
    weight, weight_offset = _without_offset(weight)
    settings = (weight, float(of_norm["epsilon"]), weight_offset)
    common = [arguments[name] for name in ("packed", "description", "residual", "ungated", "activation")]

    if (terms := _sum_before(norm, linear)) is not None:
        both = insert(linear, _ADD_NORM_LINEAR, terms.x, *common, terms.residual, *settings)
        replace(linear, insert(linear, operator.getitem, both, 0))
        if terms.total is not None:
            replace(terms.total, insert(linear, operator.getitem, both, 1), keeping=terms.reader)
        return ["norms", "residuals"]
    if "x_residual" in of_norm:
        return []
    replace(linear, insert(linear, _LINEAR, of_norm["x"], *common, None, *settings))
    return ["norms"]


def _norm_before(x: Node) -> Node | None:
    """The norm of vLLM's that gives x, if nothing else reads its result."""
    while len(x.users) == 1 and _graphs.keeps_rows(x):
        x = x.args[0]
    if len(x.users) != 1:
        return None
    if x.target is operator.getitem and x.args[1] == 0:
        return x.args[0] if str(x.args[0].target) == "vllm_ir.fused_add_rms_norm.default" else None
    return x if str(x.target) == "vllm_ir.rms_norm.default" else None


def _sum_before(norm: Node, linear: Node) -> _Sum | None:
    """The sum that the norm takes, if the layer's call would give it in time for all else that reads it."""
    arguments = arguments_of(norm)
    if "x_residual" in arguments:
        totals = [each for each in norm.users if each.args[1] == 1]
        if len(totals) > 1:
            return None
        found = _Sum(arguments["x"], arguments["x_residual"], next(iter(totals), None))
    else:
        reader, total = norm, arguments["x"]
        while len(total.users) == 1 and _graphs.keeps_rows(total):
            reader, total = total, total.args[0]
        if total.target is not _aten.add.Tensor or arguments_of(total)["alpha"] != 1:
            return None
        found = _Sum(total.args[0], total.args[1], total, reader)
    if not _graphs.are_alike(found.x, found.residual):
        return None
    if found.total is None:
        return found
    is_in_time = all(user is found.reader or user > linear for user in found.total.users)
    return found if is_in_time and _graphs.can_replace(found.total) else None


def _without_offset(weight: Node) -> tuple[Node, float]:
    """Gemma's norm adds 1 to its weight in f32, which would otherwise stay a kernel of its own."""
    if weight.target is _aten.add.Tensor and weight.args[1:] == (1,) and not weight.kwargs:
        widened = weight.args[0]
        if (
            widened.target is _CONVERT
            and value_of(widened).dtype == torch.float32
            and value_of(widened.args[0]).dtype in _FLOATS
        ):
            return widened.args[0], 1.0
    return weight, 0.0
