"""Lets code that was written for `torch.nn.Linear` use the `weight` and `bias` of a packed layer.

Many models ask for their type, some read them instead of calling the layer, and PEFT merges adapters into
them. So each is a tensor whose values are unpacked when they are used, and writing makes the layer dense.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_PROPERTIES = ("device", "dtype", "is_cpu", "is_cuda", "is_meta", "layout", "ndim", "requires_grad", "shape")
_METHODS = ("dim", "element_size", "is_floating_point", "numel", "size", "stride")
_NEED_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name) for name in _METHODS),
}


class LikeLinear(torch.nn.Linear, abc.ABC):
    """A `torch.nn.Linear` that holds no parameters."""

    _is_hf_initialized = True
    """Or else a model of transformers that is built around it would give it random weights."""

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)

    @property
    def weight(self) -> torch.Tensor:
        """The [N,K] values, in the layer's type."""
        return _view(self._placeholder(), _Parameter(self, "weight"))

    @property
    def bias(self) -> torch.Tensor | None:
        return _view(self._placeholder()[:, 0], _Parameter(self, "bias")) if self._has_bias() else None

    @abc.abstractmethod
    def _placeholder(self) -> torch.Tensor:
        """One NaN, expanded to the weight's shape, with the layer's type and device."""

    @abc.abstractmethod
    def _has_bias(self) -> bool: ...

    @abc.abstractmethod
    def _values(self, name: str) -> torch.Tensor:
        """A dense copy of the "weight" or the "bias"."""

    @abc.abstractmethod
    def _drop_packed_weights(self) -> None:
        """Raises if a `torch.nn.Linear` cannot take the layer's place."""

    def _become_dense(self, changed: Mapping[str, torch.Tensor]) -> None:
        """It changes its class, since a module cannot replace itself in parents that it does not know."""
        names = ("weight", "bias") if self._has_bias() else ("weight",)
        values = {name: changed[name] if name in changed else self._values(name) for name in names}
        self._drop_packed_weights()
        self.__class__, self._is_hf_initialized = torch.nn.Linear, True
        self.register_parameter("bias", None)
        for name, tensor in values.items():
            self.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))


class _Parameter:
    """One reading of a layer's weight or bias, which its views share."""

    def __init__(self, layer: LikeLinear, name: str) -> None:
        self.layer, self.name = layer, name
        self.unpacked: torch.Tensor | None = None

    def values(self) -> torch.Tensor:
        if not isinstance(self.layer, LikeLinear):
            self.unpacked = getattr(self.layer, self.name).detach()
        elif self.unpacked is None:
            with torch.inference_mode(False):  # Its tensors do not count their changes.
                self.unpacked = self.layer._values(self.name)
        return self.unpacked

    def keep_changes(self) -> None:
        layer, values = self.layer, self.values()
        if isinstance(layer, LikeLinear) and not torch.equal(values, layer._values(self.name)):
            with torch.inference_mode(False):
                layer._become_dense({self.name: values})


class DenseView(torch.Tensor):
    """A packed layer's weight or bias, or a view of that."""

    parameter: _Parameter
    part: torch.Tensor | None
    """The values of a view. The whole parameter is only a placeholder."""

    @property
    def data(self) -> torch.Tensor:
        """An ordinary tensor's `data` hides its changes."""
        return self

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.copy_(values)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        arguments: Sequence[object] = (),
        options: dict[str, Any] | None = None,
    ) -> object:
        if function in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options or {})
        return _call_with_values(function, arguments, options or {})


def _view(tensor: torch.Tensor, parameter: _Parameter, part: torch.Tensor | None = None) -> torch.Tensor:
    view = tensor.as_subclass(DenseView)
    view.parameter, view.part = parameter, part
    return view


@torch.compiler.disable
def _call_with_values(
    function: Callable[..., object], arguments: Sequence[object], options: dict[str, Any]
) -> object:
    def values_of(view: DenseView) -> torch.Tensor:
        return view.parameter.values() if view.part is None else view.part

    def watched(result: torch.Tensor) -> torch.Tensor:
        sources = (each for each in versions if torch._C._is_alias_of(result, each.values()))
        return next((_view(result, each, result) for each in sources), result)

    views = (each for each in tree_leaves((arguments, options)) if isinstance(each, DenseView))
    versions = {view.parameter: view.parameter.values()._version for view in views}
    arguments, options = tree_map_only(DenseView, values_of, (arguments, options))
    result = function(*arguments, **options)
    for parameter, version in versions.items():
        if parameter.values()._version != version:
            parameter.keep_changes()
    return tree_map_only(torch.Tensor, watched, result)
