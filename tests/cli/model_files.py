"""Makes and reads model files without any of Garfish's code."""

import json
from pathlib import Path

import numpy as np
import safetensors
from safetensors.numpy import save_file

UP = "model.layers.0.mlp.up_proj"
DOWN = "model.layers.0.mlp.down_proj"


def gaussian(*shape, dtype=np.float16):
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(dtype)


def load(path):
    """A safetensors file as arrays. BF16, which NumPy lacks, is widened to float32, and FP8 stays bytes."""
    types = {
        "F32": "<f4",
        "F16": "<f2",
        "BF16": "<u2",
        "I32": "<u4",
        "I64": "<i8",
        "U8": "u1",
        "F8_E4M3": "u1",
    }
    tensors = {}
    for name, tensor in safetensors.deserialize(Path(path).read_bytes()):
        values = np.frombuffer(tensor["data"], types[tensor["dtype"]]).reshape(tensor["shape"])
        tensors[name] = (values.astype("<u4") << 16).view("<f4") if tensor["dtype"] == "BF16" else values
    return tensors


def stored_type(path, name):
    return dict(safetensors.deserialize(Path(path).read_bytes()))[name]["dtype"]


def small_llama():
    """Its shapes are no multiples of a word or a tile, and 128 does not divide the inputs of DOWN."""
    return {
        "model.embed_tokens.weight": gaussian(10, 256),
        "model.norm.weight": gaussian(256),
        "lm_head.weight": gaussian(11, 256),
        "lm_head.bias": gaussian(11),
        f"{UP}.weight": gaussian(37, 256),
        f"{UP}.bias": gaussian(37),
        f"{DOWN}.weight": gaussian(21, 576),
    }


def write_model(folder, tensors=None, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    save_file(small_llama() if tensors is None else tensors, folder / "model.safetensors")
    return folder


def shard(folder):
    """Deals the tensors out in turn, so that each layer's parts land in different shards."""
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def edit_tensors(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def quantized_layers(folder):
    names = load(folder / "model.safetensors")
    return {name.removesuffix(".weight_packed") for name in names if name.endswith(".weight_packed")}


def report_row(report, layer):
    (row,) = [line for line in report.splitlines() if line.startswith(layer + " ")]
    return row


def decode(tensors, layer, bits):
    """A pack-quantized layer's weights, in float64."""

    def fields(words):
        shifts = np.arange(0, 32, bits, dtype=np.uint32)
        return ((words[..., None] >> shifts) & (2**bits - 1)).reshape(len(words), -1).astype(np.float64)

    outputs, inputs = tensors[f"{layer}.weight_shape"]
    scales = tensors[f"{layer}.weight_scale"]
    codes = fields(tensors[f"{layer}.weight_packed"])[:, :inputs].reshape(*scales.shape, -1)
    zeros = np.full(scales.shape, 2 ** (bits - 1))
    if f"{layer}.weight_zero_point" in tensors:
        zeros = fields(tensors[f"{layer}.weight_zero_point"].T).T[:outputs]
    return ((codes - zeros[..., None]) * scales[..., None]).reshape(outputs, inputs)


def assert_product(y, x, weights, bias, dtype):
    """Each output is right to within one rounding each of the scale, the weight and the result."""
    x, weights = x.astype(np.float64), weights.astype(np.float64)
    unit = {"f16": 2.0**-11, "bf16": 2.0**-8}[dtype]
    exact = x @ weights.T + bias
    assert y.shape == exact.shape
    assert np.all(np.abs(y - exact) <= unit * (2 * np.abs(x) @ np.abs(weights.T) + np.abs(exact)))
    assert np.linalg.norm(y - exact) <= 3 * unit * np.linalg.norm(exact)
