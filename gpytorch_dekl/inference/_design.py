"""The rows' features, computed once and kept in a mapped file, which the system holds in memory if it can."""

import copy
from collections.abc import Iterable, Iterator
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.random import fill_uniform, permutation
from .._utils.rows import Rows

# The rows that are worked on together, and that choose the features: well over the number of directions that are kept.
CHUNK_ROWS = 1024


class Chunk(NamedTuple):
    """Features ``(n, F)``, the offset ``(n, T)``, and targets ``(n, K)``."""

    features: Tensor
    offset: Tensor
    y: Tensor


class Design:
    """The rows of several data sets in turn, which can be read many times, in chunks.

    Attributes:
        sizes: How many rows each data set gave.
    """

    def __init__(self, data_sets: Iterable[Iterable[Chunk]]) -> None:
        self.sizes: list[int] = []
        with TemporaryFile() as file:  # The mapping outlives it.
            for chunks in data_sets:
                self.sizes.append(0)
                for chunk in chunks:
                    block = torch.cat(chunk, dim=-1).contiguous().cpu().numpy()
                    file.write(block.data)
                    self.sizes[-1] += len(block)
            file.flush()
            self._table = np.memmap(file, block.dtype, "r").reshape(-1, block.shape[-1])
        self._widths, self._device = [part.size(-1) for part in chunk], chunk.y.device
        self._rows = torch.arange(len(self._table), device="cpu")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Tensor | slice) -> "Design":
        subset = copy.copy(self)
        subset._rows = self._rows[rows]
        return subset

    def __iter__(self) -> Iterator[Chunk]:
        return (self[start : start + CHUNK_ROWS].whole() for start in range(0, len(self), CHUNK_ROWS))

    def shuffled(self, generator: torch.Generator) -> "Design":
        """The same rows in a random order."""
        return self[permutation(len(self), torch.device("cpu"), generator)]

    def whole(self) -> Chunk:
        """Read all the rows at once."""
        return Chunk(*torch.from_numpy(self._table[self._rows.numpy()]).to(self._device).split(self._widths, dim=-1))


def sample_rows(chunks: Iterable[Rows], size: int, generator: torch.Generator) -> list[Rows]:
    """Return ``size`` random rows from one pass. They stay in pieces, as batches of text differ in length."""
    kept: list[tuple[Rows, Tensor]] = []
    highest, count = 1.0, 0
    for rows in chunks:
        kept += _below([(rows, _random_keys(rows.y, generator))], highest)
        if (count := count + rows.num_rows) > size:
            highest, count = _highest_key(kept, size), 0
            kept = _below(kept, highest)
    return [rows for rows, _ in _below(kept, _highest_key(kept, size))]


def _random_keys(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return a uniform number for each row."""
    return fill_uniform(like.new_empty(len(like), dtype=torch.float64), 0, 1, generator)


def _highest_key(pieces: list[tuple[Rows, Tensor]], size: int) -> float:
    keys = torch.cat([keys for _, keys in pieces])
    return keys.kthvalue(min(size, len(keys))).values.item()


def _below(pieces: list[tuple[Rows, Tensor]], highest: float) -> list[tuple[Rows, Tensor]]:
    chosen = ((rows, keys, (keys <= highest).nonzero().squeeze(-1)) for rows, keys in pieces)
    return [(rows.take(index), keys[index]) for rows, keys, index in chosen if len(index)]


class Posterior(NamedTuple):
    """f = factor·offset + constant + (features @ rotation)·u, with independent weights u ``(T, F)``."""

    rotation: Tensor
    mean: Tensor
    stddev: Tensor
    factor: Tensor
    constant: Tensor
