"""A user's DataLoader, with other batches of the same data set."""

import copy
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, WeightedRandomSampler

from .._utils.random import seeded


def has_places(loader: DataLoader) -> bool:
    """Whether the loader fetches rows by their places in the data set, and joins them itself."""
    return loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def distinct_batches(loader: Any) -> list[list[Any]]:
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


def with_batches(loader: DataLoader, batches: Iterable[list[Any]]) -> DataLoader:
    """Return a loader of the same class and settings, which fetches these batches."""
    other = copy.copy(loader)
    vars(other).update(batch_sampler=batches, _iterator=None)
    return other


class Without:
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
