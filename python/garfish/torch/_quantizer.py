"""Joins Garfish to transformers. Importing this imports transformers, and wraps some methods of its models.

transformers' hooks for quantizers would not do for loading: they show neither the checkpoint's tensors nor
the report of those that were missing, and they are taken for the formats that transformers knows.
"""

import contextlib
import contextvars
import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from transformers import PreTrainedModel
from transformers.quantizers import AutoQuantizationConfig, HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from garfish._core import Scheme
from garfish.torch._arguments import Request, is_read_by_garfish
from garfish.torch._dense_view import LikeLinear
from garfish.torch._experts import Experts
from garfish.torch._loading import load
from garfish.torch._packed import PackedModule
from garfish.torch._report import check_nothing_is_random, refuse, would_change_the_result


@dataclasses.dataclass
class GarfishConfig(QuantizationConfigMixin):
    """As the `quantization_config` of transformers' `from_pretrained`, loads the model onto Garfish.

    With a `scheme`, a dense model is quantized as `garfish quantize` would with that `method`, `include` and
    `skip`, one layer at a time. Without one, the checkpoint must be quantized already.

    `weight_only` keeps activations in 16 bits whatever the checkpoint asks, and `fast_w4a8` runs its w4a8
    layers as the less exact w4a8-fast. With `fuse`, projections that share an input become one layer where
    that is exact, and blocks of a known form apply their gates, norms and residuals inside the layers' calls.
    `batch_invariant` gives a row the same bits in any batch.
    """

    quant_method: str = dataclasses.field(default="garfish", init=False, repr=False)
    scheme: Scheme | str | None = None
    _: dataclasses.KW_ONLY
    method: str = "search"
    include: Sequence[str] = ()
    skip: Sequence[str] = ()
    weight_only: bool = False
    fast_w4a8: bool = False
    fuse: bool = True
    batch_invariant: bool = False

    default: ClassVar["GarfishConfig | None"] = None
    """For quantized checkpoints that are loaded without a config. `patch_transformers` sets it."""

    def __post_init__(self) -> None:
        if self.scheme is None and (self.include or self.skip):
            raise ValueError("include and skip choose the layers of a dense model, so they need a scheme")
        if self.scheme is not None and self.weight_only:
            raise ValueError("weight_only is for quantized checkpoints; choose a scheme such as 'fp8a16'")
        if self.scheme is not None and self.fast_w4a8:
            raise ValueError("fast_w4a8 is for quantized checkpoints; choose the scheme 'w4a8-fast'")


class GarfishQuantizer(HfQuantizer):
    """Such a model can be compiled and saved, but not trained."""

    is_compileable = True
    is_trainable = False

    def is_serializable(self) -> bool:
        return True


def mark_as_quantized(model: PreTrainedModel) -> None:
    model.hf_quantizer = GarfishQuantizer(QuantizationConfigMixin(quant_method="garfish"))


_own_from_pretrained = PreTrainedModel.from_pretrained.__func__
_own_finalize_loading = PreTrainedModel._finalize_model_loading
_own_config_from_dict = AutoQuantizationConfig.from_dict
_own_num_parameters = PreTrainedModel.num_parameters
_own_load_adapter = PreTrainedModel.load_adapter

_loader = contextvars.ContextVar[str | None]("loader", default=None)


@contextlib.contextmanager
def _loaded_by(loader: str) -> Iterator[None]:
    """Tells the methods below whose `from_pretrained` has called them."""
    token = _loader.set(loader)
    try:
        yield
    finally:
        _loader.reset(token)


@functools.wraps(_own_from_pretrained)
def _from_pretrained(
    cls: type[PreTrainedModel],
    pretrained_model_name_or_path: Any,  # noqa: ANN401
    *arguments: object,
    **options: Any,  # noqa: ANN401
) -> Any:  # noqa: ANN401
    name, given = pretrained_model_name_or_path, options.get("quantization_config")
    settings = GarfishConfig.default if given is None and name is not None else given
    if isinstance(settings, GarfishConfig):
        request = Request(cls, name, arguments, options)
        if given is not None or request.is_for_garfish():
            with _loaded_by("garfish"):
                return load(request, settings, functools.partial(_own_from_pretrained, cls, None, *arguments))
    with _loaded_by("transformers"):
        return _own_from_pretrained(cls, name, *arguments, **options)


@functools.wraps(_own_finalize_loading)
def _finalize_loading(model: PreTrainedModel, load_config: object, loading_info: Any) -> object:  # noqa: ANN401
    """transformers would spend minutes on random values for the tensors that Garfish then refuses."""
    if _loader.get() == "garfish":
        early, ties = copy.deepcopy(loading_info), model.all_tied_weights_keys
        model._adjust_missing_and_unexpected_keys(early)
        check_nothing_is_random(early.missing_keys - {*ties, *ties.values()}, early.mismatched_keys, model)
    return _own_finalize_loading(model, load_config, loading_info)


@functools.wraps(_own_config_from_dict)
def _config_from_dict(quantization_config_dict: dict[str, Any]) -> QuantizationConfigMixin:
    """lm-eval calls this on a checkpoint's own settings, and gives the result to `from_pretrained`."""
    default = None if _loader.get() == "transformers" else GarfishConfig.default
    if default is not None and is_read_by_garfish(quantization_config_dict):
        return default
    return _own_config_from_dict(quantization_config_dict)


@functools.wraps(_own_num_parameters)
def _num_parameters(
    model: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    count: int = _own_num_parameters(model, only_trainable, exclude_embeddings)
    for module in () if only_trainable else model.modules():
        if isinstance(module, Experts):
            count += module._parameter_count()
        elif isinstance(module, LikeLinear) and not getattr(module, "is_shared", False):
            count += sum(each.numel() for each in (module.weight, module.bias) if each is not None)
    return count


@functools.wraps(_own_load_adapter)
def _load_adapter(model: PreTrainedModel, *arguments: object, **options: object) -> object:
    """transformers only logs the tensors for which it finds no parameter, such as those of packed experts."""
    report = _own_load_adapter(model, *arguments, **options)
    if report is not None and any(isinstance(module, PackedModule) for module in model.modules()):
        lost = [name for name in report.unexpected_keys if would_change_the_result(name, model)]
        refuse(lost, "the adapter has tensors that Garfish's layers cannot take")
    return report


PreTrainedModel.from_pretrained = classmethod(_from_pretrained)  # type: ignore[arg-type]
PreTrainedModel._finalize_model_loading = staticmethod(_finalize_loading)
AutoQuantizationConfig.from_dict = staticmethod(_config_from_dict)
PreTrainedModel.num_parameters = _num_parameters
PreTrainedModel.load_adapter = _load_adapter
