"""The variance of extrapolation: a value that a column has never held adds as much as that column matters.

The latent function gains a term Σ a·e(x) over the columns, with standard normal weights a. For a column whose value
lies a distance d outside its range,

    e = min(slope·d, limit) + min(local_slope·d, roughness)

So e is zero inside the range, where the kernel block sees to gaps. A new level or a first missing value gives e the
column's whole effect. The slopes and the effects are permutation importances of the fitted mean.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from ..._utils.memory import CHUNK_ROWS
from ..._utils.privacy import GRID_STEP, MIN_CELL
from ..._utils.random import permutation
from ..._utils.scales import are_close, extremes, lower_median
from .._columns.table import Table
from .encoding import Encoding

# A prediction costs the square of the features, so the columns of a wide table share this many.
_MAX_FEATURES = 16
# The rows that measure each column's effect, and the most rows times columns.
_SAMPLE_ROWS, _MAX_SAMPLE_CELLS = 200, 20_000
# Nothing is known of a column that was constant. A change in it may bring half of the target's variance.
UNKNOWN_EFFECT = 0.5**0.5


class ExtrapolationFeatures(nn.Module):
    """How far each column lies from all its training values, in units of the error that this may bring.

    With standard normal weights they add a variance that keeps growing, as the error of a trend does. Column j goes
    to feature j mod ``out_features``, so a wide table has no more of them.

    Args:
        in_features: D.
        out_features: The number of features.

    Attributes:
        low: With ``high``, the ends of each column's values, ``(D,)``.
        slope: The error for each unit of distance from the nearer end, ``(D,)``.
        limit: The most that a column gives, ``(D,)``.
        if_missing: What NaN gives, ``(D,)``.
        local_slope: The error also grows this fast, ``(D,)``. A rough effect, as of a subject's number, soon
            decorrelates.
        roughness: The most that ``local_slope`` gives, ``(D,)``.
    """

    low: Tensor
    high: Tensor
    slope: Tensor
    limit: Tensor
    if_missing: Tensor
    local_slope: Tensor
    roughness: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        for name in ("low", "high", "slope", "limit", "if_missing", "local_slope", "roughness"):
            self.register_buffer(name, torch.zeros(in_features, dtype=torch.float64))

    def distance(self, x: Tensor) -> Tensor:
        """Return how far each value lies above its column's range, which is negative below it."""
        return x - x.clamp(self.low, self.high)

    def extend(self, column: int, high: float) -> None:
        """Move the upper end of a column's range."""
        self.high[column] = high

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, out_features)``."""
        distance = self.distance(x.nan_to_num())
        errors = (self.slope * distance).clamp(-self.limit, self.limit)
        errors = errors + (self.local_slope * distance).clamp(-self.roughness, self.roughness)
        errors = torch.where(x.isnan(), self.if_missing, errors)
        if self.in_features == self.out_features:
            return errors
        by_feature = pad(errors, (0, -self.in_features % self.out_features)).unflatten(-1, (-1, self.out_features))
        return torch.linalg.vector_norm(by_feature, dim=-2)  # In a plain sum, two columns' terms could cancel.


class Extrapolation(NamedTuple):
    """What shuffling the columns shows.

    Attributes:
        module: The features.
        trend: The slope of each of T outputs in each scaled number, ``(D, T)``.
        importances: The effect of each of the table's own columns, as a part of their sum.
    """

    module: ExtrapolationFeatures
    trend: Tensor
    importances: list[float]


@torch.no_grad()
def fit_extrapolation(
    table: Table, encoding: Encoding, predict: Callable[[Tensor], Tensor], generator: torch.Generator
) -> Extrapolation:
    """Take a function from the calendar's columns to standardised means ``(N, T)``.

    A column's effect is how much a prediction changes when the column takes another row's value.
    """
    x, numbers = encoding.calendar(table.x), encoding.scaled_columns
    size = max(2, min(_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // x.size(-1)))
    sample = x[permutation(len(x), x.device, generator)[:size]]
    permuted, baseline = sample.roll(1, 0), predict(sample)

    def changes_at(values: Tensor) -> Tensor:
        """Return ``(D, n, T)``, for each column alone at these values."""
        is_changed = torch.eye(x.size(-1), dtype=torch.bool, device=x.device).unsqueeze(-2)
        blocks = is_changed.split(max(1, CHUNK_ROWS // size))
        changed = torch.cat([predict(values.where(block, sample).flatten(0, 1)) for block in blocks])
        return changed.unflatten(0, (x.size(-1), -1)) - baseline

    changes = changes_at(permuted)
    effect = _root_mean_square(changes) / 2**0.5  # Of a difference of two.
    slope = (effect / ((permuted - sample).square().nanmean(0) / 2).sqrt()).nan_to_num(0, posinf=0)
    extrapolation = extrapolation_features(x, encoding, slope, effect, UNKNOWN_EFFECT)
    by_column = encoding.calendar.by_column(effect.square()).sqrt().round(decimals=9)  # Less is rounding error.
    importances = normalize(by_column, p=1, dim=0).tolist()
    if not numbers:
        return Extrapolation(extrapolation, baseline[:0], importances)

    steps = (encoding.scaler(permuted[:, numbers]) - encoding.scaler(sample[:, numbers])).nan_to_num().mT.unsqueeze(-1)
    trend = ((steps * changes[numbers]).sum(-2) / steps.square().sum(-2)).nan_to_num()
    line = steps * trend.unsqueeze(-2)
    linear_part = (line.square().sum(-2) / changes[numbers].square().sum(-2)).nan_to_num()
    extrapolation.roughness[numbers] = _root_mean_square(changes[numbers] - line)

    step_size = torch.zeros_like(effect)
    step_size[numbers] = 2 * GRID_STEP * encoding.scaler.spread
    inwards = -step_size * (sample - lower_median(sample)).sign()
    local = _root_mean_square(changes_at(sample + inwards))[numbers] / step_size[numbers]
    extrapolation.local_slope[numbers] = (local - slope[numbers]).clamp_min(0)
    return Extrapolation(extrapolation, linear_part * trend, importances)


def _root_mean_square(changes: Tensor) -> Tensor:
    return changes.square().mean((-2, -1)).sqrt()


def extrapolation_features(
    x: Tensor, encoding: Encoding, slope: Tensor, effect: Tensor, unknown_effect: float
) -> ExtrapolationFeatures:
    """A number gives ``slope`` times its distance. A new level or a first NaN gives ``effect``."""
    sizes, (low, high) = x.new_tensor(encoding.num_levels), extremes(x)
    is_category, is_constant = sizes > 0, are_close(low, high)
    margin = 8 * torch.finfo(torch.float32).eps * low.abs()  # A constant has not changed if it is only rounded.
    has_unknown_levels = (x < 0).sum(0) >= MIN_CELL
    low = torch.where(is_category, -has_unknown_levels.double(), low - margin)
    high = torch.where(is_category, sizes - 1, high + margin)
    if columns := encoding.scaled_columns:
        low[columns], high[columns] = encoding.scaler.invert(encoding.ranges[:, : len(columns)])

    extrapolation = ExtrapolationFeatures(x.size(-1), min(x.size(-1), _MAX_FEATURES)).to(x.device)
    extrapolation.low, extrapolation.high = low, high
    is_unknown = is_constant & ~(is_category & has_unknown_levels)
    effect, is_flag = torch.where(is_unknown, unknown_effect, effect), is_category | is_constant
    extrapolation.slope = torch.where(is_flag, 1 / torch.finfo(torch.float32).tiny, slope)
    extrapolation.limit = torch.where(is_flag, effect, torch.inf)
    extrapolation.if_missing = torch.where((x.isnan().sum(0) >= MIN_CELL) | is_constant, 0, effect)
    return extrapolation
