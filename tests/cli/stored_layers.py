"""Layers in the formats of compressed-tensors, ModelOpt and block FP8, made without any of Garfish's code."""

import json
from dataclasses import dataclass

import numpy as np
from model_files import gaussian

AS_STORED = {"float32": "F32", "float16": "F16", "int64": "I64", "int32": "I32", "int8": "I8", "uint8": "U8"}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class Typed:
    """The bytes of a type that NumPy lacks."""

    type: str
    values: np.ndarray


@dataclass
class Stored:
    parts: dict
    weights: np.ndarray

    def changed(self, **parts):
        """With these parts added or replaced, and those that are None removed."""
        return Stored(
            {name: part for name, part in (self.parts | parts).items() if part is not None}, self.weights
        )


def save(tensors, path):
    """Nothing is padded, so a first tensor of three bytes leaves the others out of line."""
    header, data = {}, b""
    for name, tensor in ({"model.odd": np.zeros(3, np.uint8)} | tensors).items():
        typed = tensor if isinstance(tensor, Typed) else Typed(AS_STORED[tensor.dtype.name], tensor)
        span = [len(data), len(data) + typed.values.nbytes]
        header[name] = {"dtype": typed.type, "shape": typed.values.shape, "data_offsets": span}
        data += typed.values.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_checkpoint(folder, settings, layers, config=None, **side_files):
    folder.mkdir()
    config = {"model_type": "llama", "quantization_config": settings} | (config or {})
    (folder / "config.json").write_text(json.dumps(config))
    for name, content in side_files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    tensors = {
        f"{name}.{part}": value for name, layer in layers.items() for part, value in layer.parts.items()
    }
    save(tensors, folder / "model.safetensors")
    return folder


def integers(low, high, *shape, dtype=np.uint8):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype)


def positive(*shape, dtype=np.float32):
    return np.array(np.abs(gaussian(*shape, dtype=np.float32)) / 64 + 2**-8, dtype)


def e4m3(bits):
    exponent, mantissa = (bits >> 3 & 15).astype(np.int32), bits & 7
    magnitude = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    return np.where(bits & 128, -magnitude, magnitude)


def spread(values, block, shape):
    """Gives each weight the value of its block."""
    grid = np.reshape(values, (-(-shape[0] // block[0]), -1)).astype(np.float64)
    return grid.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]


def nibbles(codes):
    """Pairs along the last axis, the even one in the low half."""
    return (codes[:, ::2] & 15).astype(np.uint8) | (codes[:, 1::2] & 15).astype(np.uint8) << 4


def words(fields, bits, order=slice(None)):
    """Packs along the last axis, which is padded with zeros."""
    padded = np.pad(fields, [(0, 0), (0, -fields.shape[1] % (32 // bits))])
    parts = padded.reshape(len(fields), -1, 32 // bits)[..., order].astype(np.uint32)
    return np.ascontiguousarray((parts << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32))


def fp8(scales, block, shape=(200, 320), name="weight_scale"):
    """By default 200 x 320, which leaves blocks of 128 partial on both sides."""
    codes = integers(0, 127, *shape) | integers(0, 2, *shape) << 7
    parts = {"weight": Typed("F8_E4M3", codes), name: scales}
    return Stored(parts, e4m3(codes) * spread(scales, block, shape))


def nvfp4(codes_name, factor, **others):
    """Some block scales are subnormal."""
    codes, scales = integers(0, 16, 24, 80), integers(0, 127, 24, 5)
    parts = {codes_name: nibbles(codes), "weight_scale": Typed("F8_E4M3", scales), **others}
    return Stored(parts, E2M1[codes] * spread(e4m3(scales), (1, 16), codes.shape) * factor)


def mxfp4(scale_type="U8"):
    """Its rows' scales span far more than the range of F16."""
    codes, scales = integers(0, 16, 24, 96), integers(0, 4, 24, 3) + integers(80, 160, 24, 1)
    parts = {"weight_packed": nibbles(codes), "weight_scale": Typed(scale_type, scales)}
    return Stored(parts, E2M1[codes] * spread(2.0 ** (scales - 127.0), (1, 32), codes.shape))


def ct_integers(bits, packed, block=(1, 32), zeros=None, group_of=None, shape=(21, 100)):
    """compressed-tensors. `zeros` is None, "words" or "bytes"; neither dimension fills its last word."""
    middle, grid = 2 ** (bits - 1), (-(-shape[0] // block[0]), -(-shape[1] // block[1]))
    codes = integers(-middle, middle, *shape, dtype=np.int32)
    points = integers(-middle, middle, *grid, dtype=np.int32) * bool(zeros)
    scales = positive(*grid, dtype=np.float16)
    parts = {"weight_scale": scales}
    if packed:
        parts |= {
            "weight_packed": words(codes + middle, bits).view(np.int32),
            "weight_shape": np.array(shape),
        }
    else:
        parts["weight"] = codes.astype(np.int8)
    if zeros:
        in_words = words(points.T + middle, bits).T.view(np.int32)
        parts["weight_zero_point"] = in_words if zeros == "words" else points.astype(np.int8)
    if group_of is None:
        return Stored(parts, (codes - spread(points, block, shape)) * spread(scales, block, shape))
    weights = (codes - points[:, group_of]) * scales[:, group_of].astype(np.float64)
    return Stored(parts | {"weight_g_idx": group_of.astype(np.int32)}, weights)


def modelopt_int4(inputs=192, group=64):
    codes, scales = integers(-8, 8, 70, inputs, dtype=np.int8), positive(70, -(-inputs // group))
    parts = {"weight": nibbles(codes.T).T, "weight_scale": scales}
    return Stored(parts, codes * spread(scales, (1, group), codes.shape))


def dense(*shape, **others):
    return Stored({"weight": gaussian(*shape), **others}, gaussian(*shape).astype(np.float64))


def group(weights, inputs=None, targets=("Linear",), **others):
    return {"targets": targets, "weights": weights, "input_activations": inputs, **others}


def compressed_tensors(format_name, *groups, **others):
    named = {f"group_{index}": entry for index, entry in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": named, **others}
