"""Writes a model that holds Garfish layers as a checkpoint. Importing this imports transformers.

The command's own writer does that, so the result is the command's. It starts from a dense model's folder, and
gets a draft of one: transformers saves the dense tensors there, and the quantized ones are holes in a file.
"""

import functools
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from transformers import PreTrainedModel

from garfish._core import ModelWriter, QuantizeModelOptions, Scheme, Weights
from garfish.torch._stored_layers import StoredForm
from garfish.torch._tensors import PARTS, copy_of, dtype_name, finished

_INDEX = "model.safetensors.index.json"
_CONFIG = "config.json"
_NEGLIGIBLE = 2**-12  # An eighth of what rounding to bfloat16 may change.

# The values of `save_pretrained`'s options that can be honoured.
_USUAL_OPTIONS = {
    "state_dict": None,
    "push_to_hub": False,
    "variant": None,
    "save_original_format": True,
    "distributed_checkpoint": False,
}


def save_checkpoint(model: PreTrainedModel, options: Mapping[str, Any]) -> None:
    """`options` are the arguments of `save_pretrained`, by name. As there, other files in the folder stay."""
    for name, usual in _USUAL_OPTIONS.items():
        if options.get(name, usual) is not usual:
            raise ValueError(f"save_pretrained cannot honour {name} for a model with Garfish layers")
    if not options.get("is_main_process", True):
        return
    folder, form = Path(options["save_directory"]), StoredForm(model)
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{os.fspath(folder)!r} exists and is not a folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".garfish-", dir=folder if folder.exists() else folder.parent
    ) as work:
        draft, result = Path(work, "draft"), Path(work, "result")
        if form.layers:
            _write_draft(form, draft)
            _write_layers(form, draft, result)
        else:
            form.skeleton.save_pretrained(result, state_dict=form.dense)
        _move_files(result, folder)
    if any(scheme.name == "w4a8-fast" for scheme in form.schemes):
        warnings.warn(
            "a checkpoint cannot record w4a8-fast, so those layers are saved as w4a8, which has the same"
            " weights; load it with fast_w4a8=True",
            stacklevel=3,
        )


def _write_draft(form: StoredForm, draft: Path) -> None:
    form.skeleton.save_pretrained(draft, state_dict=form.dense, max_shard_size=sys.maxsize, variant="dense")
    with safetensors.safe_open(draft / "model.dense.safetensors", "pt") as dense:
        files = dict.fromkeys(dense.keys(), "model.dense.safetensors")
    if both := sorted(files.keys() & form.holes.keys()):
        raise ValueError(f"save_pretrained cannot store {both[0]!r}, of which only a part is quantized")
    files |= dict.fromkeys(form.holes, "model.holes.safetensors")
    (draft / _INDEX).write_text(json.dumps({"weight_map": files}))

    entries, size = {}, 0
    for name, hole in form.holes.items():
        offsets = [size, size := size + hole.nbytes]
        entries[name] = {
            "dtype": dtype_name(hole.dtype).upper(),
            "shape": hole.shape,
            "data_offsets": offsets,
        }
    header = json.dumps(entries).encode()
    with (draft / "model.holes.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)


def _write_layers(form: StoredForm, draft: Path, result: Path) -> None:
    schemes, global_scales = {}, {}
    for layer, read in form.layers.items():
        weights = read()
        schemes[layer] = _recordable(_scheme_among(form.schemes, weights))
        if weights.scheme.name.startswith("nvfp4") and weights.channel_scale is not None:
            global_scales[layer] = copy_of(weights.channel_scale)[0].item()

    writer = ModelWriter(draft, result, QuantizeModelOptions(layer_schemes=schemes))
    for joined in writer.plan.shared_scales:
        if all(layer in global_scales for layer in joined):
            global_scales |= dict.fromkeys(joined, max(global_scales[layer] for layer in joined))
    for layer, read in form.layers.items():
        # There are only holes to measure an error against.
        writer.write(layer, _restated(read(), schemes[layer], global_scales.get(layer)), relative_error=0)
    writer.commit()


def _scheme_among(known: Collection[Scheme], weights: Weights) -> Scheme:
    """Unpacking may say the same thing in another way, but servers want like layers to have one scheme.

    A single group comes back as a whole row, and joined layers' tensor scales as a copy for each output.
    """
    own = weights.scheme
    spans = [own.group_outputs or weights.outputs, own.group_outputs]
    if own.name.startswith("fp8") and len(torch.from_dlpack(weights.scales).unique()) == 1:
        spans.insert(0, 0)
    restate = functools.partial(Scheme, own.name, zero_kind=own.zero_kind, input_rounding=own.input_rounding)
    sizes = (own.group_size or weights.inputs, own.group_size)
    equals = (restate(group_size=size, group_outputs=span) for span in spans for size in sizes)
    return next((scheme for scheme in equals if scheme in known), own)


def _recordable(scheme: Scheme) -> Scheme:
    if scheme.name != "w4a8-fast":
        return scheme
    return Scheme(
        "w4a8", group_size=scheme.group_size, zero_kind=scheme.zero_kind, input_rounding=scheme.input_rounding
    )


def _restated(weights: Weights, scheme: Scheme, global_scale: float | None) -> Weights:
    """The same values with the checkpoint's scales. The bias is left out, being among the dense tensors."""
    parts: dict[str, Any] = {name: getattr(weights, name) for name in PARTS} | {"bias": None}
    if scheme.group_outputs == 0:
        parts["scales"] = finished(copy_of(parts["scales"])[:1])
    if global_scale is not None:
        parts |= _under_global_scale(global_scale, copy_of(parts["channel_scale"]), copy_of(parts["scales"]))
    return Weights(scheme, **parts, input_scale=weights.input_scale, inputs=weights.inputs)


def _under_global_scale(shared: float, own: torch.Tensor, scale_bytes: torch.Tensor) -> dict[str, Any]:
    """NVFP4's scales for the same weights. If there are none it gives nothing, and the writer refuses.

    `quantize_` gives each layer a global scale of its own. Those are powers of two, so only the scales of
    groups near zero, which become subnormal, can lose digits. They must be a negligible part of the layer.
    """
    ratio = own[0].item() / shared
    exact = scale_bytes.view(torch.float8_e4m3fn).float() * ratio
    rounded = exact.to(torch.float8_e4m3fn)
    if ratio == 1 or (rounded.float() - exact).norm() > _NEGLIGIBLE * exact.norm():
        return {}
    return {"scales": finished(rounded.view(torch.uint8)), "channel_scale": finished(own / ratio)}


def _move_files(result: Path, folder: Path) -> None:
    """An earlier config leaves first and the new one comes last, so that no mixture passes for a model."""
    folder.mkdir(exist_ok=True)
    shards = list(folder.glob("model-?????-of-?????.safetensors"))
    for file in result.iterdir():  # Nobody may read it who could not read what it replaces.
        for old in (folder / file.name, *(shards if file.suffix == ".safetensors" else ())):
            if old.exists():
                file.chmod(file.stat().st_mode & old.stat().st_mode)
    for old in (folder / _CONFIG, folder / _INDEX, *shards):
        old.unlink(missing_ok=True)
    for file in sorted(result.iterdir(), key=lambda file: file.name == _CONFIG):
        file.replace(folder / file.name)
