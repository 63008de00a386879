"""Data sets with each observation once. A copy of a row is no further evidence."""

from collections.abc import Iterator, Sequence

import torch

from .._utils.rows import Rows
from .._utils.sketches import row_keys, sketch, units_of
from .._utils.sources import Source
from ._design import CHUNK_ROWS


class DistinctRows:
    """Reads sources in turn. Of rows that are copies of one another, only the first is given."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = [source.once() for source in sources]
        sketches = torch.cat([sketch(rows) for source in self._sources for rows in source.chunks(CHUNK_ROWS)])
        units, keys = units_of(sketches), row_keys(sketches)
        unit_size, (_, same, num_same) = units.bincount()[units], keys.unique(return_inverse=True, return_counts=True)
        # Replicates that differ in their targets, and the cells of a grid, are observations of their own.
        is_copy = (unit_size > 1) & (unit_size == num_same[same])
        self._copied = keys[is_copy].unique()
        self.count = int((~is_copy).sum()) + len(self._copied)

    def passes(self) -> list[Iterator[Rows]]:
        """Return one pass over each source, to be read in turn."""
        given: set[int] = set()
        return [self._without(source, given) for source in self._sources]

    def _without(self, source: Source, given: set[int]) -> Iterator[Rows]:
        for rows in source.chunks(CHUNK_ROWS):
            keys = row_keys(sketch(rows))
            keeps = ~torch.isin(keys, self._copied)
            for place in (~keeps).nonzero().squeeze(-1).tolist():
                keeps[place] = int(keys[place]) not in given
                given.add(int(keys[place]))
            if keeps.any():
                yield rows.take(keeps.nonzero().squeeze(-1).to(rows.y.device))
