"""The door for data: tensors, arrays, dicts of them and DataLoaders become one source of checked rows."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import cached_property
from itertools import chain, compress
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
    default_collate,
)

from .._utils import collectives
from .._utils.checksums import fingerprint
from .._utils.collectives import Group
from .._utils.inputs import Inputs, Placement, at_least_float32, from_array, leaves, map_inputs, select_rows
from .._utils.layouts import with_layout
from .._utils.memory import CHUNK_NUMEL, CHUNK_ROWS
from .._utils.random import permutation
from .loaders import Without, distinct_batches, has_places, with_batches
from .rows import Rows, as_variances, check_layout, check_same_dtype, with_noise
from .standardization import first_rounded

# Rows, or their numbers in a source that has them all at hand.
Minibatch = Rows | Tensor
_EMPTY_LOADER = "The DataLoader gave 0 rows; at least 1 is needed. A stream that runs out serves only one pass."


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

    @abstractmethod
    def select(self, is_kept: Tensor) -> "Source":
        """Return the source of some rows, from a mask in the order of :meth:`by_place`."""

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


Data = tuple[Any, ...] | DataLoader | Source


def open_source(data: Data, placement: Placement) -> Source:
    """Return the data as a source for a model with this placement. Call its ``check_with`` before reading from it."""
    if isinstance(data, Source):
        return data
    return _LoaderSource(data, placement) if isinstance(data, DataLoader) else _TensorSource(data, placement)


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


class _TensorSource(Source):
    """Rows in memory or on disk. Models in a batch take the same row numbers."""

    whole: Rows
    _numbers: Tensor | None = None  # The part of rows on disk that counts. A copy of it might not fit in memory.

    def __init__(self, data: Any, placement: Placement) -> None:
        self._given, self.placement = _parts(data), placement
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

    def select(self, is_kept: Tensor) -> Source:
        if self.in_memory:
            return self._replace(whole=self.whole.where(is_kept))
        return self._replace(_numbers=is_kept.nonzero().squeeze(-1))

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


class _LoaderSource(Source):
    """A DataLoader's own batches. They are checked before they move, which spares a device synchronisation."""

    is_collated = True

    def __init__(self, loader: DataLoader, placement: Placement) -> None:
        self._loader, self.placement = loader, placement
        # From the outermost sampler to the one that picks single rows.
        self._samplers: list[Any] = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
        while hasattr(self._samplers[-1], "sampler"):
            self._samplers.append(self._samplers[-1].sampler)
        self._sampler = self._samplers[-1]
        self._noise: Tensor | None = None
        self._batch_shape = torch.Size()
        self._begun: tuple[Any, Iterator[Any]] | None = None
        own = loader.generator, getattr(self._sampler, "generator", None)
        self.generators = [generator for generator in own if generator is not None]

    @property
    def num_places(self) -> int | None:
        return sum(map(len, self._places)) if has_places(self._loader) else None

    def head(self) -> Sequence[Any]:
        return _parts(self._peek())

    def sample(self, size: int) -> Rows:
        return next(self._rows(self._peek(), 0).chunks(size)).to(self.placement)

    def check_with(self, check: Callable[..., Rows]) -> None:
        self._check = check

    def chunks(self, size: int | None) -> Iterator[Rows]:
        batches: Iterable[Any] = self._loader
        if self._begun is not None and isinstance(self._loader.dataset, IterableDataset):
            batches = chain(self._begun[:1], self._begun[1])  # Such a data set may not start again.
        self._begun, number = None, -1
        for number, batch in enumerate(batches):
            yield from (chunk.to(self.placement) for chunk in self._rows(batch, number).chunks(size))
        if number < 0:
            raise ValueError(_EMPTY_LOADER)

    def once(self, size: int | None = CHUNK_ROWS) -> Iterator[Rows]:
        if not has_places(self._loader):
            return self.chunks(size)
        # Rows that are wanted at once are collated at once, which pads them all to one length.
        return self._with_batches(self._places if size else [list(chain.from_iterable(self._places))]).chunks(size)

    def by_place(self) -> Iterator[Rows]:
        if self._loader.collate_fn is default_collate or not has_places(self._loader):
            return self.once()
        # Any other collate_fn may reorder its batch. So it gets one row at a time, twice over in case it squeezes.
        pairs = self._with_batches([[place, place] for place in chain.from_iterable(self._places)])
        return (next(rows.chunks(1)) for rows in pairs.chunks(None))

    def select(self, is_kept: Tensor) -> Source:
        left_out = set(compress(chain.from_iterable(self._places), (~is_kept).tolist()))
        batches = ([place for place in batch if place not in left_out] for batch in self._places)
        part = self._with_batches(Without(self._loader.batch_sampler, left_out))
        return part._replace(_places=list(filter(None, batches)))

    def plan_steps(self, size: int | None, generator: torch.Generator | None, group: Group) -> int | None:
        if group is None:
            return None
        if self._num_batches() is None:
            raise TypeError(
                "With group=, the DataLoader needs a length, so that no rank waits for another's last batch."
            )
        collectives.require_same(group, **{"the number of batches": self._num_batches()})
        if isinstance(self._sampler, DistributedSampler):
            return len(cast(Sized, self._sampler.dataset))
        if isinstance(self._sampler, RandomSampler | SequentialSampler) and len(self._samplers) > 1:
            return sum(collectives.gather(len(self._sampler), group))
        return None

    def minibatches(self, epoch: int) -> Iterator[Rows]:
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):  # A DistributedSampler would repeat its first order for ever.
                sampler.set_epoch(epoch)
        if epoch:  # A resumed run has set the random states since it peeked.
            self._begun = None
        return self.chunks(None)

    def with_noise(self, noise: Any, batch_shape: torch.Size) -> Source:
        if (fault := self._inexactness()) is not None:
            raise ValueError(f"Exact inference needs each row once, but this DataLoader {fault}.")
        return self._replace(_noise=as_variances(noise), _batch_shape=batch_shape, _begun=None)

    def tensors(self) -> tuple[Tensor, ...]:
        return (cast(Tensor, self._noise),)

    def with_tensors(self, *tensors: Tensor) -> Source:
        return self._replace(_noise=tensors[0])

    def describe(self) -> str:
        return f"{self._num_batches()} batches"

    @cached_property
    def _places(self) -> list[list[Any]]:
        """Each row's, once and in batches."""
        return distinct_batches(self._loader)

    def _with_batches(self, batches: Iterable[list[Any]]) -> Source:
        return self._replace(_loader=with_batches(self._loader, batches), _begun=None)

    def _peek(self) -> Any:
        if self._begun is None:
            batches = iter(self._loader)
            if (first := next(batches, None)) is None:
                raise ValueError(_EMPTY_LOADER)
            self._begun = first, batches
        return self._begun[0]

    def _rows(self, batch: Any, number: int) -> Rows:
        try:
            rows = self._check(*map_inputs(from_array, self._laid_out(_parts(batch))))
        except ValueError as error:
            raise ValueError(f"In batch {number} of the DataLoader: {error}") from None
        return self._add_noise(rows)

    def _inexactness(self) -> str | None:
        """Say how a pass would drop or repeat rows."""
        sampler = self._sampler
        if isinstance(sampler, DistributedSampler) and sampler.total_size != len(cast(Sized, sampler.dataset)):
            return (
                "has a DistributedSampler that repeats or drops rows to even out the ranks. Give each rank "
                "Subset(dataset, range(rank, len(dataset), world_size))"
            )
        if isinstance(sampler, RandomSampler | WeightedRandomSampler) and sampler.replacement:
            return "draws rows with replacement. Leave out its sampler"
        if isinstance(sampler, RandomSampler) and sampler.num_samples != len(sampler.data_source):
            return f"draws {sampler.num_samples} of {len(sampler.data_source)} rows. Leave out its sampler"
        for each in self._samplers:
            if isinstance(each, BatchSampler) and each.drop_last:
                rows = self._loader.dataset if isinstance(self._loader.dataset, IterableDataset) else each.sampler
                if not isinstance(rows, Sized) or len(rows) % each.batch_size:
                    return "drops its last batch. Build it with drop_last=False"
        return None

    def _num_batches(self) -> int | None:
        dataset = self._loader.dataset
        return None if isinstance(dataset, IterableDataset) and not isinstance(dataset, Sized) else len(self._loader)

    def _add_noise(self, rows: Rows) -> Rows:
        if self._noise is None:
            return rows
        shape = tuple(self._noise.shape)
        if len(shape) >= -rows.row_dim and shape[rows.row_dim] > 1:
            raise ValueError(f"noise of shape {shape} cannot follow a DataLoader's rows. Pass (x, y) instead.")
        if any(part.requires_grad for part in leaves((rows.x, rows.y))):
            raise ValueError(
                "No gradient can reach a DataLoader's rows. Pass (x, y), or move their source into the model."
            )
        first_row = with_noise(next(rows.chunks(1)), self._noise, batch_shape=self._batch_shape)
        return rows._replace(noise=first_row.noise)


def _parts(data: Any) -> Sequence[Any]:
    """Require ``(x, y)`` or ``(x, y, noise)``."""
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        received = f"{len(data)} items" if isinstance(data, tuple | list) else type(data).__name__
        raise TypeError(
            f"Data must be a pair (x, y), or a DataLoader of such pairs; got {received}. Several inputs go together "
            "in x, as a dict or a tuple."
        )
    return data
