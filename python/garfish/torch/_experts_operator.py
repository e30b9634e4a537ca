"""The operators `torch.ops.garfish.experts(x, ids, weights, packed, ...)` and `choose_experts`."""

import torch
from torch.utils.dlpack import to_dlpack

from garfish import _core
from garfish._core import Expert, ExpertsSpec, Mixture
from garfish.torch._dispatch import BaseOperator, define, evenly_spaced, refuse_gradients
from garfish.torch._tensors import current_stream


class ExpertsOperator(BaseOperator[ExpertsSpec, _core.Experts]):
    """One kind of layer of experts, for engines that keep packed weights in tensors of their own.

    `batch_invariant` gives a row the same bits in any batch.
    """

    _spec_class, _layer_class = ExpertsSpec, _core.Experts
    _options = ("batch_invariant",)

    def __init__(self, spec: ExpertsSpec, *, batch_invariant: bool = False) -> None:
        super().__init__(spec, batch_invariant)

    def __call__(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        packed: torch.Tensor,
        *,
        residual: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """For each row of x, the weighted sum of its experts plus any residual, on the current stream.

        x is [..., H]. `ids` is [..., top_k] of int32 or int64, and `weights` the same of float32, float16 or
        bfloat16. An id that is not among the layer's experts adds nothing. `out_dtype` may be torch.float32.
        """
        return _experts(x, ids, weights, packed, self.description, residual, out_dtype)

    def pack(self, expert: Expert, index: int, packed: torch.Tensor) -> None:
        """Fills one expert's part of a tensor of uint8 or int32 that has `spec.packed_size` bytes.

        Indices start at 0 on every rank. If the expert is on the same GPU this only enqueues work on the
        current stream, which then still needs its memory.
        """
        _core.pack_expert(expert, self.spec, index, to_dlpack(packed), stream=current_stream(packed))
        if index == 0:  # Once for a layer is enough.
            self.prepare(packed.device)


def choose_experts(
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
    choice_bias: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`garfish.choose_experts` on the current stream: ids of int32, and their weights of float32."""
    return _choose_experts(logits, top_k, scoring, renormalize, scale, choice_bias)


def _mix(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    packed: torch.Tensor,
    description: str,
    residual: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    refuse_gradients(x, weights, residual)
    # The library folds leading dimensions into rows, so it would not see that they differ.
    if not x.shape[:-1] == ids.shape[:-1] == weights.shape[:-1]:
        raise ValueError(
            f"x is {list(x.shape)}, ids {list(ids.shape)} and weights {list(weights.shape)},"
            " but they may differ only in their last dimension"
        )
    plan = ExpertsOperator._plan(description, packed.device)
    y = x.new_empty((*x.shape[:-1], plan.spec.hidden_size), dtype=out_dtype)
    plan.with_buffer(to_dlpack(packed))(
        to_dlpack(evenly_spaced(x)),
        to_dlpack(evenly_spaced(ids)),
        to_dlpack(evenly_spaced(weights)),
        **plan.output_options(y, y.numel() // plan.spec.hidden_size, residual, out_dtype),
    )
    return y


def _fake_mix(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    packed: torch.Tensor,
    description: str,
    residual: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    refuse_gradients(x, weights, residual)
    columns = ExpertsOperator.described_by(description).spec.hidden_size
    torch._check(x.shape[-1] == columns, lambda: f"x has {x.shape[-1]} columns but must have {columns}")
    return x.new_empty(x.shape, dtype=out_dtype)


def _new_routing(logits: torch.Tensor, top_k: int, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_gradients(logits)
    if not 1 <= top_k <= Mixture.max_top_k:
        raise ValueError(f"top_k is {top_k} but must be from 1 to {Mixture.max_top_k}")
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def _choose(
    logits: torch.Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    scale: float,
    choice_bias: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    ids, weights = _new_routing(logits, top_k)
    _core.choose_experts(
        to_dlpack(evenly_spaced(logits)),
        top_k,
        scoring=scoring,
        renormalize=renormalize,
        scale=scale,
        choice_bias=None if choice_bias is None else to_dlpack(choice_bias),
        ids=to_dlpack(ids),
        weights=to_dlpack(weights),
        stream=current_stream(logits),
    )
    return ids, weights


_experts = define(
    "experts(Tensor x, Tensor ids, Tensor weights, Tensor packed, str description,"
    " Tensor? residual=None, ScalarType? out_dtype=None) -> Tensor",
    _mix,
    _fake_mix,
)
_choose_experts = define(
    "choose_experts(Tensor logits, int top_k, str scoring, bool renormalize, float scale,"
    " Tensor? choice_bias) -> (Tensor, Tensor)",
    _choose,
    _new_routing,
)
