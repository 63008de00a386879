"""Data sets with each observation once. A copy of a row is no further evidence."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._data.copies import agree_by_chance
from .._data.rows import Rows
from .._data.sketches import row_keys, sketch, units_of
from .._data.sources import Source
from .._utils.inputs import leaves
from .._utils.memory import CHUNK_ROWS


class DistinctRows:
    """Reads sources in turn. Of rows that are copies of one another, only the first is given.

    A row with no known target is left out.

    Attributes:
        count: The rows that are given.
        row_numel: The numbers in the inputs of one row.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = [source.once() for source in sources]
        self.row_numel = sum(part.numel() for part in leaves(sources[0].example()))
        found = [sketch(rows) for source in self._sources for rows in _known_rows(source)]
        if not found:
            raise ValueError("Every target is NaN, so there is nothing to learn from.")
        sketches = torch.cat(found)
        units, keys = units_of(sketches), row_keys(sketches)
        unit_size, (_, same, num_same) = units.bincount()[units], keys.unique(return_inverse=True, return_counts=True)
        # Replicates that differ in their targets, and the cells of a grid, are observations of their own.
        is_copy = (unit_size > 1) & (unit_size == num_same[same]) & ~agree_by_chance(sketches[:, :-1], sketches[:, -1])
        self._copied = keys[is_copy].unique()
        self.count = int((~is_copy).sum()) + len(self._copied)

    def passes(self) -> list[Iterator[Rows]]:
        """Return one pass over each source, to be read in turn."""
        given: set[int] = set()
        return [self._without(source, given) for source in self._sources]

    def _without(self, source: Source, given: set[int]) -> Iterator[Rows]:
        for rows in _known_rows(source):
            keys = row_keys(sketch(rows))
            keeps = ~torch.isin(keys, self._copied)
            for place in (~keeps).nonzero().squeeze(-1).tolist():
                keeps[place] = int(keys[place]) not in given
                given.add(int(keys[place]))
            if keeps.any():
                yield _where(rows, keeps)


def _known_rows(source: Source) -> Iterator[Rows]:
    for rows in source.chunks(CHUNK_ROWS):
        is_known = ~rows.y.isnan().movedim(rows.row_dim, 0).reshape(rows.num_rows, -1).all(-1)
        if is_known.any():
            yield _where(rows, is_known)


def _where(rows: Rows, is_kept: Tensor) -> Rows:
    return rows if is_kept.all() else rows.take(is_kept.nonzero().squeeze(-1).to(rows.y.device))
