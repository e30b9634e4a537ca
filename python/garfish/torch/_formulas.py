"""Finds out which of Garfish's formulas some code computes, by running it on test values."""

import math
from collections.abc import Callable

import torch
from torch.nn import functional

from garfish._core import Gate

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda gate: functional.relu(gate).square(),
}
_HUGE = 1e30


def apply_gate(formula: Gate, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    gate, up = gate.clamp(max=formula.limit), up.clamp(-formula.limit, formula.limit)
    is_silu = formula.activation == "silu"
    active = gate * torch.sigmoid(formula.slope * gate) if is_silu else _ACTIVATIONS[formula.activation](gate)
    return active * (up + formula.up_offset)


def find_gate(function: Callable[[torch.Tensor], torch.Tensor], columns: int) -> Gate | None:
    """The gate that `function` applies to [rows, 2 * columns] of float64, the gate's half first, or None.

    Each of its columns must be that gate of the same column of both halves, for values of every size.
    """

    def apply(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        result = function(torch.cat([gate, up], -1))
        return result.double() if result.shape == gate.shape else torch.full_like(gate, math.nan)

    # 0.5 is inside any limit in use. These values tell the formula's numbers, which the rest then tests.
    known = torch.tensor([[0.0], [0.5], [_HUGE]], dtype=torch.float64, device="cpu").expand(3, columns)
    at_zero, at_half, at_huge = apply(torch.full_like(known, 0.5), known)[:, 0].tolist()
    active = 2 * (at_half - at_zero)
    if not 0 < active < math.inf:
        return None
    up_offset, limit = at_zero / active, (at_huge - at_zero) / active
    numbers = {"limit": limit if limit < _HUGE / 2 else math.inf, "up_offset": up_offset}
    formulas = dict.fromkeys(_ACTIVATIONS, numbers)
    if 0.25 < active < 0.5:
        formulas["silu"] = numbers | {"slope": 2 * math.log(active / (0.5 - active))}
    # Code that computes in float32 blurs the numbers, so round ones are tried first.
    candidates = [
        Gate(name, **{key: float(f"{value:.{digits}g}") for key, value in settings.items()})
        for digits in (5, 17)
        for name, settings in formulas.items()
    ]

    generator = torch.Generator().manual_seed(0)
    sizes = torch.tensor([1e-3, 0.3, 1, 2, 4, 10, 1e3, 1e9], dtype=torch.float64, device="cpu")
    sizes = sizes.repeat(-(-256 // columns))[:, None]
    gate, up = (
        torch.randn(2, len(sizes), columns, generator=generator, dtype=torch.float64, device="cpu") * sizes
    )
    found, scale = apply(gate, up), gate.abs() * (up.abs() + abs(up_offset))
    for candidate in candidates:
        expected = apply_gate(candidate, gate, up)
        if candidate.limit > 0 and bool(
            ((found - expected).abs() <= 1e-6 * (expected.abs() + scale / 100)).all()
        ):
            return candidate
    return None


def find_norm(module: torch.nn.Module) -> tuple[float, float] | None:
    """The epsilon and the weight's offset, if the module is an RMSNorm with the parameter `weight`."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    parameters = dict(module.named_parameters())
    if not isinstance(epsilon, float) or list(parameters) != ["weight"] or parameters["weight"].ndim != 1:
        return None
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(5, len(parameters["weight"]), generator=generator, dtype=torch.float32, device="cpu")
    weight, x = values[0], (values[1:] + 0.5) * values.new_tensor([[math.sqrt(epsilon)], [1], [30], [1e6]])
    found = torch.func.functional_call(module, {"weight": weight}, x)
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    for offset in (0.0, 1.0):
        if torch.allclose(found, normed * (weight + offset), rtol=1e-5, atol=1e-5):
            return epsilon, offset
    return None
