"""Writes layers of a quantized checkpoint as an ONNX graph of Garfish's TensorRT plugins.

It needs the packages garfish, onnx and torch, and prints the trtexec line that builds the engine.
"""

import argparse
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper

import garfish

TORCH_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
TENSORRT_TYPE_IDS = {"f16": 1, "bf16": 7}
ONNX_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.uint8: TensorProto.INT8,  # TensorRT's parser takes no attribute of uint8.
    torch.int32: TensorProto.INT32,
}

# A node's type, its attributes, and its inputs after x.
Node = tuple[str, dict[str, Any], dict[str, torch.Tensor]]


def to_onnx(name: str, tensor: torch.Tensor) -> TensorProto:
    data = tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return TensorProto(name=name, data_type=ONNX_TYPES[tensor.dtype], dims=tensor.shape, raw_data=data)


def parts_of(weights: garfish.Weights) -> dict[str, torch.Tensor]:
    names = ("codes", "scales", "zeros", "pre_scale", "bias", "channel_scale", "input_order")
    return {name: torch.from_dlpack(part) for name in names if (part := getattr(weights, name)) is not None}


def linear_node(weights: garfish.Weights, dtype: str) -> Node:
    scheme = weights.scheme
    attributes = {
        "out_features": weights.outputs,
        "in_features": weights.inputs,
        "scheme": scheme.name,
        "group_size": scheme.group_size,
        "group_outputs": scheme.group_outputs,
        "zero_kind": scheme.zero_kind,
        "input_rounding": scheme.input_rounding,
        "input_scale": weights.input_scale,
    }
    parts = {name: to_onnx(name, part) for name, part in parts_of(weights).items()}
    return "GarfishLinear", attributes | parts, {}


def groupwise_node(weights: garfish.Weights, dtype: str) -> Node:
    scheme, parts, real = weights.scheme, parts_of(weights), TORCH_TYPES[dtype]
    if scheme.name not in ("w4a16", "w8a16") or parts.keys() & {"channel_scale", "input_order"}:
        raise ValueError(
            "the groupwise plugin takes w4a16 and w8a16 without an input order or a channel scale"
        )
    codes, scales = parts["codes"], parts["scales"].float()
    if scheme.name == "w4a16":
        middle = 8
        by_input = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1).T ^ middle
        row_major = by_input[:, 0::2] | by_input[:, 1::2] << 4
    else:
        middle = 128
        row_major = codes.T ^ middle

    inputs = {
        "pre_scale": parts.get("pre_scale"),
        "weight": row_major.contiguous().view(real),
        "scales": scales.T,
    }
    if scheme.zero_kind != "symmetric":
        zeros = parts["zeros"].float()
        inputs["zeros"] = ((middle - zeros) * scales if scheme.zero_kind == "point" else zeros).T
    inputs["bias"] = parts.get("bias")
    given = {name: tensor.to(real) for name, tensor in inputs.items() if tensor is not None}
    bits = {"bias": 1, "zeros": 2, "pre_scale": 4}
    attributes = {
        "plugin_namespace": "garfish",
        "quant_algo": sum(bits.get(name, 0) for name in given) + (16 if scheme.name == "w8a16" else 0),
        "group_size": scheme.group_size,
        "layout": "row_major",
        "constant_weights": 1,
    }
    return "WeightOnlyGroupwiseQuantMatmul", attributes, given


def fully_connected_node(weights: garfish.Weights, dtype: str) -> Node:
    if dtype != "f16" or weights.bias is not None or weights.pre_scale is not None:
        raise ValueError("the FC plugin takes f16, without a bias or a pre-scale")
    values = torch.from_dlpack(weights.dequantize(dtype))
    # In the empty namespace, trtexec would find TensorRT's own plugin of this name.
    attributes = {"plugin_namespace": "garfish", "out_dims": weights.outputs, "W": to_onnx("W", values.T)}
    return "CustomFCPluginDynamic", attributes, {}


PLUGINS: dict[str, Callable[[garfish.Weights, str], Node]] = {
    "linear": linear_node,
    "groupwise": groupwise_node,
    "fc": fully_connected_node,
}


def make_model(layers: dict[str, garfish.Weights], plugin: str, dtype: str) -> onnx.ModelProto:
    """Each layer has an input and an output of its own: x0 and y0, x1 and y1, and so on."""

    def value(name: str, channels: int) -> onnx.ValueInfoProto:
        shape: list[int | str] = ["tokens", 1, channels, 1, 1] if plugin == "fc" else ["tokens", channels]
        return helper.make_tensor_value_info(name, ONNX_TYPES[TORCH_TYPES[dtype]], shape)

    graph = helper.make_graph([], "garfish", [], [])
    for index, (name, stored) in enumerate(layers.items()):
        # A layer gives its weights back in one form, with unsigned codes, whatever form they came in.
        weights = garfish.Linear(stored, dtype, "cpu").weights()
        kind, attributes, inputs = PLUGINS[plugin](weights, dtype)
        constants = [to_onnx(f"{name}.{part}", tensor) for part, tensor in inputs.items()]
        x, y = value(f"x{index}", weights.inputs), value(f"y{index}", weights.outputs)
        names = [x.name, *(tensor.name for tensor in constants)]
        attributes["type_id"] = TENSORRT_TYPE_IDS[dtype]
        graph.node.append(helper.make_node(kind, names, [y.name], name, domain="garfish", **attributes))
        graph.initializer.extend(constants)
        graph.input.append(x)
        graph.output.append(y)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("garfish", 1)]
    )


def trtexec_line(model: onnx.ModelProto, path: Path, max_tokens: int) -> str:
    def shapes(tokens: int) -> str:
        return ",".join(
            f"{x.name}:"
            + "x".join(str(extent.dim_value or tokens) for extent in x.type.tensor_type.shape.dim)
            for x in model.graph.input
        )

    files = [f"--onnx={path}", f"--saveEngine={path.with_suffix('.engine')}"]
    profile = [f"--minShapes={shapes(1)}", f"--optShapes={shapes(1)}", f"--maxShapes={shapes(max_tokens)}"]
    return shlex.join(
        ["trtexec", "--dynamicPlugins=libgarfish_tensorrt.so", "--stronglyTyped", *files, *profile]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("layers", nargs="+", help="such as model.layers.0.mlp.down_proj")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a file that does not exist yet")
    parser.add_argument("--plugin", choices=PLUGINS, default="linear")
    parser.add_argument("--dtype", choices=TORCH_TYPES, default="f16")
    parser.add_argument("--max-tokens", type=int, default=2048)
    arguments = parser.parse_args()
    try:
        checkpoint = garfish.Checkpoint(arguments.checkpoint)
        layers = {name: checkpoint.weights(name) for name in arguments.layers}
        model = make_model(layers, arguments.plugin, arguments.dtype)
        contents = model.SerializeToString()
        with arguments.output.open("xb") as file:
            file.write(contents)
    except (OSError, ValueError, NotImplementedError) as error:
        parser.exit(1, f"error: {error}\n")
    print(trtexec_line(model, arguments.output, arguments.max_tokens))


if __name__ == "__main__":
    main()
