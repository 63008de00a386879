"""Categorical columns as numbers: target encoding, dummy variables, and codes for the networks' embeddings.

The target encoding of a level l with n rows is its random intercept, as in a mixed model:

    e(l) = Σ r / (n + λ),    over the rows of l

λ is the variance within the levels over that between them. The residuals r are what a ridge regression on the numbers
and the columns of fewer levels leave of the targets. So a subject's encoding does not stand in for its age or its
treatment, which still speak for a new subject. It is cross-fitted: a training row's comes from the other folds.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._data.folds import Folds
from ..._utils.privacy import MIN_CELL
from ..._weights import Ridge
from .scaling import Select

# A level of fewer rows has no vector of its own, which would be learned by heart. A small table asks for fewer.
_MIN_ROWS = 20
# The rows' worth of the overall mean that a level's mean gets is estimated, up to this. So a level of very many rows
# keeps an effect that is too small to show in the total variance.
_MAX_PRIOR_ROWS = 100.0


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


def target_encodings(
    factors: list[Factor], features: Tensor, targets: Tensor, weight: Tensor, folds: Folds
) -> list[EncodedColumn]:
    """Return each factor's T encodings in turn. The features ``(N, F)`` stand for the numbers."""

    def intercepts(weight: Tensor) -> list[Tensor]:
        root, centred = weight.sqrt()[:, None], targets - weight @ targets / weight.sum()
        residuals, by_factor = centred - features @ Ridge(root * features).solve(root * centred)[0], []
        for levels in factors:
            prior_rows = _shrinkage_rows(levels._replace(of_rows=levels.of_rows[weight > 0]), residuals[weight > 0])
            known = (weight * (levels.of_rows > 0))[:, None]  # The unknown level may be that of one row.
            by_factor.append(levels.totals(known * residuals) / (levels.totals(known) + prior_rows))
            residuals = residuals - by_factor[-1][levels.of_rows]
        return by_factor

    of_rows = targets.new_empty(len(factors), *targets.shape)
    for rows in folds.parts():
        for levels, own, values in zip(factors, of_rows, intercepts(weight.index_fill(0, rows, 0)), strict=True):
            own[rows] = values[levels.of_rows[rows]]
    return [
        EncodedColumn(levels.column, *of_target)
        for levels, own, values in zip(factors, of_rows, intercepts(weight), strict=True)
        for of_target in zip(values.mT, own.mT, strict=True)
    ]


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
    return ratio.nan_to_num(_MAX_PRIOR_ROWS).clamp_max(_MAX_PRIOR_ROWS)


def embedding_codes(levels: Factor) -> list[EncodedColumn]:
    """Number the frequent levels. The others get -1."""
    counts = levels.of_rows.bincount(minlength=levels.size)
    is_frequent = counts >= min(_MIN_ROWS, MIN_CELL + len(levels.of_rows) // 50)
    codes = torch.where(is_frequent, is_frequent.cumsum(0) - 1, -1).double()
    return [EncodedColumn(levels.column, codes, codes[levels.of_rows])] if is_frequent.any() else []
