"""A dense model of transformers whose parameters are mapped from its files, and loaded a block at a time."""

import collections
import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig

from garfish._core import Checkpoint, ModelPlan, Scheme
from garfish.torch._arguments import class_named_by_config
from garfish.torch._conversion import install_experts
from garfish.torch._linear import is_conv1d
from garfish.torch._report import check_report
from garfish.torch._stand_ins import is_plain_linear
from garfish.torch._stored_experts import find_experts, stored_experts
from garfish.torch.calibration._experts import DenseExperts
from garfish.torch.calibration._files import Stored, find_stored, mapped_tensors
from garfish.torch.calibration._rounding import needs_input_scale


class Layer(NamedTuple):
    """A linear layer that is to be quantized."""

    name: str
    scheme: Scheme
    stored_dtype: torch.dtype
    module: torch.nn.Module

    @property
    def matrix(self) -> torch.Tensor:
        """A view of its weights as [N,K]."""
        return self.module.weight.T if is_conv1d(self.module) else self.module.weight


class Parts(NamedTuple):
    """What a loaded block has to quantize, and what else may change with that."""

    layers: list[Layer]
    experts: list[DenseExperts]
    changeable: dict[torch.Tensor, Stored]
    """The parameters that are one tensor of the files each, and that no other module uses."""

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers] + [
            name for each in self.experts for name in each.schemes
        ]


class MappedModel:
    """Its blocks are the members of its outermost lists, and any layer outside them that is quantized."""

    def __init__(self, folder: Path, plan: ModelPlan) -> None:
        self.folder, checkpoint = folder, Checkpoint(folder)
        self.unwritten = {layer.name: layer.scheme for layer in plan.layers if layer.scheme}
        model_class = class_named_by_config(str(folder), {})
        if model_class.main_input_name != "input_ids":
            raise ValueError(f"a {model_class.__name__} takes no text, so text cannot calibrate it")
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        tensors = mapped_tensors(checkpoint)
        # transformers copies a tensor of any other type.
        dtype = max(tensors.values(), key=lambda each: each.numel() * each.is_floating_point()).dtype
        with torch.device("meta"):
            experts = stored_experts(checkpoint, model_class(copy.deepcopy(config)), dtype)
        stand_ins = {name: each for layer in experts.values() for name, each in layer.stand_ins.items()}
        with torch.device("cpu"):
            self.module, report = model_class.from_pretrained(
                None,
                config=config,
                state_dict=tensors | stand_ins,
                dtype=dtype,
                use_kernels=False,
                output_loading_info=True,
            )
        check_report(report, self.module)
        for layer, name in find_experts(self.module, experts).items():
            experts[layer].check_formula(self.module, name)
            install_experts(
                self.module, {name: DenseExperts(layer, checkpoint.experts(layer), self.unwritten)}
            )

        self._stored = find_stored(self.module, tensors, checkpoint)
        self.head = self.module.get_output_embeddings()
        self._layers = dict(self._find_layers(plan, checkpoint))
        self.blocks = list(dict.fromkeys(self._blocks_in(self.module)))
        uses = collections.Counter(each for _, each in self.module.named_parameters(remove_duplicate=False))
        self._shared = {each for each, count in uses.items() if count > 1}

    def _find_layers(
        self, plan: ModelPlan, checkpoint: Checkpoint
    ) -> Iterator[tuple[torch.nn.Module, Layer]]:
        planned = {layer.tensor: (layer.name, layer.scheme) for layer in plan.layers if layer.scheme}
        for name, module in self.module.named_modules():
            stored = self._stored.get(module.weight) if is_plain_linear(module) or is_conv1d(module) else None
            if stored and module is self.head and f"{name}.weight" in planned:
                # A file may hold a tied head beside the embedding, which is all that transformers loads.
                own = Stored.of(f"{name}.weight", checkpoint)
                stored = own if own.has_values_of(module.weight) else None
            if stored and stored.name in planned:
                yield module, Layer(*planned[stored.name], stored.tensor.dtype, module)

    def _blocks_in(self, module: torch.nn.Module) -> Iterator[torch.nn.Module]:
        for child in module.children():
            is_member = (
                isinstance(module, torch.nn.ModuleList) and type(child).forward is not torch.nn.Module.forward
            )
            if is_member or child in self._layers or child is self.head or isinstance(child, DenseExperts):
                yield child
            else:
                yield from self._blocks_in(child)

    def move_frame_to(self, device: torch.device) -> None:
        """Loads all that is outside the blocks, such as the embeddings, for good."""
        inside = {each for block in self.blocks for each in block.modules()}
        self._load([each for each in self.module.modules() if each not in inside], device)

    @contextlib.contextmanager
    def loaded(self, block: torch.nn.Module, device: torch.device) -> Iterator[Parts]:
        """A block that the model runs again is dense then, and has nothing to quantize."""
        modules = list(block.modules())
        layers = {layer.name: layer for each in modules if (layer := self._layers.get(each))}
        for layer in layers.values():
            self._check(layer)
        before = [(dict(each._parameters), dict(each._buffers)) for each in modules]
        copies = self._load(modules, device)
        experts = [each for each in modules if isinstance(each, DenseExperts)]
        for each in experts:
            each.load(device)
        parts = Parts(
            [layer for name, layer in layers.items() if name in self.unwritten],
            [each for each in experts if not self.unwritten.keys().isdisjoint(each.schemes)],
            {
                new: self._stored[old]
                for old, new in copies.items()
                if old in self._stored and old not in self._shared
            },
        )
        for name in parts.names:
            del self.unwritten[name]
        yield parts
        for module, (parameters, buffers) in zip(modules, before, strict=True):
            module._parameters.update(parameters)
            module._buffers.update(buffers)
        for each in experts:
            each.unload()

    def _check(self, layer: Layer) -> None:
        if not self._stored[layer.module.weight].has_values_of(layer.module.weight):
            raise NotImplementedError(
                f"the model's code changes the weights of {layer.name!r}; skip it, or do not calibrate"
            )
        if layer.name not in self.unwritten and needs_input_scale(layer.scheme):
            raise NotImplementedError(
                f"the model runs {layer.name!r} several times, so one scale may not suit its inputs; skip it"
            )

    def _load(self, modules: list[torch.nn.Module], device: torch.device) -> dict[torch.Tensor, torch.Tensor]:
        """Gives the modules copies of their tensors, in float32. Returns them by the originals."""
        copies: dict[torch.Tensor, torch.Tensor] = {}
        for tensors in (each for module in modules for each in (module._parameters, module._buffers)):
            for key, tensor in tensors.items():
                if tensor is not None and tensor not in copies:
                    if tensor in self._stored and not self._stored[tensor].has_values_of(tensor):
                        del self._stored[tensor]  # The model's code has changed it.
                    source = self._stored[tensor].tensor if tensor in self._stored else tensor.detach()
                    moved = source.to(device, copy=True)
                    copies[tensor] = moved.float() if moved.is_floating_point() else moved
                tensors[key] = None if tensor is None else copies[tensor]
        return copies

    def run(self, tokens: torch.Tensor) -> None:
        """A decoder gets the same text as its encoder."""
        inputs = {"decoder_input_ids": tokens} if self.module.config.is_encoder_decoder else {}
        self.module(input_ids=tokens, **inputs, use_cache=False)
