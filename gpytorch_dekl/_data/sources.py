"""The door for data: tensors, arrays, dicts of them and DataLoaders become one source of checked rows."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import cached_property
from itertools import chain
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
)

from .._utils import collectives
from .._utils.checksums import fingerprint
from .._utils.collectives import Group
from .._utils.inputs import Inputs, Placement, from_array, leaves, map_inputs, select_rows
from .._utils.layouts import with_layout
from .._utils.random import fill_uniform, permutation
from .loaders import Without, distinct_batches, has_row_numbers, with_batches
from .rows import Rows, as_variances, check_layout, check_same_dtype, with_noise
from .sketches import row_keys, sketch

# Rows, or their numbers in a source that has them all at hand.
Minibatch = Rows | Tensor
_EMPTY_LOADER = "The DataLoader gave 0 rows; at least 1 is needed. A stream that runs out serves only one pass."


class Source(ABC):
    """Rows that can be read again and again.

    Attributes:
        whole: All the rows, unless they come from a DataLoader.
        in_memory: Whether they are already where the model is. Otherwise they move there in pieces.
        generators: What orders the minibatches, beside torch's default generators.
        weight: This rank's number of rows, relative to the mean of the ranks that split them.
    """

    whole: Rows | None = None
    in_memory = False
    generators: Sequence[torch.Generator] = ()
    weight = 1.0

    @abstractmethod
    def example(self) -> Inputs:
        """Return one row of inputs, where the model will meet it. No pass loses that row."""

    @abstractmethod
    def sample(self, size: int) -> Rows:
        """Return at most ``size`` checked rows. No pass loses them."""

    @abstractmethod
    def check_with(self, check: Callable[..., Rows]) -> None:
        """Make rows by ``check(x, y)``, or ``check(x, y, noise)``."""

    @abstractmethod
    def chunks(self, size: int | None) -> Iterator[Rows]:
        """Make one pass in order, with at most ``size`` rows at a time."""

    def once(self) -> "Source":
        """Return a source whose passes give each row once, whatever a sampler would repeat or leave out."""
        return self

    @abstractmethod
    def split(self, is_held_out: Tensor, keys: Tensor) -> tuple["Source", "Source"]:
        """Return the other rows and the held-out ones. Both arguments follow the rows of :meth:`once`."""

    @abstractmethod
    def plan_steps(self, size: int, generator: torch.Generator | None, group: Group) -> int | None:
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


def open_validation(data: Data, placement: Placement, check: Callable[..., Rows]) -> Source:
    """Return held-out data as a checked source. An error says that it is about this data."""
    try:
        source = open_source(data, placement)
        source.check_with(check)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the validation data: {error}") from None
    return source


def sample_rows(chunks: Iterable[Rows], size: int, generator: torch.Generator) -> list[Rows]:
    """Return ``size`` random rows from one pass. They stay in pieces, as batches of text differ in length."""
    kept: list[tuple[Rows, Tensor]] = []
    highest, count = 1.0, 0
    for rows in chunks:
        kept += _below([(rows, _random_keys(rows, generator))], highest)
        if (count := count + rows.num_rows) > size:
            highest, count = _highest_key(kept, size), 0
            kept = _below(kept, highest)
    return [rows for rows, _ in _below(kept, _highest_key(kept, size))]


def _random_keys(rows: Rows, generator: torch.Generator) -> Tensor:
    """Return a uniform number for each row."""
    return fill_uniform(rows.y.new_empty(rows.num_rows, dtype=torch.float64), 0, 1, generator)


def _highest_key(pieces: list[tuple[Rows, Tensor]], size: int) -> float:
    keys = torch.cat([keys for _, keys in pieces])
    return keys.kthvalue(min(size, len(keys))).values.item()


def _below(pieces: list[tuple[Rows, Tensor]], highest: float) -> list[tuple[Rows, Tensor]]:
    chosen = ((rows, keys, (keys <= highest).nonzero().squeeze(-1)) for rows, keys in pieces)
    return [(rows.take(index), keys[index]) for rows, keys, index in chosen if len(index)]


class _TensorSource(Source):
    """Rows in memory or on disk. Models in a batch take the same row numbers."""

    whole: Rows
    _numbers: Tensor | None = None  # The part of rows on disk that counts. A copy of it might not fit in memory.

    def __init__(self, data: Any, placement: Placement) -> None:
        x, y, *noise = data = _split(data, placement)
        self._placement = placement
        self.in_memory = not any(isinstance(part, np.memmap) for part in leaves(data))
        self._given = leaves(map_inputs(from_array, data))
        if self.in_memory and any(isinstance(part, np.ndarray) for part in leaves(data)):
            x, y = placement.inputs(x), placement.targets(y)
        elif self.in_memory:
            check_same_dtype(x, y)
        self._parts = map_inputs(from_array, (x, y, *noise))

    def example(self) -> Inputs:
        x = select_rows(check_layout(self._parts[0]), Tensor.narrow, 0, 1)
        return x if self.in_memory else self._placement.inputs(x)

    def sample(self, size: int) -> Rows:
        stride = -(-self._num_rows // size)
        return self._take(torch.arange(0, self._num_rows, stride, device=self.whole.y.device))

    def check_with(self, check: Callable[..., Rows]) -> None:
        self.whole = check(*self._parts)

    def chunks(self, size: int | None) -> Iterator[Rows]:
        if self._numbers is None:
            return map(self._place, self.whole.chunks(size))
        return map(self._take, torch.arange(self._num_rows, device="cpu").split(size or self._num_rows))

    def split(self, is_held_out: Tensor, keys: Tensor) -> tuple[Source, Source]:
        def part(mask: Tensor) -> Source:
            numbers = mask.nonzero().squeeze(-1).to(self.whole.y.device)
            return self._replace(whole=self.whole.take(numbers)) if self.in_memory else self._replace(_numbers=numbers)

        return part(~is_held_out), part(is_held_out)

    def plan_steps(self, size: int, generator: torch.Generator | None, group: Group) -> int:
        counts = collectives.gather(self._num_rows, group)
        self.generators = [] if generator is None else [generator]
        self.weight = self._num_rows * len(counts) / sum(counts)
        # A last batch of one row joins the one before, because BatchNorm cannot train on it.
        self._cuts: list[int] | int = list(range(size, self._num_rows - (size > 1), size))
        if group is not None:  # Every rank takes as many steps as the one with the most rows.
            self._cuts = -(-max(counts) // size)
            if min(counts) < self._cuts:
                raise ValueError(f"The ranks have {counts} rows, but each needs one for each of {self._cuts} steps.")
        return sum(counts)

    def minibatches(self, epoch: int) -> Iterator[Minibatch]:
        if self._cuts in ([], 1):
            return self.chunks(None)
        order = permutation(self._num_rows, self.whole.y.device, next(iter(self.generators), None))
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
        return fingerprint(*self._given)

    @property
    def _num_rows(self) -> int:
        return self.whole.num_rows if self._numbers is None else len(self._numbers)

    def _take(self, index: Tensor) -> Rows:
        return self._place(self.whole.take(index if self._numbers is None else self._numbers[index]))

    def _place(self, rows: Rows) -> Rows:
        return rows if self.in_memory else rows.to(self._placement)


class _LoaderSource(Source):
    """A DataLoader's own batches. They are checked before they move, which spares a device synchronisation."""

    def __init__(self, loader: DataLoader, placement: Placement) -> None:
        self._loader, self._placement = loader, placement
        # From the outermost sampler to the one that picks single rows.
        self._samplers: list[Any] = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
        while hasattr(self._samplers[-1], "sampler"):
            self._samplers.append(self._samplers[-1].sampler)
        self._sampler = self._samplers[-1]
        self._noise: Tensor | None = None
        self._keeps: Callable[[Rows], Tensor] | None = None
        self._batch_shape = torch.Size()
        self._begun: tuple[Any, Iterator[Any]] | None = None
        own = loader.generator, getattr(self._sampler, "generator", None)
        self.generators = [generator for generator in own if generator is not None]

    def example(self) -> Inputs:
        x = check_layout(map_inputs(from_array, _split(self._peek(), self._placement)[0]))
        return self._placement.inputs(select_rows(x, Tensor.narrow, 0, 1))

    def sample(self, size: int) -> Rows:
        return next(self._rows(self._peek(), 0).chunks(size)).to(self._placement)

    def check_with(self, check: Callable[..., Rows]) -> None:
        self._check = check

    def chunks(self, size: int | None) -> Iterator[Rows]:
        batches: Iterable[Any] = self._loader
        if self._begun is not None and isinstance(self._loader.dataset, IterableDataset):
            batches = chain(self._begun[:1], self._begun[1])  # Such a data set may not start again.
        self._begun, number = None, -1
        for number, batch in enumerate(batches):
            rows = self._rows(batch, number)
            if self._keeps is not None:
                rows = rows.take(self._keeps(rows).nonzero().squeeze(-1).to(rows.y.device))
            yield from (chunk.to(self._placement) for chunk in rows.chunks(size) if chunk.num_rows)
        if number < 0:
            raise ValueError(_EMPTY_LOADER)

    def once(self) -> Source:
        return self._with_batches(self._distinct_batches) if has_row_numbers(self._loader) else self

    def split(self, is_held_out: Tensor, keys: Tensor) -> tuple[Source, Source]:
        numbers = list(chain.from_iterable(self._distinct_batches)) if has_row_numbers(self._loader) else []
        if len(numbers) == len(keys):
            held_out = {number for number, is_out in zip(numbers, is_held_out.tolist(), strict=True) if is_out}
            training = Without(self._loader.batch_sampler, held_out)
            others = [
                kept for batch in self._distinct_batches if (kept := [each for each in batch if each in held_out])
            ]
            return self._with_batches(training), self._with_batches(others)
        # A stream's rows are known only by their values.
        own_keys = keys[is_held_out & ~torch.isin(keys, keys[~is_held_out])]
        if not len(own_keys):
            raise ValueError("No rows of this DataLoader can be told from the rest. Pass validation= or epochs=.")

        def part(invert: bool) -> Source:
            return self._replace(_keeps=lambda rows: torch.isin(row_keys(sketch(rows)), own_keys, invert=invert))

        self._begun = None
        return part(True), part(False)

    def plan_steps(self, size: int, generator: torch.Generator | None, group: Group) -> int | None:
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
    def _distinct_batches(self) -> list[list[Any]]:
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
            rows = self._check(*map_inputs(from_array, _split(batch, self._placement)))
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


def first_inputs(data: Data) -> Any:
    """Return x, or that of a DataLoader's first batch, as it was given."""
    batch = next(iter(data), None) if isinstance(data, DataLoader) else data
    if batch is None and data is not None:
        raise ValueError(_EMPTY_LOADER)
    return _split(batch, Placement(torch.device("cpu"), torch.float32))[0]


def _split(data: Any, placement: Placement) -> Sequence[Any]:
    """Require ``(x, y)`` or ``(x, y, noise)``."""
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        received = f"{len(data)} items" if isinstance(data, tuple | list) else type(data).__name__
        raise TypeError(
            f"Data must be a pair (x, y), or a DataLoader of such pairs; got {received}. Several inputs go together "
            "in x, as a dict or a tuple."
        )
    return with_layout(data[0], data[1], placement), *data[1:]
