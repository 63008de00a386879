"""Working through many rows without asking the system for fresh memory."""

from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor

# Rows whose features stay in the processor's cache, and that are still enough to outweigh the cost of a call.
CHUNK_ROWS = 1024
# The most rows that a network sees at once, where there are no minibatches.
CHUNK_SIZE = 4096
# The numbers in a temporary that grows with the data: 64 MB in float64.
CHUNK_NUMEL = 2**23


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the system, which can halve the speed.

    From then on it keeps up to twice the largest block that it has seen freed.
    """
    bytes(30 * 2**20)


def join_rows(chunks: Iterable[Tensor], num_rows: int) -> Tensor:
    """Concatenate along the last dimension, as the chunks come.

    Small results that are kept between large temporaries would fragment the heap, by gigabytes over a million rows.
    """
    chunks = iter(chunks)
    first = next(chunks)
    if (start := first.size(-1)) == num_rows:
        return first
    keep_freed_memory()
    joined = first.new_empty(*first.shape[:-1], num_rows)
    joined[..., :start] = first
    for chunk in chunks:
        joined[..., start : start + chunk.size(-1)] = chunk
        start += chunk.size(-1)
    return joined


def by_columns(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function from ``(N, D)`` to ``(..., D)``, which treats each column alone, to a few at a time."""
    return torch.cat([function(block) for block in x.split(max(1, CHUNK_NUMEL // len(x)), dim=-1)], dim=-1)


def by_rows(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function from ``(N, D)`` to ``(N, F)``, which treats each row alone, to a few at a time."""
    size = min(CHUNK_ROWS, max(1, CHUNK_NUMEL // x.size(-1)))  # A network's layers may be far wider than x.
    return join_rows((function(block).mT for block in x.split(size)), len(x)).mT
