"""Robust standardisation of a table's numbers, which may hold NaN, and the clamps that keep them in their range.

With a centre c and a spread s from the column winsorised at its first and last deciles, z = (x - c) / s. Beyond the
linear range r, the scaled value is sign(z)·(r + log(1 + |z| - r)).
"""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ..._utils.checks import check_width
from ..._utils.memory import by_columns
from ..._utils.privacy import roughly
from ..._utils.scales import are_close, lower_median, moments

# Within this many robust deviations of the centre, a column is only shifted and scaled.
_LINEAR_RANGE = 3.0
# The deviation of a standard normal distribution that is clamped to its first and ninth deciles.
_CLAMPED_NORMAL_STDDEV = 0.824


class Select(nn.Module):
    """Keeps some columns. With ``fills``, NaN becomes 0."""

    _index: Tensor

    def __init__(self, columns: Sequence[int], fills: bool = False) -> None:
        super().__init__()
        self.columns, self.fills = list(columns), fills
        self.register_buffer("_index", torch.tensor(self.columns, dtype=torch.long), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, len(columns))``."""
        chosen = x.index_select(-1, self._index)
        return chosen.nan_to_num() if self.fills else chosen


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

    @classmethod
    def of(cls, center: Tensor, spread: Tensor) -> Self:
        """Take each column's centre and spread, ``(D,)``. An infinite spread maps a column to zero."""
        scaler = cls(len(center), _LINEAR_RANGE).to(center.device)
        scaler.median, scaler.spread = center.clone(), spread.clone()
        return scaler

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
        return self.median + (self.spread * z).nan_to_num()  # A constant column's spread is infinite.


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


def scaler_of(x: Tensor) -> InputScaler:
    """Return the scaler for these rows. It maps a constant column to zero, whatever that holds later."""
    return InputScaler.of(*by_columns(_center_and_spread, x))


def _center_and_spread(x: Tensor) -> Tensor:
    """Both are averages over all rows. A quantile would be one row's value."""
    last = (~x.isnan()).sum(0).sub(1).clamp_min(0)
    low, high = x.sort(0).values.gather(0, (x.new_tensor([[0.1], [0.9]]) * last).round().long()).nan_to_num()
    center, stddev = moments(x.clamp(low, high))
    # In a column that mostly holds one value, such as a rare level's, the unit is a typical step away from it.
    steps = (x - center).abs().masked_fill(are_close(x, center), torch.nan)
    spread = torch.where(are_close(low, high), roughly(lower_median(steps)), stddev / _CLAMPED_NORMAL_STDDEV)
    return torch.stack([center, spread.nan_to_num(torch.inf)])
