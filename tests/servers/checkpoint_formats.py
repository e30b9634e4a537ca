"""Small models with random codes, in each format that vLLM and Garfish both read."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
STATIC_INPUT_SCALE = 0.0137


def words(fields, bits=4, order=slice(None)):
    """Packs each row into int32, low bits first."""
    fields = fields.reshape(len(fields), -1, 32 // bits)[..., order].long()
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def spread(values, rows, columns):
    return values.double().repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def integers(n, k, dtype, bits, group, has_zeros, group_of=None):
    """Codes, zero points, scales, and the weights that they stand for."""
    middle, groups = 2 ** (bits - 1), k // group if group else 1
    codes = torch.randint(2**bits, (n, k))
    zeros = middle + torch.randint(-3, 3, (n, groups)) * has_zeros
    scales = ((1 + torch.rand(n, groups)) / middle / k**0.5).to(dtype)
    group_of = torch.arange(k) // (group or k) if group_of is None else group_of
    return codes, zeros, scales, (codes - zeros[:, group_of]) * scales.double()[:, group_of]


def gptq(n, k, dtype, bits=4, group=128, has_zeros=False, lowering=1, act_order=False):
    # Layers that take the same input have the same order, which depends on the model's seed.
    generator = torch.Generator().manual_seed(torch.initial_seed() + k)
    group_of = (torch.randperm(k, generator=generator) if act_order else torch.arange(k)) // (group or k)
    codes, zeros, scales, weights = integers(n, k, dtype, bits, group, has_zeros, group_of)
    parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - lowering, bits), "scales": scales.T}
    return parts | {"g_idx": group_of.int()}, weights


def awq(n, k, dtype):
    codes, zeros, scales, weights = integers(n, k, dtype, 4, 128, True)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": words(codes.T, 4, order),
        "qzeros": words(zeros.T, 4, order),
        "scales": scales.T,
    }, weights


def packed_integers(n, k, dtype, bits=4, group=128, has_zeros=False):
    codes, zeros, scales, weights = integers(n, k, dtype, bits, group, has_zeros)
    parts = {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor([n, k]),
    }
    return parts | ({"weight_zero_point": words(zeros.T, bits).T} if has_zeros else {}), weights


def signed_bytes(n, k, dtype):
    codes, zeros, scales, weights = integers(n, k, dtype, 8, 128, False)
    return {"weight": (codes - zeros[0, 0]).to(torch.int8), "weight_scale": scales}, weights


def fp8(n, k, dtype, per, scale_name="weight_scale", is_static=False, scale_shape=None):
    codes = (100 * torch.randn(n, k)).clamp(-448, 448).to(torch.float8_e4m3fn)
    rows, columns = {"tensor": (n, k), "output": (1, k), "block": (128, 128)}[per]
    # vLLM rounds joined layers again unless they share their one scale.
    scales = (1 + torch.rand(n // rows, k // columns) * (per != "tensor")) / 150 / k**0.5
    parts = {"weight": codes, scale_name: scales if scale_shape is None else scales.reshape(scale_shape)}
    inputs = {"input_scale": torch.tensor([STATIC_INPUT_SCALE])} if is_static else {}
    return parts | inputs, codes.double() * spread(scales, rows, columns)


def modelopt_blocks(n, k, dtype):
    return fp8(n, k, dtype, "block", scale_shape=(n // 128, 1, k // 128, 1))


def fp4(n, k, dtype, producer, is_calibrated=False):
    codes = torch.randint(16, (n, k))
    packed = words(codes).view(torch.uint8)
    if producer == "mx":
        exponents = torch.randint(119, 122, (n, k // 32), dtype=torch.uint8)
        weights = E2M1[codes] * spread(2 ** (exponents.double() - 127), 1, 32)
        return {"weight_packed": packed, "weight_scale": exponents}, weights
    scales, factor = (64 + 256 * torch.rand(n, k // 16)).to(torch.float8_e4m3fn), torch.tensor([7.3e-5])
    if producer == "modelopt":
        parts = {"weight": packed, "weight_scale_2": factor, "input_scale": torch.tensor([0.002])}
    else:
        parts = {"weight_packed": packed, "weight_global_scale": 1 / factor}
        parts |= {"input_global_scale": torch.tensor([500.0])} if is_calibrated else {}
    return parts | {"weight_scale": scales}, E2M1[codes] * spread(scales, 1, 16) * factor.item()


def round_to_fp8(x, columns=None, scale=None, to_power_of_two=False):
    groups = x.float().reshape(len(x), -1, columns or x.shape[1])
    scale = groups.abs().amax(-1, keepdim=True) / 448 if scale is None else scale
    scale = scale.log2().ceil().exp2() if to_power_of_two else scale
    return ((groups / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale).flatten(1)


@dataclass
class Format:
    settings: dict
    layer: Callable
    """Gives a layer's tensors and its weights."""
    round_input: Callable = torch.Tensor.double
    dtype: torch.dtype = torch.bfloat16
    has_quantized_head: bool = False

    def write(self, folder, seed=0, architecture="Qwen3", width=1024):
        """Writes a model of one block, and returns the weights and the bias of each linear layer."""
        torch.manual_seed(seed)
        block, hidden, vocabulary = "model.layers.0", 512, 256
        shapes = {f"{block}.self_attn.{name}_proj": (256 if name in "kv" else 512, hidden) for name in "qkvo"}
        shapes |= {f"{block}.mlp.{name}_proj": (width, hidden) for name in ("gate", "up")}
        shapes |= {f"{block}.mlp.down_proj": (hidden, width)}
        tensors = {"model.embed_tokens.weight": torch.randn(vocabulary, hidden)}
        if self.has_quantized_head:
            shapes["lm_head"] = (vocabulary, hidden)
        else:
            tensors["lm_head.weight"] = torch.randn(vocabulary, hidden) / 8
        norms = {"model.norm": hidden, f"{block}.input_layernorm": hidden}
        norms[f"{block}.post_attention_layernorm"] = hidden
        if architecture == "Qwen3":
            norms |= {f"{block}.self_attn.{name}_norm": 128 for name in "qk"}
        tensors |= {f"{name}.weight": torch.ones(size) for name, size in norms.items()}
        tensors |= {
            f"{block}.self_attn.{name}_proj.bias": torch.randn(256 if name in "kv" else 512) for name in "qkv"
        }
        tensors = {name: tensor.to(self.dtype) for name, tensor in tensors.items()}
        layers = {}
        for name, (n, k) in shapes.items():
            parts, weights = self.layer(n, k, self.dtype)
            tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in parts.items()}
            layers[name] = weights, tensors.get(f"{name}.bias", torch.zeros(n)).double()
        config = {
            "architectures": [f"{architecture}ForCausalLM"],
            "model_type": architecture.lower(),
            "hidden_size": hidden,
            "intermediate_size": width,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "attention_bias": True,
            "vocab_size": vocabulary,
            "max_position_embeddings": 256,
            "tie_word_embeddings": False,
            "dtype": str(self.dtype).removeprefix("torch."),
            "quantization_config": self.settings,
        }
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors")
        return layers


def compressed(name, weights, inputs=None, ignore=("lm_head",)):
    group = {"targets": ["Linear", "re:.*lm_head"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "ignore": ignore,
        "config_groups": {"0": group},
    }


def compressed_integers(bits=4, group=128, has_zeros=False, inputs=None, **options):
    grouping = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    weights = {"type": "int", "num_bits": bits, "symmetric": not has_zeros, **grouping}
    ignore = () if options.get("has_quantized_head") else ("lm_head",)
    layer = partial(packed_integers, bits=bits, group=group, has_zeros=has_zeros)
    return Format(compressed("pack-quantized", weights, inputs, ignore), layer, **options)


def compressed_fp8(per, inputs=None, round_input=torch.Tensor.double):
    grouping = {"strategy": per.replace("output", "channel")}
    grouping |= {"block_structure": [128, 128]} if per == "block" else {}
    is_static = inputs is not None and not inputs["dynamic"]
    layer = partial(fp8, per=per, is_static=is_static, scale_shape=(1,) if per == "tensor" else None)
    return Format(compressed("float-quantized", FP8 | grouping, inputs), layer, round_input)


def gptq_format(
    bits=4, group=128, has_zeros=False, version="gptq", act_order=False, has_quantized_head=False
):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": not has_zeros}
    settings |= {"desc_act": act_order, "checkpoint_format": version, "lm_head": has_quantized_head}
    options = {"has_zeros": has_zeros, "lowering": int(version == "gptq"), "act_order": act_order}
    layer = partial(gptq, bits=bits, group=group, **options)
    return Format(settings, layer, dtype=torch.float16, has_quantized_head=has_quantized_head)


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **settings}


FP8 = {"type": "float", "num_bits": 8}
PER_TOKEN = FP8 | {"strategy": "token", "dynamic": True}
PER_GROUP = FP8 | {"strategy": "group", "group_size": 128, "dynamic": True}
STATIC = FP8 | {"strategy": "tensor", "dynamic": False}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128}
round_groups = partial(round_to_fp8, columns=128)
round_statically = partial(round_to_fp8, scale=STATIC_INPUT_SCALE)
fp8_blocks = partial(fp8, per="block", scale_name="weight_scale_inv")
fp8_static = partial(fp8, per="tensor", is_static=True, scale_shape=())

FORMATS = {
    "ct-w4a16": compressed_integers(),
    "ct-w4a16-g32-zeros": compressed_integers(group=32, has_zeros=True),
    "ct-w4a16-zeros-head": compressed_integers(has_zeros=True, has_quantized_head=True),
    "ct-w8a16-row": compressed_integers(bits=8, group=0, dtype=torch.float16),
    "ct-w8a16-zeros": compressed_integers(bits=8, has_zeros=True),
    "ct-w4a8": compressed_integers(inputs=PER_TOKEN, round_input=round_to_fp8),
    "ct-fp8-tensor": compressed_fp8("tensor", STATIC, round_statically),
    "ct-fp8-output": compressed_fp8("output", PER_TOKEN, round_to_fp8),
    "ct-fp8-block": compressed_fp8("block", PER_GROUP, round_groups),
    "ct-fp8a16-tensor": compressed_fp8("tensor"),
    "ct-fp8a16-block": compressed_fp8("block"),
    "ct-nvfp4a16": Format(compressed("nvfp4-pack-quantized", NVFP4), partial(fp4, producer="ct")),
    "ct-nvfp4": Format(
        compressed("nvfp4-pack-quantized", NVFP4, NVFP4 | {"dynamic": "local"}),
        partial(fp4, producer="ct", is_calibrated=True),
    ),
    "ct-mxfp4a16": Format(compressed("mxfp4-pack-quantized", MXFP4), partial(fp4, producer="mx")),
    "gptq": gptq_format(),
    "gptq-8-bits-head": gptq_format(bits=8, has_quantized_head=True),
    "gptq-g16": gptq_format(group=16),
    "gptq-act-order": gptq_format(act_order=True),
    "gptq-act-order-zeros": gptq_format(group=64, has_zeros=True, act_order=True),
    "gptq-v2-zeros": gptq_format(has_zeros=True, version="gptq_v2"),
    "gptq-8-bits-row-zeros": gptq_format(bits=8, group=0, has_zeros=True),
    "awq": Format(
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}, awq, dtype=torch.float16
    ),
    "auto-round-gptq": Format(AUTO_ROUND | {"sym": True, "packing_format": "auto_round:auto_gptq"}, gptq),
    "auto-round-awq": Format(AUTO_ROUND | {"sym": False, "packing_format": "auto_round:auto_awq"}, awq),
    "fp8-static": Format(
        {"quant_method": "fp8", "activation_scheme": "static"}, fp8_static, round_statically
    ),
    "fp8-block": Format(BLOCKS, fp8_blocks, round_groups),
    "fp8-block-ue8m0": Format(
        BLOCKS | {"scale_fmt": "ue8m0"}, fp8_blocks, partial(round_groups, to_power_of_two=True)
    ),
    "modelopt-fp8": Format(modelopt("FP8"), fp8_static, round_statically),
    "modelopt-fp8-output": Format(
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"), partial(fp8, per="output", scale_shape=(-1,)), round_to_fp8
    ),
    "modelopt-fp8-block": Format(modelopt("FP8_PB_WO"), modelopt_blocks, round_groups),
    "modelopt-int8": Format(modelopt("INT8_PB_WO", group_size=128), signed_bytes),
    "modelopt-nvfp4": Format(modelopt("NVFP4", group_size=16), partial(fp4, producer="modelopt")),
}
