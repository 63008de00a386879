"""A DataLoader as a source. Its rows are known by their places in its data set."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Sized
from functools import cached_property
from itertools import chain, compress
from typing import Any, cast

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
from .._utils.collectives import Group
from .._utils.inputs import Placement, from_array, leaves, map_inputs
from .._utils.memory import CHUNK_ROWS
from .._utils.random import seeded
from .rows import Rows, as_variances, with_noise
from .source import Source, check_parts

_EMPTY_LOADER = "The DataLoader gave 0 rows; at least 1 is needed. A stream that runs out serves only one pass."


class LoaderSource(Source):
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
        return sum(map(len, self._places)) if _has_places(self._loader) else None

    def head(self) -> Sequence[Any]:
        return check_parts(self._peek())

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
        if not _has_places(self._loader):
            return self.chunks(size)
        # Rows that are wanted at once are collated at once, which pads them all to one length.
        return self._with_batches(self._places if size else [list(chain.from_iterable(self._places))]).chunks(size)

    def by_place(self) -> Iterator[Rows]:
        places = list(chain.from_iterable(self._places)) if _has_places(self._loader) else []
        if not places or (self._loader.collate_fn is default_collate and places == sorted(places)):
            yield from self.once()
            return
        # Any other collate_fn may reorder its batch. So it gets one row at a time, twice over in case it squeezes.
        try:
            for rows in self._with_batches([[place, place] for place in sorted(places)]).chunks(None):
                yield next(rows.chunks(1))
        except IndexError as error:
            raise ValueError(
                "The collate_fn gave no row for one of the data set's. Leave such rows out with a Subset, or pass "
                "validation=."
            ) from error

    def by_place_of(self, values: Tensor) -> Tensor:
        places = list(chain.from_iterable(self._places))
        return values[sorted(range(len(places)), key=places.__getitem__)]

    def split(self, is_held_out: Tensor) -> tuple[Source, Source]:
        places = set(compress(sorted(chain.from_iterable(self._places)), is_held_out.tolist()))
        others, held_out = (
            [part for batch in self._places if (part := [place for place in batch if (place in places) == is_out])]
            for is_out in (False, True)
        )
        # Training keeps the user's sampler. Held-out rows come once each.
        training = self._with_batches(_Without(self._loader.batch_sampler, places))
        return training._replace(_places=others), self._with_batches(held_out)._replace(_places=held_out)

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
        return _distinct_batches(self._loader)

    def _with_batches(self, batches: Iterable[list[Any]]) -> Source:
        return self._replace(_loader=_loader_with(self._loader, batches), _begun=None)

    def _peek(self) -> Any:
        if self._begun is None:
            batches = iter(self._loader)
            if (first := next(batches, None)) is None:
                raise ValueError(_EMPTY_LOADER)
            self._begun = first, batches
        return self._begun[0]

    def _rows(self, batch: Any, number: int) -> Rows:
        try:
            rows = self._check(*map_inputs(from_array, self._laid_out(check_parts(batch))))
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


def _has_places(loader: DataLoader) -> bool:
    """Whether the loader fetches rows by their places in the data set, and joins them itself."""
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def _distinct_batches(loader: Any) -> list[list[Any]]:
    """Return batches that hold once each row that the loader can draw, in a fixed order."""
    batches = loader.batch_sampler
    with seeded(0, torch.device("cpu")):
        if type(batches) is BatchSampler:
            return list(BatchSampler(_population(batches.sampler), batches.batch_size, drop_last=False))
        # Batches of the user's own making stay together, as their rows may have to be of one length.
        first_batch: dict[Any, int] = {}
        for place, batch in enumerate(batches):
            first_batch.update((number, place) for number in _as_list(batch) if number not in first_batch)
    by_place: dict[int, list[Any]] = {}
    for number, place in first_batch.items():
        by_place.setdefault(place, []).append(number)
    return list(by_place.values())


def _loader_with(loader: DataLoader, batches: Iterable[list[Any]]) -> DataLoader:
    """Return a loader of the same class and settings, which fetches these batches."""
    other = copy.copy(loader)
    vars(other).update(batch_sampler=batches, _iterator=None)
    return other


class _Without:
    """A batch sampler's batches, less some rows."""

    def __init__(self, batches: Any, numbers: Collection[Any]) -> None:
        self._batches, self._numbers = batches, numbers

    def __iter__(self) -> Iterator[list[Any]]:
        for batch in self._batches:
            kept = [number for number in _as_list(batch) if number not in self._numbers]
            if len(kept) > 1 or len(kept) == len(batch):  # BatchNorm cannot train on one row that is left over.
                yield kept


def _population(sampler: Any) -> list[Any]:
    if isinstance(sampler, RandomSampler):
        return list(range(len(sampler.data_source)))
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero().squeeze(-1).tolist()
    return sorted(set(_as_list(sampler)))


def _as_list(numbers: Iterable[Any]) -> list[Any]:
    """Tensors hash by identity, so they become plain numbers."""
    return [number.item() if isinstance(number, torch.Tensor) else number for number in numbers]
