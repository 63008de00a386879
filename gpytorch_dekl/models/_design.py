"""The rows of a linear model. Their features are computed once, and read many times."""

from collections.abc import Iterable, Iterator, Sequence
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.memory import CHUNK_SIZE


class Design(NamedTuple):
    """N rows of f = offset + Φa + e, where e is independent from row to row.

    Attributes:
        features: Φ, ``(N, F)``, or ``(N, L, F)`` if each latent function has its own. They alone may be in float32, or
            in a mapped file.
        missed: The part of the last block's variance that its features miss, ``(N, 1)``. It sets that of e.
        offset: ``(N, L)``.
        y: The packed targets, ``(N, P)``.
        weight: The power of each row's density: ``(N, 1)``, or ``(N, K)``.
    """

    features: Tensor
    missed: Tensor
    offset: Tensor
    y: Tensor
    weight: Tensor

    def take(self, rows: Tensor | slice) -> "Design":
        """Return some rows, in float64 and on the device."""
        features = self.features[rows.to(self.features.device) if isinstance(rows, Tensor) else rows]
        return Design(features.to(self.y), *(part[rows] for part in self[1:]))

    def chunks(self) -> Iterator["Design"]:
        """Make one pass over the rows."""
        return (self.take(slice(start, start + CHUNK_SIZE)) for start in range(0, len(self.y), CHUNK_SIZE))

    def without(self, rows: Tensor) -> "Design":
        """Return the design in which these rows count for nothing."""
        return self._replace(weight=self.weight.index_fill(0, rows, 0))


def store(chunks: Iterable[Sequence[Tensor]]) -> Sequence[Tensor]:
    """Join each of several tables ``(n, ...)`` over the chunks.

    They pass through a mapped file, which the system holds in memory if it can. They return to a GPU if they fit in
    half of its free memory.
    """
    with TemporaryFile() as file:  # The mapping outlives it.
        for chunk in chunks:
            block = torch.cat(list(chunk), dim=-1).contiguous().cpu().numpy()
            file.write(block.data)
        file.flush()
        table = torch.from_numpy(np.memmap(file, block.dtype, "c").reshape(-1, block.shape[-1]))
    device = chunk[0].device
    if device.type != "cuda" or 2 * table.nbytes < torch.cuda.mem_get_info(device)[0]:
        table = table.to(device)
    return table.split([part.size(-1) for part in chunk], dim=-1)
