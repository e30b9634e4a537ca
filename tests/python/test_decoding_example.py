"""examples/decode_llama, against transformers."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from small_models import quantized_folder, random_model

PROMPT = [5, 17, 3]


@pytest.mark.parametrize(("is_quantized", "is_tied"), [(True, False), (False, True)])
def test_it_decodes_as_transformers_does(command, tmp_path, is_quantized, is_tied):
    program = Path(os.environ["GARFISH_CLI"]).parent / "examples" / "decode_llama"
    if not program.exists():
        pytest.skip("the examples are not built beside the command")
    model = random_model(initializer_range=0.1, tie_word_embeddings=is_tied, rope_theta=500.0)
    folder = quantized_folder(command, model, tmp_path)
    if is_quantized:
        command("dequantize", folder, "-o", tmp_path / "values")
        model.float().load_state_dict(load_file(tmp_path / "values"), strict=False)
    arguments = [program, folder if is_quantized else tmp_path / "dense", *map(str, PROMPT)]
    tokens = list(
        map(int, subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split())
    )
    with torch.no_grad():
        logits = model.float()(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    assert len(tokens) == 12
    assert (logits[range(12), tokens] >= logits.amax(1) - 0.05 * logits.std()).all()
