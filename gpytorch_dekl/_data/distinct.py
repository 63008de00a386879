"""Data with each observation once. A copy of a row is no further evidence."""

from collections.abc import Callable, Iterable, Iterator

import torch

from .copies import agree_by_chance, label_copies
from .rows import Rows
from .summaries import Summary


class DistinctRows:
    """The rows that have a target. Of those that are copies of one another, only the first is given.

    Args:
        read: Makes one pass over the rows.

    Attributes:
        count: The rows that are given.
    """

    def __init__(self, read: Callable[[], Iterable[Rows]]) -> None:
        self._read = read
        found = [Summary.of_rows(rows) for rows in self._with_targets()]
        if not found:
            raise ValueError("Every target is NaN, so there is nothing to learn from.")
        x, y, keys = Summary.joined(found)
        labels = label_copies(x, y[:, None])
        _, same, num_same = keys.unique(return_inverse=True, return_counts=True)
        # Replicates that differ in their targets, and the cells of a grid, are observations of their own.
        size = labels.bincount()[labels]
        is_copy = (size > 1) & (size == num_same[same]) & ~agree_by_chance(x, y)
        self._copied = keys[is_copy].unique()
        self.count = int((~is_copy).sum()) + len(self._copied)

    def __iter__(self) -> Iterator[Rows]:
        rows = self._with_targets()
        return self._without_copies(rows) if len(self._copied) else rows

    def _without_copies(self, chunks: Iterable[Rows]) -> Iterator[Rows]:
        given: set[int] = set()
        for rows in chunks:
            keys = Summary.of_rows(rows).keys
            keeps = ~torch.isin(keys, self._copied)
            for place in (~keeps).nonzero().squeeze(-1).tolist():
                keeps[place] = int(keys[place]) not in given
                given.add(int(keys[place]))
            if keeps.any():
                yield rows.where(keeps)

    def _with_targets(self) -> Iterator[Rows]:
        return (rows.where(has_target) for rows in self._read() if (has_target := rows.has_target).any())
