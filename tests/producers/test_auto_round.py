"""What AutoRound makes of a real model opens, and holds the weights that AutoRound rounds it to."""

import auto_round
import pytest
import torch
import transformers
from safetensors.torch import load_file


def quantizer_of_first_block(source, symmetric):
    """It rounds to nearest, so two runs agree. In float32 a code times its 16-bit scale is exact."""
    return auto_round.AutoRound(
        transformers.AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=1, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(source),
        group_size=64,
        sym=symmetric,
        iters=0,
        disable_opt_rtn=True,
        dataset=["A garfish is a slender fish."],  # Its default is a download.
        device_map="cpu",
        amp=False,
    )


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("format_name", ["auto_round", "auto_gptq", "auto_awq"])
def test_weights_match(garfish, real_model, tmp_path, format_name, symmetric):
    model, _ = quantizer_of_first_block(real_model, symmetric).quantize()
    own = {name: weight for name, weight in model.state_dict().items() if name.endswith("_proj.weight")}
    assert len(own) == 7

    quantizer_of_first_block(real_model, symmetric).quantize_and_save(str(tmp_path / "model"), format_name)
    (config,) = (tmp_path / "model").rglob("config.json")  # It names a subfolder after the scheme.
    garfish("dequantize", config.parent, "-o", tmp_path / "dense")
    found = load_file(tmp_path / "dense")
    torch.testing.assert_close({name: found[name] for name in own}, own, rtol=0, atol=0)
