"""What every kind of data becomes: a source of checked rows."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .._utils.collectives import Group
from .._utils.inputs import Inputs, Placement, at_least_float32, from_array, map_inputs, select_rows
from .._utils.layouts import with_layout
from .._utils.memory import CHUNK_ROWS
from .rows import Rows, check_layout
from .standardization import first_rounded

# Rows, or their numbers in a source that has them all at hand.
Minibatch = Rows | Tensor


class Source(ABC):
    """Rows that can be read again and again.

    Attributes:
        placement: Where the model takes its rows. It may be changed until they are checked.
        num_places: The number of rows, if each has a place in a data set. A stream's have none.
        whole: All the rows, unless they come from a DataLoader.
        is_placed: Whether they are tensors that the user has put where the model is.
        is_collated: Whether a DataLoader joins them.
        in_memory: Whether all of them are there once they are checked. Otherwise they move there in pieces.
        generators: What orders the minibatches, beside torch's default generators.
        weight: This rank's number of rows, relative to the mean of the ranks that split them.
    """

    placement: Placement
    whole: Rows | None = None
    is_placed = is_collated = in_memory = False
    generators: Sequence[torch.Generator] = ()
    weight = 1.0

    @property
    @abstractmethod
    def num_places(self) -> int | None:
        """See above."""

    @abstractmethod
    def head(self) -> Sequence[Any]:
        """Return x and y as they were given, or their first batch. No pass loses it."""

    @abstractmethod
    def sample(self, size: int) -> Rows:
        """Return at most ``size`` checked rows. No pass loses them."""

    @abstractmethod
    def check_with(self, check: Callable[..., Rows]) -> None:
        """Make rows by ``check(x, y)``, or ``check(x, y, noise)``."""

    @abstractmethod
    def chunks(self, size: int | None) -> Iterator[Rows]:
        """Make one pass, with at most ``size`` rows at a time."""

    def example(self) -> Inputs:
        """Return one row of inputs, where the model will meet it."""
        x = check_layout(map_inputs(from_array, self._laid_out(self.head())[0]))
        x = select_rows(x, Tensor.narrow, 0, 1)
        return x if self.is_placed else self.placement.inputs(x)

    def rounded_part(self) -> str | None:
        """Name any part of the data that varies too little, for its size, to be held in the model's dtype."""
        return None if self.is_placed else first_rounded(self.head(), at_least_float32(self.placement.dtype))

    def once(self, size: int | None = CHUNK_ROWS) -> Iterator[Rows]:
        """Make one pass that gives each row once, whatever a sampler would repeat or leave out."""
        return self.chunks(size)

    def by_place(self) -> Iterator[Rows]:
        """As :meth:`once`, and surely in the order of the rows' places."""
        return self.once()

    def by_place_of(self, values: Tensor) -> Tensor:
        """Take a value for each place that :meth:`once` fetches in turn, and sort them by their places."""
        return values

    @abstractmethod
    def split(self, is_held_out: Tensor) -> tuple["Source", "Source"]:
        """Return the other rows and the held-out ones, from a mask in the order of :meth:`by_place`."""

    @abstractmethod
    def plan_steps(self, size: int | None, generator: torch.Generator | None, group: Group) -> int | None:
        """Agree on the minibatches with the ranks, and return the number of rows on all of them if it is known."""

    @abstractmethod
    def minibatches(self, epoch: int) -> Iterator[Minibatch]:
        """Make one pass for training."""

    def rows_of(self, batch: Minibatch) -> Rows:
        """Return a minibatch's rows. A compiled step gathers them itself."""
        return batch if isinstance(batch, Rows) else cast(Rows, self.whole).take(batch)

    @abstractmethod
    def with_noise(self, noise: Any, batch_shape: torch.Size) -> "Source":
        """Return these rows with noise variances, for exact inference by a model of this batch shape."""

    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]:
        """Return what a gradient can reach after :meth:`with_noise`, with the noise first."""

    @abstractmethod
    def with_tensors(self, *tensors: Tensor) -> "Source":
        """Return this source with other :meth:`tensors`."""

    @abstractmethod
    def describe(self) -> str:
        """Return a summary that differs for other data. Checkpoints hold it."""

    def _laid_out(self, data: Sequence[Any]) -> Sequence[Any]:
        return with_layout(data[0], data[1], self.placement), *data[1:]

    def _replace(self, **attributes: Any) -> "Source":
        other = copy.copy(self)
        vars(other).update(attributes)
        return other


def check_parts(data: Any) -> Sequence[Any]:
    """Require ``(x, y)`` or ``(x, y, noise)``."""
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        received = f"{len(data)} items" if isinstance(data, tuple | list) else type(data).__name__
        raise TypeError(
            f"Data must be a pair (x, y), or a DataLoader of such pairs; got {received}. Several inputs go together "
            "in x, as a dict or a tuple."
        )
    return data
