"""Tensors and arrays, in memory or on disk, as a source."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .._utils import collectives
from .._utils.checksums import fingerprint
from .._utils.collectives import Group
from .._utils.inputs import Placement, from_array, leaves, map_inputs
from .._utils.random import permutation
from .rows import Rows, check_same_dtype, with_noise
from .source import Minibatch, Source, check_parts


class TensorSource(Source):
    """Rows in memory or on disk. Models in a batch take the same row numbers."""

    whole: Rows
    _numbers: Tensor | None = None  # The part of rows on disk that counts. A copy of it might not fit in memory.

    def __init__(self, data: Any, placement: Placement) -> None:
        self._given, self.placement = check_parts(data), placement
        self.in_memory = not any(isinstance(part, np.memmap) for part in leaves(data))
        self.is_placed = not any(isinstance(part, np.ndarray) for part in leaves(data))

    @property
    def num_places(self) -> int:
        return self.whole.num_rows if self._numbers is None else len(self._numbers)

    def head(self) -> Sequence[Any]:
        return self._given

    def sample(self, size: int) -> Rows:
        stride = -(-self.num_places // size)
        return self._take(torch.arange(0, self.num_places, stride, device=self.whole.y.device))

    def check_with(self, check: Callable[..., Rows]) -> None:
        x, y, *noise = map_inputs(from_array, self._laid_out(self._given))
        if self.is_placed:
            check_same_dtype(x, y)
        elif self.in_memory:
            x, y = self.placement.inputs(x), self.placement.targets(y)
        self.whole = check(x, y, *noise)

    def chunks(self, size: int | None) -> Iterator[Rows]:
        if self._numbers is None:
            return map(self._place, self.whole.chunks(size))
        return map(self._take, torch.arange(self.num_places, device="cpu").split(size or self.num_places))

    def split(self, is_held_out: Tensor) -> tuple[Source, Source]:
        def part(mask: Tensor) -> Source:
            if self.in_memory:
                return self._replace(whole=self.whole.where(mask))
            return self._replace(_numbers=mask.nonzero().squeeze(-1))

        return part(~is_held_out), part(is_held_out)

    def plan_steps(self, size: int | None, generator: torch.Generator | None, group: Group) -> int:
        counts, size = collectives.gather(self.num_places, group), size or self.num_places
        self.generators = [] if generator is None else [generator]
        self.weight = self.num_places * len(counts) / sum(counts)
        # A last batch of one row joins the one before, because BatchNorm cannot train on it.
        self._cuts: list[int] | int = list(range(size, self.num_places - (size > 1), size))
        if group is not None:  # Every rank takes as many steps as the one with the most rows.
            self._cuts = -(-max(counts) // size)
            if min(counts) < self._cuts:
                raise ValueError(f"The ranks have {counts} rows, but each needs one for each of {self._cuts} steps.")
        return sum(counts)

    def minibatches(self, epoch: int) -> Iterator[Minibatch]:
        if self._cuts in ([], 1):
            return self.chunks(None)
        order = permutation(self.num_places, self.whole.y.device, next(iter(self.generators), None))
        numbers = iter(order.tensor_split(self._cuts))
        return numbers if self.in_memory else map(self._take, numbers)

    def with_noise(self, noise: Any, batch_shape: torch.Size) -> Source:
        return self._replace(whole=with_noise(self.whole, noise, batch_shape=batch_shape))

    def tensors(self) -> tuple[Tensor, ...]:
        return cast(Tensor, self.whole.noise), self.whole.y, *leaves(self.whole.x)

    def with_tensors(self, *tensors: Tensor) -> Source:
        remaining = iter(tensors)
        noise, y, x = map_inputs(lambda _: next(remaining), (self.whole.noise, self.whole.y, self.whole.x))
        return self._replace(whole=Rows(x, y, noise, self.whole.row_dim))

    def describe(self) -> str:
        return fingerprint(*leaves(map_inputs(from_array, self._given)))

    def _take(self, index: Tensor) -> Rows:
        return self._place(self.whole.take(index if self._numbers is None else self._numbers[index]))

    def _place(self, rows: Rows) -> Rows:
        return rows if self.in_memory else rows.to(self.placement)
