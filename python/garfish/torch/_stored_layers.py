"""A model's tensors and quantized layers as its checkpoint has them. Importing this imports transformers."""

import copy
import functools
from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from garfish import _core
from garfish._core import Scheme, Weights
from garfish.torch._experts import Experts
from garfish.torch._file_names import Rows, layers_of_experts, stored_layers
from garfish.torch._fusion import FusedPart
from garfish.torch._linear import Linear, is_conv1d
from garfish.torch._packed import PackedModule
from garfish.torch._stacks import layout_of
from garfish.torch._tensors import copy_of, values_of


class StoredForm:
    """Takes a model apart. No quantized weights are kept: each layer is unpacked when it is asked for."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.skeleton = _skeleton_of(model)
        self._originals = dict(self.skeleton.named_modules(remove_duplicate=False))
        self.dense: dict[str, torch.Tensor] = {}
        """The tensors that are not quantized, by the model's names."""
        self.holes: dict[str, torch.Tensor] = {}
        """A meta tensor for each that is, by the file's names. It has the type of the layer's scales."""
        self.layers: dict[str, Callable[[], Weights]] = {}
        """By the checkpoint's names."""
        self.schemes: set[Scheme] = set()
        """Those that the modules were made with."""

        outputs: dict[str, int] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            if isinstance(module, Linear):
                self.schemes.add(module.scheme)
            if isinstance(module, Experts):
                self.schemes |= {module.up_scheme, module.down_scheme}
                self._add_experts(name, module)
            elif not isinstance(module, PackedModule | FusedPart):
                module._save_to_state_dict(self.dense, f"{name}." if name else "", keep_vars=False)
            elif not getattr(module, "is_shared", False):
                outputs |= self._add_dense_parts(name, module)
        for layer, rows in stored_layers(self.skeleton, outputs).items():
            self._add_linear(layer, rows)

    def _refusal(self, name: str) -> ValueError:
        return ValueError(
            f"save_pretrained cannot store the Garfish layer {name!r}: a new {type(self.model).__name__} of"
            " the same config has no such layer; merge or unload any adapter, or save the state_dict"
        )

    def _add_dense_parts(self, name: str, module: Linear | FusedPart) -> dict[str, int]:
        """Returns its outputs by its name, unless all of it is dense."""
        original, weights = self._originals.get(name), module.weights()
        if original is None or not (isinstance(original, torch.nn.Linear) or is_conv1d(original)):
            raise self._refusal(name)
        order = (1, 0) if is_conv1d(original) else (0, 1)
        if original.weight.permute(order).shape != (weights.outputs, weights.inputs):
            raise self._refusal(name)
        if weights.bias is not None and original.bias is not None:
            bias = copy_of(weights.bias)  # Packing has widened it.
            narrow = bias.to(module.weight.dtype)
            self.dense[f"{name}.bias"] = narrow if torch.equal(narrow.to(bias.dtype), bias) else bias
        elif weights.bias is not None and copy_of(weights.bias).any():  # AutoGPTQ gave zeros to any layer.
            raise self._refusal(name)
        if not weights.scheme.is_dense:
            return {name: weights.outputs}
        self.dense[f"{name}.weight"] = values_of(weights).to(module.weight.dtype).permute(order)
        return {}

    def _add_linear(self, layer: str, rows: Sequence[Rows]) -> None:
        def read() -> Weights:
            parts = {
                name: self.model.get_submodule(name).weights().with_gate(None)
                for name in {each.module for each in rows}
            }
            slices = [parts[name].slice("outputs", begin, end) for name, begin, end in rows]
            return slices[0] if len(slices) == 1 else _core.fuse(slices)

        weights = read()
        hole = torch.empty(weights.outputs, weights.inputs, dtype=self._type_of(weights), device="meta")
        self.holes[f"{layer}.weight"] = hole.T if is_conv1d(self._originals[rows[0].module]) else hole
        self.layers[layer] = read

    def _add_experts(self, name: str, module: Experts) -> None:
        original, count = self._originals.get(name), module.mixture.experts
        if original is None or (layout := layout_of(original)) is None:
            raise self._refusal(name)
        shapes = layout.shapes(count, module.hidden_size, module.intermediate_size)
        if shapes != {key: each.shape for key, each in original.named_parameters()}:
            raise self._refusal(name)

        @functools.lru_cache(1)
        def matrices(index: int) -> list[Weights]:
            expert, size = module.weights().expert(index), module.intermediate_size
            up = expert.up.with_gate(None)
            return [*(up.slice("outputs", at, at + size) for at in range(0, up.outputs, size)), expert.down]

        first = {layout.up_name: matrices(0)[0], "down_proj": matrices(0)[-1]}
        types = {key: self._type_of(each) for key, each in first.items() if not each.scheme.is_dense}
        stacks = {
            key: torch.empty(
                shape, dtype=types.get(key, module.dtype), device="meta" if key in types else "cpu"
            )
            for key, shape in shapes.items()
        }
        for index in range(count if len(types) < len(stacks) else 0):
            for (values, bias), weights in zip(layout.matrices(stacks, index), matrices(index), strict=True):
                if weights.scheme.is_dense:
                    values.copy_(values_of(weights))
                if bias is not None and weights.bias is not None:
                    bias.copy_(copy_of(weights.bias))
        self.dense |= {f"{name}.{key}": stack for key, stack in stacks.items() if key not in types}
        if not types:
            return

        holes = revert_weight_conversion(self.skeleton, {f"{name}.{key}": stacks[key] for key in types})
        self.holes |= holes
        for index, layers in enumerate(layers_of_experts(list(holes), count, layout.has_gate)):
            for place, layer in enumerate(layers):
                if not matrices(0)[place].scheme.is_dense:
                    self.layers[layer] = functools.partial(lambda i, j: matrices(i)[j], index, place)

    def _type_of(self, weights: Weights) -> torch.dtype:
        """That of its scales if they are floats, since the writer expects those to have the matrix's type."""
        scales = torch.from_dlpack(weights.scales)
        return scales.dtype if scales.is_floating_point() else self.model.dtype


def _skeleton_of(model: PreTrainedModel) -> PreTrainedModel:
    """The dense model without its weights, which knows what each Garfish layer replaced."""
    with torch.device("meta"):
        skeleton = type(model)(copy.deepcopy(model.config)).to(model.dtype)
    if model.can_generate():
        skeleton.generation_config = model.generation_config
    # transformers remembers only the conversions that loading used, and Garfish's experts go round theirs.
    if not any(isinstance(module, Experts) for module in model.modules()):
        skeleton._weight_conversions = getattr(model, "_weight_conversions", None)
    return skeleton
