"""Takes a tiny model through `garfish quantize`, and then through both ways of loading it in transformers."""

import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from tiny_models import tiny_model

from garfish.torch import from_pretrained

CAUSAL = transformers.AutoModelForCausalLM
IMAGE_TEXT = transformers.AutoModelForImageTextToText
TOKENS = torch.arange(5, 37).view(2, 16)
OBSTACLE = "transformers cannot load"


class RefusedError(Exception):
    """Its message names what stands in the way."""


def logits_of(model):
    """Of text alone, unless the model cannot do without an image."""
    inputs = {"input_ids": TOKENS, "use_cache": False}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    if model.main_input_name == "pixel_values":
        size = model.config.vision_config.image_size
        inputs["pixel_values"] = torch.linspace(-1, 1, 6 * size**2).view(2, 3, size, size).to(model.dtype)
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
        with warnings.catch_warnings(action="ignore"):
            tiny_model(auto_class, model_type, **changes).save_pretrained(folder / "dense")
            model, loading = auto_class.from_pretrained(folder / "dense", output_loading_info=True)
            if loading["missing_keys"]:
                raise ValueError(f"its own file lacks {min(loading['missing_keys'])}")
            expected = logits_of(model)
            try:
                rounded = logits_of(model := auto_class.from_pretrained(folder / "dense", dtype=torch.float16))
            except RuntimeError:  # Some models keep layers in float32 then, and do not convert their inputs.
                rounded = logits_of(model := auto_class.from_pretrained(folder / "dense", dtype=torch.bfloat16))
        if not (rounding := error_of(rounded, expected)) < 0.05:
            raise ValueError(f"{model.dtype} changes its logits by {rounding:.0%}")
        return cls(auto_class, folder, expected, model.dtype, rounding)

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

    def check_transformers(self, **options):
        try:
            model, loading = self.auto_class.from_pretrained(self.output, output_loading_info=True, **options)
        except ValueError as error:
            if OBSTACLE not in str(error):
                raise
            raise RefusedError(next(line for line in str(error).splitlines() if OBSTACLE in line)) from None
        assert not loading["missing_keys"]
        assert error_of(logits_of(model), self.expected) < 1e-4
