"""What calibration keeps of the inputs that a layer has seen."""

import torch

_MOST_NORM_RATIO = 4


def _shares_of(x: torch.Tensor) -> torch.Tensor:
    """A column that shrinks rows far larger than the median one.

    In some layers a text's first token is a thousand times the others, and would be all that counts.
    """
    norms = x.norm(dim=1, keepdim=True)
    limit = _MOST_NORM_RATIO * norms.median()
    return torch.where(norms > limit, limit / norms, 1)


class Sizes:
    """Each input's sum of squares, and its largest magnitude."""

    def __init__(self, inputs: int, device: torch.device) -> None:
        self.squares = torch.zeros(inputs, dtype=torch.float32, device=device)
        self.largest = torch.zeros_like(self.squares)

    def add(self, x: torch.Tensor) -> None:
        if len(x := x.reshape(-1, len(self.squares))):
            self.squares += (x * _shares_of(x)).square().sum(0)
            self.largest = torch.maximum(self.largest, x.abs().amax(0))


class Moments:
    """Sums of the products of every two inputs."""

    def __init__(self, inputs: int, device: torch.device) -> None:
        self.tokens = 0
        self.products = torch.zeros(inputs, inputs, dtype=torch.float32, device=device)
        self.drift: torch.Tensor | None = None
        """The same between how far the inputs fall short of the dense model's, and the inputs."""

    def add(self, x: torch.Tensor, dense_x: torch.Tensor | None = None) -> None:
        if not len(x := x.reshape(-1, len(self.products))):
            return
        weighted = x * _shares_of(x).square()
        self.tokens += len(x)
        self.products.addmm_(x.T, weighted)
        if dense_x is not None:
            if self.drift is None:
                self.drift = torch.zeros_like(self.products)
            self.drift.addmm_((dense_x.reshape_as(x) - x).T, weighted)
