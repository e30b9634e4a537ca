"""Finds out whether a model's blocks have a form that Garfish fuses, by running them on test values.

Their code runs on a shallow copy of its module, whose children are stand-ins. Code that raises there is not
of the form.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from garfish import _core
from garfish._core import Gate
from garfish.torch._formulas import find_gate, find_norm
from garfish.torch._fusion import FusedPart, has_foreign_hooks, has_input_hooks
from garfish.torch._linear import Linear, PendingNorm
from garfish.torch._operator import RmsNorm
from garfish.torch._tensors import current_stream

_Arguments = ParamSpec("_Arguments")
_Found = TypeVar("_Found")

# What transformers may pass to a block besides the arguments that it names.
FURTHER_ARGUMENTS = (
    "position_ids",
    "use_cache",
    "cache_position",
    "is_causal",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
)


def probe(function: Callable[_Arguments, _Found | None]) -> Callable[_Arguments, _Found | None]:
    @functools.wraps(function)
    def guarded(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Found | None:
        try:
            with torch.no_grad():
                return function(*arguments, **options)
        except Exception:  # The model's code may raise anything.
            return None

    return guarded


def is_as_its_class_says(module: torch.nn.Module) -> bool:
    return "forward" not in module.__dict__ and not has_foreign_hooks(module)


def _has_tensors_beside(module: torch.nn.Module, children: Collection[str]) -> bool:
    """Their values may do nothing today, and something once other weights are loaded."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    return any(name.partition(".")[0] not in children for name, _ in tensors)


def copy_with(module: torch.nn.Module, stand_ins: Mapping[str, object]) -> Any:  # noqa: ANN401
    """A shallow copy for inference, without hooks.

    It also lacks its `config`, which may change later, so code that reads that is never fused.
    """
    twin = object.__new__(type(module))
    children = {
        name: stand_ins[name] if name in stand_ins else None if child is None else copy_with(child, {})
        for name, child in module._modules.items()
    }
    hooks: dict[str, object] = {"_forward_hooks": {}, "_forward_pre_hooks": {}}
    twin.__dict__.update(module.__dict__, _modules=children, training=False, **hooks)
    twin.__dict__.pop("config", None)
    return twin


def _test_values(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")


@probe
def mlp_formula(mlp: torch.nn.Module, first_layers: list[str], is_gated: bool) -> Gate | None:
    """The formula between the first layers and `down_proj`. A plain activation is found as its gate."""
    if not all(is_as_its_class_says(module) for module in mlp.modules()):
        return None
    if _has_tensors_beside(mlp, [*first_layers, "down_proj"]):
        return None
    columns = mlp.get_submodule("down_proj").in_features
    x = _test_values(1, 2, mlp.get_submodule(first_layers[0]).in_features) * 1e3

    def inner(halves: torch.Tensor) -> torch.Tensor:
        outputs = halves.chunk(len(first_layers), -1) if is_gated else [halves[:, :columns]]
        taken, result = [], x.flip(-1)

        def first_layer(output: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
            return output.clone() if torch.equal(given, x) else output.new_empty(0)

        def down(given: torch.Tensor) -> torch.Tensor:
            taken.append(given)
            return result.clone()

        stand_ins = {
            name: functools.partial(first_layer, output)
            for name, output in zip(first_layers, outputs, strict=True)
        }
        if not torch.equal(copy_with(mlp, {**stand_ins, "down_proj": down})(x.clone()), result):
            raise ValueError("the MLP does more after down_proj")
        (only,) = taken
        return only if is_gated else only * halves[:, columns:]

    return find_gate(inner, columns)


class Norm(NamedTuple):
    """A child of a block that is an RMSNorm."""

    name: str
    epsilon: float
    weight_offset: float

    def of(self, block: torch.nn.Module) -> RmsNorm:
        return RmsNorm(getattr(block, self.name).weight, self.epsilon, self.weight_offset)


class BlockForm(NamedTuple):
    """h += after_attention(self_attn(attention_norm(h))), and then h += after_mlp(mlp(mlp_norm(h))).

    The two that come after are children's names, or None. `defaults` are of the arguments that the block
    names, in their order. It passes those on to self_attn, and `FURTHER_ARGUMENTS` too.
    """

    attention_norm: Norm
    after_attention: str | None
    mlp_norm: Norm
    after_mlp: str | None
    defaults: dict[str, object]


@probe
def block_form(block: torch.nn.Module) -> BlockForm | None:
    norms = {name: Norm(name, *found) for name, child in block.named_children() if (found := _norm_of(child))}
    children = [*norms, "self_attn", "mlp"]
    _, *parameters = inspect.signature(block.forward).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD}
    if (
        inspect.Parameter.empty in defaults.values()
        or "forward" in block.__dict__
        or _has_tensors_beside(block, children)
    ):
        return None
    # A block may branch on an argument that is None or False, and some clamp their sums, but only in float16.
    names = (*defaults, *FURTHER_ARGUMENTS)
    trials = (
        (torch.bfloat16, {name: object() for name in names}),
        (torch.float16, {name: object() for name in names}),
        (torch.bfloat16, dict.fromkeys(names)),
        (torch.bfloat16, defaults),
    )
    (order,) = {_order_of_calls(block, children, given, dtype) for dtype, given in trials}
    if order is None:
        return None
    first_norm, after_attention, second_norm, after_mlp = order
    return BlockForm(
        norms[first_norm], after_attention or None, norms[second_norm], after_mlp or None, defaults
    )


def _order_of_calls(
    block: torch.nn.Module, children: list[str], given: Mapping[str, object], dtype: torch.dtype
) -> tuple[str, str, str, str] | None:
    """The children before and after self_attn and mlp, if the block joins them as a `BlockForm` does."""
    sizes = torch.tensor([[0.01], [1], [100], [2e4], [1]], dtype=torch.float64, device="cpu")
    h = (_test_values(1, 5, 8).sin() * sizes).to(dtype)
    h[0, -1] = 65000

    def step(name: str, x: torch.Tensor) -> torch.Tensor:
        """Each child's is another function, so only one way of joining them gives the block's result."""
        return ((x.double() * (2 + children.index(name))).sin() * sizes).to(dtype)

    calls: list[str] = []
    passed: dict[str, object] = {}

    def stand_in(name: str, x: torch.Tensor) -> torch.Tensor:
        calls.append(name)
        return step(name, x)

    def attend(*, hidden_states: torch.Tensor, **options: object) -> tuple[torch.Tensor, None]:
        passed.update(options)
        return stand_in("self_attn", hidden_states), None

    stand_ins = {**{name: functools.partial(stand_in, name) for name in children}, "self_attn": attend}
    result = type(block).forward(copy_with(block, stand_ins), h.clone(), **given)

    first, attention, after_attention, second, mlp, after_mlp = (
        [*calls[:2], "", *calls[2:], ""] if len(calls) == 4 else calls
    )
    for names in ((first, attention, after_attention), (second, mlp, after_mlp)):
        h = h + functools.reduce(lambda x, name: step(name, x) if name else x, names, h)
    is_of_the_form = (attention, mlp) == ("self_attn", "mlp") and passed == given and torch.equal(result, h)
    return (first, after_attention, second, after_mlp) if is_of_the_form else None


@probe
def _norm_of(module: torch.nn.Module) -> tuple[float, float] | None:
    return find_norm(copy_with(module, {})) if is_as_its_class_says(module) else None


@probe
def takes_pending_norm(attention: torch.nn.Module, norm: RmsNorm) -> bool:
    """Whether the attention gives its input only to Garfish's layers, which can then apply its norm."""
    _, *inside = attention.modules()
    if "forward" in attention.__dict__ or has_input_hooks(attention):
        return False
    # A wrapper of a layer may leave the input alone today, as an inactive adapter does, and read it tomorrow.
    wrapped = set(inside) - set(attention.children())
    if any(isinstance(each, Linear | FusedPart) for each in wrapped):
        return False
    if not all(map(is_as_its_class_says, inside)):
        return False
    twin = copy_with(attention, {})
    twin.config = copy.deepcopy(attention.config)
    twin.config._attn_implementation = "eager"  # The others may compile, or want real positions.
    x = _test_values(1, 2, len(norm.weight)).to(norm.weight)
    normed = torch.empty_like(x)
    own = _core.RmsNorm(norm.weight.detach(), norm.epsilon, weight_offset=norm.weight_offset)
    _core.rms_norm(x, own, out=normed, stream=current_stream(x))
    angles = x.new_ones(1, 2, twin.head_dim)
    results = [
        twin(hidden_states=each, position_embeddings=(angles, angles), attention_mask=None)[0]
        for each in (normed, PendingNorm(x, norm))
    ]
    return bool(torch.equal(*results))
