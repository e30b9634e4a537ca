"""Takes a tiny model through `garfish quantize`, and then through both ways of loading it in transformers."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from tiny_models import tiny_model

from garfish.torch import from_pretrained

CAUSAL = transformers.AutoModelForCausalLM
IMAGE_TEXT = transformers.AutoModelForImageTextToText
TOKENS = torch.arange(5, 37).view(2, 16)


class RefusedError(Exception):
    """transformers would not load a checkpoint."""


def logits_of(model):
    """Of text alone, unless the model cannot do without an image."""
    inputs = {"input_ids": TOKENS, "use_cache": False}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    if model.main_input_name == "pixel_values":
        size = model.config.vision_config.image_size
        images = torch.linspace(-1, 1, 6 * size**2).view(2, 3, size, size)
        inputs["pixel_values"] = images.to(model.get_input_embeddings().weight.dtype)
    if model.config.model_type == "instructblip":
        inputs["qformer_input_ids"] = TOKENS
    with torch.no_grad():
        return model(**inputs).logits.float().flatten(0, -2).nan_to_num(neginf=0).clamp(min=-1e4)


def error_of(logits, expected):
    """The median over tokens, since rounding may send a few to other experts."""
    return ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


@dataclass
class Trial:
    auto_class: type
    folder: Path
    expected: torch.Tensor
    dtype: torch.dtype
    rounding: float
    """What that type does to the dense model."""

    @classmethod
    def of(cls, auto_class, model_type, folder, **changes):
        """Raises whatever transformers does if it cannot build, save, load and run the dense model."""
        tiny_model(auto_class, model_type, **changes).save_pretrained(folder / "dense")
        model, loading = auto_class.from_pretrained(
            folder / "dense", dtype=torch.float32, output_loading_info=True
        )
        if loading["missing_keys"]:
            raise ValueError(f"its own file lacks {min(loading['missing_keys'])}")
        expected = logits_of(model)

        def rounding_in(dtype):
            return dtype, error_of(
                logits_of(auto_class.from_pretrained(folder / "dense", dtype=dtype)), expected
            )

        try:
            dtype, rounding = rounding_in(torch.float16)
        except RuntimeError:  # Some models then keep layers in float32, and do not convert their inputs.
            dtype, rounding = rounding_in(torch.bfloat16)
        if not rounding < 0.05:
            raise ValueError(f"{dtype} changes its logits by {rounding:.0%}")
        return cls(auto_class, folder, expected, dtype, rounding)

    @property
    def output(self):
        return self.folder / "quantized"

    def quantize(self, garfish, *options):
        """Returns the report."""
        shutil.rmtree(self.output, ignore_errors=True)
        return garfish("quantize", self.folder / "dense", "-o", self.output, *options)

    def check_garfish(self):
        model = from_pretrained(self.output, model_class=self.auto_class, device="cpu", dtype=self.dtype)
        assert any(type(module).__module__.startswith("garfish") for module in model.modules())
        assert error_of(logits_of(model), self.expected) < max(0.005, 3 * self.rounding)
        return model

    def load_in_transformers(self):
        """Any error will do for a refusal, but weights that are left random will not."""
        try:
            model, loading = self.auto_class.from_pretrained(self.output, output_loading_info=True)
        except (AttributeError, RuntimeError, ValueError) as error:
            raise RefusedError(str(error)) from error
        assert not loading["missing_keys"]
        return model

    def check_transformers(self):
        assert error_of(logits_of(self.load_in_transformers()), self.expected) < 1e-4
