"""Each format's layers, as vLLM's loaders shard and reload them."""

import dataclasses
import re
from types import SimpleNamespace

import pytest
import torch
from checkpoint_formats import FORMATS
from loaded_models import DEVICE, UNITS, Rank, random_input, relative_error
from safetensors.torch import load_file, save_file

QKV, DOWN = "model.layers.0.self_attn.qkv_proj", "model.layers.0.mlp.down_proj"
REFUSED_BY_VLLM = [name for name in FORMATS if re.match("gptq.*(zeros|order|g16)", name)]


@pytest.fixture(autouse=True)
def vllm_sees_hopper(monkeypatch):
    """vLLM knows W4A8 only there."""
    if DEVICE.type == "cpu":
        from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

        config = compressed_tensors.CompressedTensorsConfig
        monkeypatch.setattr(config, "_check_scheme_supported", staticmethod(lambda *_, **__: True))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("name", FORMATS)
def test_every_rank_has_its_part_of_each_layer(tmp_path, monkeypatch, name):
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "CutlassW4A8LinearKernel")  # Or W4A8 may be less exact.
    weights = FORMATS[name].write(tmp_path / "model")
    for rank, ranks in ((0, 1), (0, 2), (1, 2)):
        Rank(tmp_path / "model", rank, ranks).assert_right(weights, FORMATS[name])


@pytest.mark.parametrize(
    ("is_hopper", "disabled", "dtype", "scheme"),
    [
        (True, "", torch.bfloat16, "w4a8-fast"),
        (False, "", torch.bfloat16, "w4a8"),
        (True, "CutlassW4A8LinearKernel", torch.bfloat16, "w4a8"),
        (True, "", torch.float16, "w4a8"),
    ],
)
def test_w4a8_is_less_exact_only_where_vllms_own_would_be(
    tmp_path, monkeypatch, log, is_hopper, disabled, dtype, scheme
):
    platform = SimpleNamespace(is_cuda=lambda: True, is_device_capability=lambda _: is_hopper)
    monkeypatch.setattr(
        "vllm.model_executor.kernels.linear.mixed_precision.cutlass.current_platform", platform
    )
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", disabled)
    weights, _ = FORMATS["ct-w4a8"].write(tmp_path / "model")[DOWN]
    rank, x = Rank(tmp_path / "model", dtype=dtype), random_input(19, weights.shape[1], dtype)
    assert any("down_proj" in line and f"Scheme('{scheme}')" in line for line in log)
    assert any("may round" in line for line in log) == (scheme == "w4a8-fast")
    exact = FORMATS["ct-w4a8"].round_input(x.cpu()) @ weights.T
    bound = 2**-4 if scheme == "w4a8-fast" else 3 * UNITS[torch.bfloat16]
    assert relative_error(rank.apply(DOWN, x), exact) <= bound


@pytest.mark.parametrize("name", ["ct-w4a16-zeros-head", "awq", "gptq", "gptq-v2-zeros", "gptq-act-order"])
def test_a_shard_may_cut_a_group(tmp_path, name):
    weights = FORMATS[name].write(tmp_path / "model", width=5 * 128)
    for rank in (0, 1):
        Rank(tmp_path / "model", rank, 2).assert_right(weights, FORMATS[name])


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize(
    "name",
    [
        "ct-w4a16-zeros-head",
        "gptq-act-order-zeros",
        "awq",
        "ct-nvfp4",
        "ct-mxfp4a16",
        "fp8-static",
        "fp8-block",
    ],
)
def test_other_weights_reload_at_the_same_addresses(tmp_path, monkeypatch, name, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    weights = {model: FORMATS[name].write(tmp_path / model, seed) for seed, model in enumerate("ab")}
    rank = Rank(tmp_path / "a", 1, 2)
    addresses = {key: parameter.data_ptr() for key, parameter in rank.model.named_parameters()}
    for model in "ba":
        for parameter in rank.model.parameters():
            parameter.data.untyped_storage().fill_(0x3C)  # Sleep at level 2 loses all of it.
        rank.reload(tmp_path / model)
        assert {key: parameter.data_ptr() for key, parameter in rank.model.named_parameters()} == addresses
        rank.assert_right(weights[model], FORMATS[name])


@pytest.mark.parametrize("name", ["ct-w4a16", "awq", "gptq-v2-zeros", "ct-nvfp4a16", "ct-fp8-output"])
def test_a_layer_holds_one_copy_of_its_weights(tmp_path, name):
    FORMATS[name].write(tmp_path / "model")
    storages = [
        parameter.untyped_storage() for parameter in Rank(tmp_path / "model").layers[DOWN].parameters()
    ]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    tensors = load_file(tmp_path / "model" / "model.safetensors")
    assert held < 1.04 * sum(tensor.nbytes for key, tensor in tensors.items() if key.startswith(DOWN))


@pytest.mark.parametrize("name", ["ct-w4a16", "fp8-static", "fp8-block", "ct-nvfp4a16"])
def test_mla_gets_the_weights_of_its_projection(tmp_path, name):
    from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype
    from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

    weights, _ = FORMATS[name].write(tmp_path / "model")[DOWN]
    rank = Rank(tmp_path / "model")
    layer = rank.layers[DOWN]
    layer.is_mla_kv_b_proj = True  # As MLA marks it before loading.
    rank.reload(tmp_path / "model")
    assert (
        relative_error(get_and_maybe_dequant_weights(layer, torch.bfloat16), weights) < UNITS[torch.bfloat16]
    )
    assert _get_kv_b_proj_input_dtype(layer, use_fp8_prefill=True) == torch.bfloat16


@pytest.mark.parametrize("name", ["ct-w4a16", "gptq", "fp8-block"])
def test_batch_invariance(tmp_path, monkeypatch, name):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    FORMATS[name].write(tmp_path / "model")
    rank, x = Rank(tmp_path / "model"), random_input(300, 1024, FORMATS[name].dtype)
    assert rank.runs_on_garfish(DOWN)
    whole = rank.apply(DOWN, x)
    for tokens in (1, 9, 70):
        assert torch.equal(rank.apply(DOWN, x[-tokens:]), whole[-tokens:])


@pytest.mark.parametrize("name", ["gptq-act-order", "ct-fp8-tensor", "ct-w4a16"])
def test_dummy_weights_load(tmp_path, name):
    FORMATS[name].write(tmp_path / "model")
    assert Rank(tmp_path / "model", load_format="dummy").runs_on_garfish(DOWN)


@pytest.mark.parametrize(
    ("name", "scheme", "bits"),
    [
        (DOWN, "fp8_per_block", 4),
        (DOWN, "nvfp4_weight_only", 3),
        ("lm_head", "int8_per_channel_static", 6),
        ("lm_head", "int4_per_group_32_asym", 3),
    ],
)
def test_vllm_quantizes_a_dense_model_for_garfish(tmp_path, name, scheme, bits):
    """The scheme keeps so many bits of a product."""

    def dense(n, k, dtype):
        weights = (torch.randn(n, k) / k**0.5).to(dtype)
        return {"weight": weights}, weights

    checkpoint_format = dataclasses.replace(FORMATS["ct-w4a16-zeros-head"], settings=None, layer=dense)
    weights, _ = checkpoint_format.write(tmp_path / "model")[name]
    target = scheme if name == DOWN else {"weight": scheme}
    rank = Rank(tmp_path / "model", quantization_config={"targets": {name: target}})
    x = random_input(5, weights.shape[1], torch.bfloat16)
    assert rank.runs_on_garfish(name)
    assert relative_error(rank.apply(name, x), x.cpu().double() @ weights.double().T) < 2**-bits


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(f"{DOWN}.g_idx"), "g_idx of .*down_proj is missing"),
        (lambda tensors: tensors[f"{DOWN}.g_idx"].zero_(), "has a group of over 64 inputs"),
        (
            lambda tensors: tensors["model.layers.0.self_attn.k_proj.g_idx"].neg_().add_(7),
            "differ in their g_idx",
        ),
        (lambda tensors: tensors[f"{DOWN}.qzeros"][0, 0].fill_(-1), "has a zero point of 0"),
    ],
)
def test_gptq_that_would_be_misread_is_refused(tmp_path, change, message):
    FORMATS["gptq-act-order-zeros"].write(tmp_path / "model")
    edit_tensors(tmp_path / "model", change)
    with pytest.raises(ValueError, match=message):
        Rank(tmp_path / "model")


@pytest.mark.skipif(DEVICE.type == "cpu", reason="vLLM's kernels need a GPU")
@pytest.mark.parametrize("name", [name for name in FORMATS if name not in REFUSED_BY_VLLM])
def test_compiled_graphs_match_vllms_own_kernels(tmp_path, monkeypatch, name):
    from garfish.vllm._kernels import KERNELS

    checkpoint_format = FORMATS[name]
    checkpoint_format.write(tmp_path / "model")
    ours = Rank(tmp_path / "model")
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", ",".join(kernel.__name__ for kernel in KERNELS.values()))
    stock = Rank(tmp_path / "model")
    assert not stock.runs_on_garfish(QKV)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: ours.apply(QKV, x), fullgraph=True, dynamic=True)
    # vLLM rounds W4A8's scales to FP8, and on Hopper it ignores ue8m0.
    bound = 2**-4 if name in ("ct-w4a8", "fp8-block-ue8m0") else 6 * UNITS[checkpoint_format.dtype]
    for tokens in (2, 16, 300, 4099):  # For the most, FP8 layers may call cuBLASLt.
        x, graph = random_input(tokens, 512, checkpoint_format.dtype), torch.cuda.CUDAGraph()
        compiled(x)
        with torch.cuda.graph(graph):
            y = compiled(x)
        x.neg_()
        graph.replay()
        assert relative_error(y, stock.apply(QKV, x)) <= bound
