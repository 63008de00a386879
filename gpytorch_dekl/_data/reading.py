"""The door for data, and what readers do with a pass over it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .._utils.inputs import Inputs, Placement, leaves
from .._utils.memory import CHUNK_NUMEL
from .._utils.random import permutation
from .loaders import LoaderSource
from .rows import Rows
from .source import Source
from .tensors import TensorSource

Data = tuple[Any, ...] | DataLoader | Source


def open_source(data: Data, placement: Placement) -> Source:
    """Return the data as a source for a model with this placement. Call its ``check_with`` before reading from it."""
    if isinstance(data, Source):
        return data
    return LoaderSource(data, placement) if isinstance(data, DataLoader) else TensorSource(data, placement)


def sample_rows(
    chunks: Iterable[Rows], num_rows: int, example: Inputs, generator: torch.Generator, size: int
) -> list[Rows]:
    """Return ``size`` random rows from a pass over this many, or fewer if they are as large as images.

    They stay in pieces, as batches of text differ in length.
    """
    size = min(size, 2 + CHUNK_NUMEL // sum(part.numel() for part in leaves(example)))
    is_chosen = permutation(num_rows, torch.device("cpu"), generator) < size
    return [rows.where(own) for rows, own in with_values(chunks, is_chosen) if own.any()]


def with_values(chunks: Iterable[Rows], values: Tensor) -> Iterator[tuple[Rows, Tensor]]:
    """Pair each chunk of a pass with its part of some values ``(N,)``."""
    start = 0
    for rows in chunks:
        yield rows, values[start : start + rows.num_rows]
        start += rows.num_rows
