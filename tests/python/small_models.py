"""Small models of transformers with random weights, and checks of their logits."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import garfish.torch

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
# Each type's class, sizes, and number of layers once projections have been fused.
MODELS = {
    "llama": (transformers.AutoModelForCausalLM, SIZES, 8),
    "qwen2": (transformers.AutoModelForCausalLM, SIZES | {"tie_word_embeddings": True}, 8),
    "bert": (transformers.AutoModelForMaskedLM, SIZES, 8),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"d_model": 128, "d_ff": 256, "num_layers": 1, "d_kv": 16, "feed_forward_proj": "gated-gelu"},
        12,
    ),
}
UP = "model.layers.0.mlp.up_proj"
TOKENS = torch.arange(3, 27).view(2, 12)


def random_model(model_type="llama", **settings):
    model_class, sizes, _ = MODELS.get(model_type, MODELS["llama"])
    tokens = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(1)
    model = model_class.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes | tokens | settings)
    )
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.bfloat16().eval()


def logits_of(model, tokens=TOKENS):
    tokens = tokens.to(model.device)
    extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(tokens, **extra)[0].float().cpu()


def garfish_layers(model):
    return [module for module in model.modules() if isinstance(module, garfish.torch.Linear)]


def assert_matches_dequantized(model, dense, weights, tokens=TOKENS):
    """The logits are about as near to those of float32 as the dequantized model's are in the same type."""
    exact = copy.deepcopy(dense).float()
    for name, each in weights.items():
        exact.get_submodule(name).weight.data = torch.from_dlpack(each.dequantize())
    expected = logits_of(exact, tokens)
    for name, parameter in exact.named_parameters():
        dense.get_parameter(name).data.copy_(parameter)
    rounding_error = (logits_of(dense, tokens) - expected).norm()
    assert (logits_of(model, tokens) - expected).norm() <= 2 * rounding_error


def largest_tensor(function):
    """The bytes of the largest tensor that the function makes."""

    class LargestTensor(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and not result.is_meta:
                self.size = max(self.size, result.untyped_storage().nbytes())
            return result

    with pytest.MonkeyPatch.context() as patch, LargestTensor() as largest:
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # The mode sees one thread.
        function()
    return largest.size


def weights_in(folder):
    checkpoint = garfish.Checkpoint(folder)
    return {name: checkpoint.weights(name) for name in checkpoint.layers}


def quantized_folder(command, model, work, *options):
    model.save_pretrained(work / "dense")
    command("quantize", work / "dense", "-o", work / "checkpoint", *options)
    return work / "checkpoint"


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
