"""Categorical columns as numbers: target encoding, dummy variables, and codes for the networks' embeddings.

The target encoding of a level l with n rows is its mean target, shrunk towards the overall mean m:

    e(l) = Σ (y - m) / (n + λ),    over the rows of l

λ is the variance within the levels over that between them, as in a model of random intercepts. It is cross-fitted: a
training row's encoding comes from the other folds. A column with few levels gets dummy variables instead.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._data.folds import Folds
from ..._utils.privacy import MIN_CELL
from .scaling import Select

# A level with fewer rows shares its vector with the other rare ones. Its own would be learned by heart.
_MIN_ROWS = 20
# The rows' worth of the overall mean that a level's mean gets is estimated, between these.
_MIN_PRIOR_ROWS, _MAX_PRIOR_ROWS = 0.5, 100.0


class Lookup(nn.Module):
    """Replaces codes by values.

    Args:
        columns: For each output, the column that holds its codes.
        num_levels: For each output, the number of codes L.

    Attributes:
        values: For each output in turn, the value of an unknown code and then those of the L others.
    """

    values: Tensor
    _sizes: Tensor
    _starts: Tensor

    def __init__(self, columns: Sequence[int], num_levels: Sequence[int]) -> None:
        super().__init__()
        self.columns, self.num_levels, self.select = list(columns), list(num_levels), Select(columns)
        *starts, length = accumulate((size + 1 for size in num_levels), initial=0)
        self.register_buffer("_sizes", torch.tensor(self.num_levels, dtype=torch.long), persistent=False)
        self.register_buffer("_starts", torch.tensor(starts, dtype=torch.long), persistent=False)
        self.register_buffer("values", torch.zeros(length, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, len(columns))``."""
        codes = self.select(x)
        codes = torch.where((codes >= 0) & (codes < self._sizes), codes, -1.0)
        return self.values[self._starts + 1 + codes.long()]


class Indicators(nn.Module):
    """For each of some columns, 1 where it holds a given code."""

    _codes: Tensor

    def __init__(self, columns: Sequence[int], codes: Sequence[int]) -> None:
        super().__init__()
        self.columns, self.codes, self.select = list(columns), list(codes), Select(columns)
        self.register_buffer("_codes", torch.tensor(self.codes, dtype=torch.long), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, len(columns))``."""
        return (self.select(x) == self._codes).double()


class Factor(NamedTuple):
    """A categorical column: its index, each row's level, and the number of levels. Level 0 is the unknown one."""

    column: int
    of_rows: Tensor
    size: int

    def totals(self, values: Tensor) -> Tensor:
        """Add up values ``(N, T)`` by level."""
        return values.new_zeros(self.size, values.size(-1)).index_add(0, self.of_rows, values)


class EncodedColumn(NamedTuple):
    """One input from a column of levels: its value for each level, and for each training row."""

    column: int
    values: Tensor
    of_rows: Tensor


def target_encoding(levels: Factor, targets: Tensor, weight: Tensor, folds: Folds) -> list[EncodedColumn]:
    """Return each target's shrunken mean by level, and if some levels are rare, how rare each one is."""

    def by_level(weight: Tensor) -> Tensor:
        prior_rows = _shrinkage_rows(levels._replace(of_rows=levels.of_rows[weight > 0]), targets[weight > 0])
        center = weight @ targets / weight.sum()
        weight = weight * (levels.of_rows > 0)  # The unknown level may be that of one row.
        counts, centred = levels.totals(weight[:, None]), targets - center
        means = levels.totals(weight[:, None] * centred) / (counts + prior_rows)
        return torch.cat([means, (1 + counts).rsqrt()], dim=-1)

    values = by_level(weight)
    of_rows = values[levels.of_rows]
    for rows in folds.parts():
        of_rows[rows] = by_level(weight.index_fill(0, rows, 0))[levels.of_rows[rows]]
    is_rare = (levels.of_rows.bincount()[levels.of_rows] < _MIN_ROWS) | (levels.of_rows == 0)
    has_rare_levels = is_rare.sum() >= _MIN_ROWS
    width = targets.size(-1) + int(has_rare_levels)
    return [EncodedColumn(levels.column, values[:, index], of_rows[:, index]) for index in range(width)]


def dummy_encoding(levels: Factor) -> list[EncodedColumn]:
    """Return a centred indicator for each level that is not implied by the others. The unknown one gets the centre."""
    shares = levels.of_rows.bincount(minlength=levels.size) / len(levels.of_rows)
    values = 2 * (torch.eye(levels.size, dtype=torch.float64, device=shares.device) - shares)
    values[0] = 0
    return [
        EncodedColumn(levels.column, column, column[levels.of_rows]) for column in values.mT[1 + (levels.size == 3) :]
    ]


def _shrinkage_rows(levels: Factor, targets: Tensor) -> Tensor:
    """Return the variance within the levels over that between them."""
    counts = levels.totals(torch.ones_like(targets[:, :1]))
    residuals = targets - (levels.totals(targets) / counts)[levels.of_rows]
    total = targets.var(0, correction=0).sum()
    # One more row, of the whole variance, stands in where no level has two.
    within = (residuals.square().sum() + total) / (len(targets) - counts.count_nonzero() + 1)
    ratio = within / (total - within).clamp_min(0)
    return ratio.nan_to_num(_MAX_PRIOR_ROWS).clamp(_MIN_PRIOR_ROWS, _MAX_PRIOR_ROWS)


def embedding_codes(levels: Factor) -> list[EncodedColumn]:
    """Number the frequent levels. The others share a code if they have enough rows, and else get -1."""
    counts = levels.of_rows.bincount(minlength=levels.size)
    is_frequent = counts >= min(_MIN_ROWS, MIN_CELL + len(levels.of_rows) // 50)
    num_frequent = int(is_frequent.sum())
    has_pool = counts[~is_frequent].sum() >= _MIN_ROWS
    codes = torch.where(is_frequent, is_frequent.cumsum(0) - 1, num_frequent if has_pool else -1).double()
    return [EncodedColumn(levels.column, codes, codes[levels.of_rows])] if num_frequent else []
