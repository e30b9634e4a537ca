"""Changes the layers of a model in place."""

import contextlib
import fnmatch
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import torch

from garfish import _core
from garfish._core import Scheme, TuningReport, Weights
from garfish.torch._blocks import find_mlps, fuse_blocks, fuse_mlp
from garfish.torch._fusion import families, install_fused
from garfish.torch._linear import DEFAULT_SCHEME, Linear, is_customized, weights_of
from garfish.torch._packed import PackedModule


def quantize_(
    model: torch.nn.Module,
    scheme: Scheme | str = DEFAULT_SCHEME,
    *,
    method: str = "search",
    skip: Sequence[str] = (),
    fuse: bool = True,
    batch_invariant: bool = False,
) -> list[str]:
    """Replaces the model's `torch.nn.Linear` layers by quantized ones, and returns their names.

    These stay dense: the head of a transformers model, the matrices of adapters such as LoRA's, layers whose
    weights are tied, layers with hooks or a patched `forward`, and those that `skip` matches, by shell globs
    for whole parts of a dotted name. With `fuse`, projections that share an input become one layer, and
    blocks of a known form apply their gates, norms and residuals inside the layers' calls. After an error the
    model is as it was.

    A scheme's name means what it does to `garfish quantize`, so "w4a16" has zero points.
    """
    _refuse_experts(model)
    dense = _dense_layers(model)
    for pattern in [skip] if isinstance(skip, str) else skip:
        skipped = fnmatch.filter((f".{name}." for name, _ in model.named_modules()), f"*.{pattern}.*")
        if not skipped:
            raise ValueError(f"skip has {pattern!r}, which matches no module")
        dense = {name: layer for name, layer in dense.items() if f".{name}." not in skipped}
    if customized := [name for name, layer in dense.items() if is_customized(layer)]:
        message = (
            f"layers with hooks or a patched forward stay dense: {len(customized)}, such as {customized[0]!r}"
        )
        warnings.warn(message, stacklevel=2)
        dense = {name: layer for name, layer in dense.items() if not is_customized(layer)}
    if not dense:
        raise ValueError(f"this {type(model).__name__} holds no torch.nn.Linear that can be quantized")

    def make(name: str, weights: Weights) -> Linear:
        return Linear(weights, dense[name].weight.dtype, batch_invariant=batch_invariant)

    replace_layers(model, dense, lambda name: weights_of(dense[name], scheme, method), make, fuse)
    fuse_blocks(model)
    return list(dense)


def tune_(model: torch.nn.Module, *, max_tokens: int = 8192, budget_seconds: float = 5) -> list[TuningReport]:
    """Runs `garfish.tune` once for each kind of Garfish layer in the model, which then uses the results."""
    layers = [module for module in model.modules() if isinstance(module, PackedModule)]
    kinds = {(layer._operator.description, layer.packed.device): layer for layer in layers}
    reports = [
        _core.tune(layer._operator.layer(layer.packed), max_tokens=max_tokens, budget_seconds=budget_seconds)
        for layer in kinds.values()
    ]
    for layer in kinds.values():
        layer._operator.prepare(layer.packed.device)
    return reports


def replace_layers(
    model: torch.nn.Module,
    names: Collection[str],
    read: Callable[[str], Weights],
    make: Callable[[str, Weights], Linear],
    fuse: bool,
) -> None:
    """Changes the model only once every new layer has been made."""
    layers: list[tuple[dict[str, int], Linear]] = []
    mlps = {tuple(form.first_layers): form for form in find_mlps(model, names)} if fuse else {}
    for family in families(names) if fuse else ([name] for name in names):
        with _naming(family):
            parts = {name: read(name) for name in family}
            for members, weights in _fuse_if_exact(parts):
                gate = mlps[key].gate if (key := tuple(members)) in mlps else None
                outputs = {name: parts[name].outputs for name in members}
                layers.append((outputs, make(members[0], weights.with_gate(gate))))

    for outputs, layer in layers:
        first = next(iter(outputs))
        layer.train(model.get_submodule(first).training)
        if len(outputs) == 1:
            model.set_submodule(first, layer)
        else:
            install_fused(model, layer, outputs)
    for outputs, layer in layers:
        if (form := mlps.get(tuple(outputs))) is not None:
            fuse_mlp(model, form, layer)
    if hasattr(model, "save_pretrained"):
        from garfish.torch._quantizer import mark_as_quantized  # It imports transformers.

        mark_as_quantized(model)


def _fuse_if_exact(parts: dict[str, Weights]) -> list[tuple[list[str], Weights]]:
    if len(parts) > 1 and _core.can_fuse(list(parts.values())):
        return [(list(parts), _core.fuse(list(parts.values())))]
    return [([name], weights) for name, weights in parts.items()]


@contextlib.contextmanager
def _naming(layers: list[str]) -> Iterator[None]:
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        raise type(error)(f"{', '.join(layers)}: {error}") from None


def _dense_layers(model: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    """Subclasses are left out, since they may compute anything, or lend their weights to their parent."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    spared = {model}.union(*(_heads_and_adapters(module) for module in model.modules()))
    return {
        name: module
        for name, module in model.named_modules()
        if module not in spared
        and type(module) is torch.nn.Linear
        and uses[id(module.weight)] == 1
        and not any(part.lower().startswith("lora") for part in name.split("."))
    }


def _heads_and_adapters(module: torch.nn.Module) -> set[torch.nn.Module]:
    """Asks the class, since PEFT's wrappers answer for the model inside of them."""
    found = set()
    if hasattr(type(module), "base_model_prefix"):
        # A classifier has no output embeddings, but like every head it is outside the base model.
        found |= set(module.modules()) - set(module.base_model.modules())
        if (head := module.get_output_embeddings()) is not None:
            found |= set(head.modules())
    for name in getattr(type(module), "adapter_layer_names", ()):
        if isinstance(adapters := getattr(module, name, None), torch.nn.Module):
            found |= set(adapters.modules())
    return found


def _refuse_experts(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if "expert" in name or ("moe" in name and parameter.ndim == 3):
            raise NotImplementedError(f"mixture-of-experts weights, such as {name}, are not supported")
