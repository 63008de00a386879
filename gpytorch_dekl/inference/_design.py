"""The rows' features, computed once and kept in a mapped file, which the system holds in memory if it can."""

import copy
from collections.abc import Callable, Iterable, Iterator
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.memory import CHUNK_ROWS
from .._utils.random import permutation
from .._utils.sources import CHUNK_SIZE


class Chunk(NamedTuple):
    """Features ``(n, F)``, the offset ``(n, T)``, the part of that which is known, and targets ``(n, K)``.

    ``blind`` has a constant and a Fourier block of x if those among the features read the network, and else no columns.
    """

    features: Tensor
    offset: Tensor
    known: Tensor
    y: Tensor
    blind: Tensor

    @property
    def targets(self) -> Tensor:
        """As a likelihood's response takes them."""
        return self.y.squeeze(-1)

    def without_network(self, first_feature: int) -> "Chunk":
        """Keep the known offset, and the blind features, which by default are those from this one on."""
        features = self.blind if self.blind.size(-1) else self.features[:, first_feature:]
        return self._replace(features=features, offset=self.known)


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
        self._change: Callable[[Chunk], Chunk] = lambda chunk: chunk

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Tensor | slice) -> "Design":
        subset = copy.copy(self)
        subset._rows = self._rows[rows]
        return subset

    def __iter__(self) -> Iterator[Chunk]:
        return (self[start : start + CHUNK_ROWS].whole() for start in range(0, len(self), CHUNK_ROWS))

    def changed(self, change: Callable[[Chunk], Chunk]) -> "Design":
        """The same rows, each chunk of which passes through a function."""
        other = copy.copy(self)
        other._change = lambda chunk: change(self._change(chunk))
        return other

    def blind(self, first_feature: int) -> "Design":
        """The same rows without what a network has learned."""
        return self.changed(lambda chunk: chunk.without_network(first_feature))

    def sample(self, generator: torch.Generator) -> Chunk:
        """Read one chunk of random rows. More would add cost to a calibration, and no precision that matters."""
        size = min(CHUNK_SIZE, max(CHUNK_ROWS, CHUNK_ROWS**2 // self._widths[1]))  # Fewer, of very many outputs.
        return self[permutation(len(self), torch.device("cpu"), generator)[:size]].whole()

    def whole(self) -> Chunk:
        """Read all the rows at once."""
        chunk = Chunk(*torch.from_numpy(self._table[self._rows.numpy()]).to(self._device).split(self._widths, dim=-1))
        return self._change(chunk)


class Posterior(NamedTuple):
    """f = known + factor·(offset - known) + constant + (features @ rotation)·u, with independent u ``(T, F)``."""

    rotation: Tensor
    mean: Tensor
    stddev: Tensor
    factor: Tensor
    constant: Tensor

    def with_the_offset_as_mean(self) -> "Posterior":
        """Keep only the covariance."""
        return self._replace(mean=0 * self.mean, factor=1 + 0 * self.factor, constant=0 * self.constant)
