"""Tells transformers what a model with Garfish layers can do."""

from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin


class GarfishQuantizer(HfQuantizer):
    """Such a model can be compiled, but neither trained nor saved as a checkpoint."""

    is_compileable = True
    is_trainable = False

    def is_serializable(self) -> bool:
        return False


def mark_as_quantized(model: PreTrainedModel) -> None:
    model.hf_quantizer = GarfishQuantizer(QuantizationConfigMixin(quant_method="garfish"))
