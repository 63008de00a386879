"""The training rows, as numbers."""

from typing import NamedTuple

from torch import Tensor

from ..._data.copies import first_copies
from .column import Column


class Table(NamedTuple):
    """Training rows.

    Attributes:
        x: Float64 ``(N, D)``.
        columns: What those hold.
        weight: Positive, ``(N,)``.
        groups: Rows that share one are held out together, ``(N,)``.
        is_measurement: False for an exact copy of an earlier row, ``(N,)``.
        blocks: Rows that share one are in the same fold, ``(N,)``. By default they are the groups.
    """

    x: Tensor
    columns: tuple[Column, ...]
    weight: Tensor
    groups: Tensor
    is_measurement: Tensor
    blocks: Tensor | None = None

    def one_of_each_group(self, is_chosen: Tensor) -> Tensor:
        """Return the numbers of the first chosen row in each group."""
        chosen = is_chosen.nonzero()[:, 0]
        return chosen[first_copies(self.groups[chosen].unique(return_inverse=True)[1])]

    def take(self, rows: Tensor) -> "Table":
        """Keep some rows, for a backtest, which has no blocks."""
        return Table(self.x[rows], self.columns, self.weight[rows], self.groups[rows], self.is_measurement[rows])
