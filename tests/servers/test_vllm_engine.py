"""Whole engines: serving, several workers, adapters, reloading, and the compile cache."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
from checkpoint_formats import FORMATS
from engines import ENGINE, ON_GPU, assert_matches_transformers, in_own_process, run_once, scores_of, start
from safetensors.torch import load_file, save_file

ADAPTED = {"self_attn.q_proj": (512, 512), "self_attn.v_proj": (256, 512), "mlp.down_proj": (512, 1024)}


def written(name, folder, seed=0, architecture="Qwen3"):
    layers = FORMATS[name].write(folder, seed, architecture)
    return {f"{layer}.weight": weights for layer, (weights, _) in layers.items()}


def post(port, path, body):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        return json.load(response)


def test_vllm_serve_answers_from_a_real_model(garfish, real_model, tmp_path):
    folder, log = tmp_path / "model-w4a16", tmp_path / "log"
    garfish("quantize", real_model, "-o", folder, "--method", "minmax")
    garfish("dequantize", folder, "-o", tmp_path / "dense")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--host", "127.0.0.1"]
    for name, value in (ENGINE | {"port": port}).items():
        option = name.replace("_", "-")
        command += (
            [f"--{option}" if value else f"--no-{option}"]
            if isinstance(value, bool)
            else [f"--{option}={value}"]
        )
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 900
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            request = {
                "prompt": "The capital of France is",
                "max_tokens": 12,
                "temperature": 0,
                "logprobs": 5,
            }
            ids = {"return_tokens_as_token_ids": True, "return_token_ids": True}
            (answer,) = post(port, "/v1/completions", request | ids)["choices"]
        finally:
            server.terminate()

    assert len(answer["text"].split()) > 6
    places = enumerate(answer["logprobs"]["top_logprobs"], len(answer["prompt_token_ids"]) - 1)
    scores = [
        (place, int(token.removeprefix("token_id:")), score)
        for place, likeliest in places
        for token, score in likeliest.items()
    ]
    tokens = answer["prompt_token_ids"] + answer["token_ids"]
    assert_matches_transformers((tokens, scores), folder, load_file(tmp_path / "dense"))
    lines = [line for line in log.read_text().splitlines() if "Garfish" in line and "fuses" not in line]
    assert len(lines) == 4
    assert any("runs model.layers.*.mlp.down_proj: 576x1536, Scheme('w4a16'" in line for line in lines)


def test_two_spawned_workers(tmp_path, monkeypatch):
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    monkeypatch.delenv("GARFISH_VLLM")  # vLLM alone refuses this checkpoint.
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    weights = written("gptq-act-order-zeros", tmp_path / "model")
    result = in_own_process(run_once, tmp_path / "model", {"tensor_parallel_size": 2})
    assert_matches_transformers(result, tmp_path / "model", weights)


def write_adapter(folder, size):
    """Returns what it adds to the weights."""
    folder.mkdir()
    targets = [name.partition(".")[2] for name in ADAPTED]
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    tensors, changes = {}, {}
    for name, (outputs, inputs) in ADAPTED.items():
        down, up = (
            (torch.randn(8, inputs) / inputs**0.5).bfloat16(),
            (size * torch.randn(outputs, 8)).bfloat16(),
        )
        layer = f"model.layers.0.{name}"
        tensors |= {
            f"base_model.model.{layer}.lora_A.weight": down,
            f"base_model.model.{layer}.lora_B.weight": up,
        }
        changes[f"{layer}.weight"] = up.double() @ down.double()
    save_file(tensors, folder / "adapter_model.safetensors")
    return changes


def run_with_adapters(work):
    engine = start(work / "model", enable_lora=True, max_lora_rank=8)
    from vllm.lora.request import LoRARequest

    requests = [
        None,
        LoRARequest("zeros", 1, str(work / "zeros")),
        LoRARequest("other", 2, str(work / "other")),
    ]
    return [scores_of(engine, lora_request=request) for request in requests]


def test_lora(tmp_path):
    weights = written("ct-w4a16", tmp_path / "model", architecture="Qwen2")  # It runs on transformers' code.
    write_adapter(tmp_path / "zeros", 0)
    changes = write_adapter(tmp_path / "other", 0.2)
    base, zeros, other = in_own_process(run_with_adapters, tmp_path)
    assert zeros == base
    assert_matches_transformers(base, tmp_path / "model", weights)
    adapted = {name: matrix + changes.get(name, 0) for name, matrix in weights.items()}
    assert_matches_transformers(other, tmp_path / "model", adapted)


def run_with_reloads(work):
    engine = start(work / "a", enable_sleep_mode=ON_GPU)
    results = [scores_of(engine)]
    for model in "ba":
        if ON_GPU:
            engine.sleep(level=2)
            engine.wake_up()
        engine.collective_rpc("reload_weights", kwargs={"weights_path": str(work / model)})
        results.append(scores_of(engine))
    return results


def test_sleeping_and_reloading(tmp_path):
    """On a GPU, the graphs that were captured with the first weights replay with the others."""
    weights = {name: written("gptq-act-order-zeros", tmp_path / name, seed) for seed, name in enumerate("ab")}
    first, other, again = in_own_process(run_with_reloads, tmp_path)
    assert again == first
    assert_matches_transformers(first, tmp_path / "a", weights["a"])
    assert_matches_transformers(other, tmp_path / "b", weights["b"])


def test_the_compile_cache_tells_kernels_apart(tmp_path, monkeypatch, capfd):
    """vLLM's CUDA wheel has few kernels for a CPU, and there it names its graphs but cannot save them."""
    weights = written("ct-w4a16" if ON_GPU else "ct-fp8a16-tensor", tmp_path / "model")
    graphs = Path(os.environ["VLLM_CACHE_ROOT"], "torch_compile_cache", "torch_aot_compile")
    earlier, compiled = set(graphs.glob("*")), {"enforce_eager": False, "compilation_config": {"mode": 3}}
    for mode, count, is_cached in (("0", 1, False), ("1", 2, False), ("1", 2, True), ("0", 2, True)):
        monkeypatch.setenv("GARFISH_VLLM", mode)
        result = in_own_process(run_once, tmp_path / "model", compiled)
        assert_matches_transformers(result, tmp_path / "model", weights)
        log = "".join(capfd.readouterr())
        assert ("Garfish" in log) == (mode == "1")
        assert len(set(graphs.glob("*")) - earlier) == count
        assert ("Directly load AOT" in log) == (is_cached and ON_GPU)
