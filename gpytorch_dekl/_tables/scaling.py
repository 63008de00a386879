"""Between the user's units and the standardised ones that the networks see."""

from typing import Self

import torch
from torch import Tensor, nn

from .._utils.checks import check_width


class InputScaler(nn.Module):
    """Standardises columns in float64, after a logarithm has drawn in what lies beyond ``linear_range`` spreads.

    Without it, a few outliers would squeeze all other rows into a range that the learners cannot resolve.
    """

    median: Tensor
    spread: Tensor
    mean: Tensor
    stddev: Tensor

    def __init__(self, in_features: int, linear_range: float) -> None:
        super().__init__()
        self.in_features, self.linear_range = in_features, linear_range
        for name, value in {"median": 0, "spread": 1, "mean": 0, "stddev": 1}.items():
            self.register_buffer(name, torch.full((in_features,), value, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        """Scale ``(..., N, D)``."""
        check_width(x, self.in_features)
        z = (x.to(self.median.dtype) - self.median) / self.spread
        inner = z.clamp(-self.linear_range, self.linear_range)
        return (inner + z.sign() * (z - inner).abs().log1p() - self.mean) / self.stddev

    def invert(self, scaled: Tensor) -> Tensor:
        """Undo the scaling of ``(..., D)``."""
        compressed = scaled * self.stddev + self.mean
        inner = compressed.clamp(-self.linear_range, self.linear_range)
        z = inner + compressed.sign() * (compressed - inner).abs().expm1()
        return self.median + (self.spread * z).nan_to_num()  # A constant column's spread is endless.


class Clamp(nn.Module):
    """Keeps each column between two ends. NaN stays NaN."""

    low: Tensor
    high: Tensor

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.in_features = in_features
        for name in ("low", "high"):
            self.register_buffer(name, torch.zeros(in_features, dtype=torch.float64))

    @classmethod
    def of(cls, ends: Tensor) -> Self:
        """Take the ends ``(2, D)``."""
        clamp = cls(ends.size(-1))
        clamp.low, clamp.high = map(Tensor.clone, ends)
        return clamp

    def forward(self, x: Tensor) -> Tensor:
        """Clamp ``(..., N, D)``."""
        return x.clamp(self.low, self.high)


class Excess(Clamp):
    """How far each column lies beyond its ends. NaN gives 0."""

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to the same shape."""
        return (x - super().forward(x)).nan_to_num()


class Radius(nn.Module):
    """One feature: the mean square of standardised columns, less its expectation, times ``scale``. Of format 1."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, 1)``."""
        return self.scale * (x.square().mean(-1, keepdim=True) - 1)
