"""Changes the layers of a model in place."""

import contextlib
import fnmatch
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch

from garfish import _core
from garfish._core import Expert, ExpertWeights, Scheme, TuningReport, Weights
from garfish.torch._blocks import find_mlps, fuse_blocks, fuse_mlp
from garfish.torch._experts import Experts
from garfish.torch._fusion import families, install_fused
from garfish.torch._linear import DEFAULT_SCHEME, Linear, is_conv1d, is_customized, quantized, weights_of
from garfish.torch._packed import PackedModule
from garfish.torch._stacks import ExpertsForm, dense_experts, experts_form, routers_in


def quantize_(
    model: torch.nn.Module,
    scheme: Scheme | str = DEFAULT_SCHEME,
    *,
    method: str = "search",
    skip: Sequence[str] = (),
    fuse: bool = True,
    batch_invariant: bool = False,
) -> list[str]:
    """Replaces the model's `torch.nn.Linear` layers and experts by quantized ones, and returns their names.

    These stay dense: the head of a transformers model, routers, the matrices of adapters such as LoRA's,
    layers whose weights are tied, layers with hooks or a patched `forward`, experts whose formula cannot be
    proved, and whatever `skip` matches, by shell globs for whole parts of a dotted name. With `fuse`,
    projections that share an input become one layer, and blocks of a known form apply their gates, norms and
    residuals inside the layers' calls. After an error the model is as it was.

    A scheme's name means what it does to `garfish quantize`, so "w4a16" has zero points outside of experts.
    """
    chosen = _convertible(model)
    for pattern in [skip] if isinstance(skip, str) else skip:
        skipped = fnmatch.filter((f".{name}." for name, _ in model.named_modules()), f"*.{pattern}.*")
        if not skipped:
            raise ValueError(f"skip has {pattern!r}, which matches no module")
        chosen = {name: module for name, module in chosen.items() if f".{name}." not in skipped}

    def leave_dense(what: str, names: list[str]) -> None:
        if names:
            warnings.warn(f"{what} stay dense: {len(names)}, such as {names[0]!r}", stacklevel=3)
        for name in names:
            del chosen[name]

    leave_dense(
        "layers with hooks or a patched forward", [name for name in chosen if is_customized(chosen[name])]
    )
    stacks = [name for name, module in chosen.items() if not _is_linear(module)]
    forms = {name: form for name in stacks if (form := experts_form(model, name))}
    leave_dense("experts whose formula cannot be proved", [name for name in stacks if name not in forms])
    if not chosen:
        raise ValueError(f"this {type(model).__name__} holds no torch.nn.Linear that can be quantized")

    def make(name: str, weights: Weights) -> Linear:
        return Linear(weights, chosen[name].weight.dtype, batch_invariant=batch_invariant)

    experts = {}
    for name, form in forms.items():
        with naming([name]):
            weights = _quantized_experts(chosen[name], form, scheme, method)
            experts[name] = Experts(weights, chosen[name].down_proj.dtype, batch_invariant=batch_invariant)
    layers = [name for name in chosen if name not in forms]
    replace_layers(model, layers, lambda name: weights_of(chosen[name], scheme, method), make, fuse)
    install_experts(model, experts)
    fuse_blocks(model)
    return list(chosen)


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
        with naming(family):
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


def install_experts(model: torch.nn.Module, experts: Mapping[str, torch.nn.Module]) -> None:
    """Puts them, each with its `mixture`, in the place of modules whose form has been proved."""
    for name, module in experts.items():
        model.set_submodule(name, module.train(model.get_submodule(name).training))
        if module.mixture.weights_on_input:
            from garfish.torch._llama4 import RoutedLlama4TextMoe  # It imports transformers.

            # A new class rather than a new module, so that it keeps its hooks and settings.
            model.get_submodule(name.rpartition(".")[0]).__class__ = RoutedLlama4TextMoe


def _fuse_if_exact(parts: dict[str, Weights]) -> list[tuple[list[str], Weights]]:
    if len(parts) > 1 and _core.can_fuse(list(parts.values())):
        return [(list(parts), _core.fuse(list(parts.values())))]
    return [([name], weights) for name, weights in parts.items()]


@contextlib.contextmanager
def naming(layers: list[str]) -> Iterator[None]:
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        raise type(error)(f"{', '.join(layers)}: {error}") from None


def _quantized_experts(
    module: torch.nn.Module, form: ExpertsForm, scheme: Scheme | str, method: str
) -> ExpertWeights:
    """Each matrix by itself, as in a checkpoint, when its expert is read."""
    stacks = {name: stack.detach() for name, stack in module.named_parameters()}
    if isinstance(scheme, str) and method == "search":
        scheme = Scheme(scheme)  # This has no zero points, which transformers could not decode once saved.

    def read(index: int) -> Expert:
        *first, down = (quantized(*matrix, scheme, method) for matrix in form.layout.matrices(stacks, index))
        return Expert(first[0] if form.gate is None else _core.gated(first[0], first[1], form.gate), down)

    return ExpertWeights(form.mixture, read)


def _is_linear(module: torch.nn.Module) -> bool:
    """A subclass of `torch.nn.Linear` may compute anything, or be there to lend its weights to its parent."""
    return type(module) is torch.nn.Linear or is_conv1d(module)


def _convertible(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Linear layers and experts."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    routers = (router.modules() for module in model.modules() for router in routers_in(module))
    spared = {model}.union(*routers, *(_heads_and_adapters(module) for module in model.modules()))
    experts = dense_experts(model)
    return {
        name: module
        for name, module in model.named_modules()
        if module not in spared
        and (_is_linear(module) or name in experts)
        and all(uses[id(parameter)] == 1 for parameter in module.parameters() if parameter.ndim > 1)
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
