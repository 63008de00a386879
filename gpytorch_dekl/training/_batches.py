"""Checked minibatches, from tensors or from a DataLoader."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, cast

import torch
from gpytorch.likelihoods import DirichletClassificationLikelihood
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from .. import _collectives
from .._collectives import Group
from .._data import EMPTY_LOADER, Data, Rows, check_inputs, fingerprint, is_on_disk, row_sampler, unpack
from ._objective import AllRows, Objective
from ._targets import TargetRules

# Validation keeps no graph, so it can afford larger batches than training.
_MIN_VALIDATION_BATCH = 1024


class Batches(Iterable[Any]):
    """The steps of one epoch.

    Attributes:
        weight: This rank's number of rows, relative to the mean of the ranks that split them.
        generators: The sources of the order, beside torch's default ones.
    """

    weight = 1.0
    generators: Sequence[torch.Generator] = ()

    def set_epoch(self, epoch: int) -> None:
        """Announce the next epoch."""


class TensorBatches(Batches):
    """Minibatches of rows in memory or on disk. Models in a batch take the same row numbers."""

    def __init__(self, rows: Rows, size: int, device: torch.device, *, shuffle: bool) -> None:
        self.rows, self.size, self.device, self.shuffle = rows, size, device, shuffle
        # A last batch of one row joins the one before, because BatchNorm cannot train on it.
        self._cuts: list[int] | int = list(range(size, rows.num_rows - (size > 1), size))

    def split_with(self, counts: list[int]) -> None:
        """Take as many steps as the rank with the most rows, and weigh in by this rank's share."""
        self._cuts, self.weight = -(-max(counts) // self.size), self.rows.num_rows * len(counts) / sum(counts)
        if min(counts) < self._cuts:
            raise ValueError(f"The ranks have {counts} rows, but each needs one for each of {self._cuts} steps.")

    def __iter__(self) -> Iterator[Rows]:
        if not self.shuffle or self._cuts in ([], 1):
            batches = self.rows.chunks(None if self.shuffle else self.size)
        else:
            generator = next(iter(self.generators), None)
            order = torch.randperm(self.rows.num_rows, generator=generator, device=getattr(generator, "device", None))
            batches = map(self.rows.take, order.to(self.rows.x.device).tensor_split(self._cuts))
        return batches if self.rows.x.device == self.device else (rows.to(self.device) for rows in batches)


class LoaderBatches(Batches):
    """A DataLoader's own batches. They are checked before they move, which spares a device synchronisation."""

    def __init__(self, loader: DataLoader, objective: Objective, rules: TargetRules, *, training: bool) -> None:
        self.loader, self.objective, self.rules, self.training = loader, objective, rules, training
        self.generators = _own_generators(loader)

    def set_epoch(self, epoch: int) -> None:
        """Tell a ``DistributedSampler``, which would repeat its first order for ever."""
        if isinstance(sampler := row_sampler(self.loader), DistributedSampler):
            sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Rows]:
        num_rows = 0
        for number, batch in enumerate(self.loader):
            x, *targets = unpack(batch, allow_noise=True)
            if isinstance(self.objective.likelihood, DirichletClassificationLikelihood):
                targets = [part.movedim(0, -1) for part in targets]  # A loader puts rows first; its classes go first.
            try:
                rows = self.rules.check(x, *targets)
            except ValueError as error:
                raise ValueError(f"In batch {number} of the DataLoader: {error}") from None
            num_rows += rows.num_rows
            yield rows.to(self.objective.device)
        if num_rows == 0:
            raise ValueError(EMPTY_LOADER)
        if self.training:
            _check_num_data(self.objective, num_rows)


class OneStep(Batches):
    """All the data as one step, for an objective that streams it by itself."""

    def __init__(self, data: Data, group: Group) -> None:
        self.step = AllRows(data, group)
        self.generators = _own_generators(data) if isinstance(data, DataLoader) else ()

    def __iter__(self) -> Iterator[AllRows]:
        yield self.step


def make_batches(
    objective: Objective,
    data: Data,
    validation: Data | None,
    *,
    batch_size: int,
    generator: torch.Generator | None,
    group: Group,
) -> tuple[Batches, Batches | None]:
    """Check the data, and return iterables over one epoch of training rows and over the validation rows."""
    rules = TargetRules(objective.mll, _first_inputs(objective, data))
    training: Batches
    if objective.is_evidence:
        if not isinstance(data, DataLoader):
            rules.check(*unpack(data))
        training = OneStep(data, group)
    elif isinstance(data, DataLoader):
        training = _loader_batches(objective, rules, data, group)
    else:
        training = _tensor_batches(objective, rules, data, batch_size, group)
        training.generators = [] if generator is None else [generator]
    if validation is None:
        return training, None
    if isinstance(validation, DataLoader):
        return training, LoaderBatches(validation, objective, rules, training=False)
    try:
        rows = rules.check(*unpack(validation, allow_noise=True))
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the validation data: {error}") from None
    device = objective.device if is_on_disk(validation) else rows.x.device
    return training, TensorBatches(rows, max(batch_size, _MIN_VALIDATION_BATCH), device, shuffle=False)


def describe(data: Data | None) -> str:
    """Return a summary that differs for other rows. Of a DataLoader, only the number of batches is known."""
    if isinstance(data, DataLoader):
        return f"{_num_batches(data)} batches"
    return "none" if data is None else fingerprint(*unpack(data, allow_noise=True))


def _loader_batches(objective: Objective, rules: TargetRules, loader: DataLoader, group: Group) -> Batches:
    if objective.is_exact:
        raise TypeError("An ExactGP trains on all its rows at once. Pass (x, y) rather than a DataLoader.")
    if group is not None:
        if _num_batches(loader) is None:
            raise TypeError(
                "With group=, the DataLoader needs a length, so that no rank waits for another's last batch."
            )
        _collectives.require_same(group, **{"the number of batches": len(loader)})
        if isinstance(sampler := row_sampler(loader), DistributedSampler):
            _check_num_data(objective, len(cast(Sized, sampler.dataset)))
        elif isinstance(sampler, RandomSampler | SequentialSampler) and loader.batch_sampler is not None:
            _check_num_data(objective, sum(_collectives.gather(len(sampler), group)))
    return LoaderBatches(loader, objective, rules, training=True)


def _tensor_batches(objective: Objective, rules: TargetRules, data: Data, batch_size: int, group: Group) -> Batches:
    parts = unpack(data, allow_noise=True)
    if rules.needs_noise and len(parts) == 2:
        parts.append(objective.likelihood.noise_covar.noise)
    rows = rules.check(*parts)
    counts = _collectives.gather(rows.num_rows, group)
    _check_num_data(objective, sum(counts))
    if objective.is_exact:
        _check_own_data(objective, rows)
        batch_size = rows.num_rows
    batches = TensorBatches(rows, batch_size, objective.device if is_on_disk(data) else rows.x.device, shuffle=True)
    if group is not None:
        batches.split_with(counts)
    return batches


def _num_batches(loader: DataLoader) -> int | None:
    return (
        None if isinstance(loader.dataset, IterableDataset) and not isinstance(loader.dataset, Sized) else len(loader)
    )


def _own_generators(loader: DataLoader) -> list[torch.Generator]:
    return [each for each in (loader.generator, getattr(row_sampler(loader), "generator", None)) if each is not None]


def _first_inputs(objective: Objective, data: Data) -> Tensor:
    """Return one checked row of x, on the device where the model will meet it."""
    for batch in data if isinstance(data, DataLoader) else [data]:
        x = check_inputs(unpack(batch, allow_noise=True)[0], max_rows=1)
        return x.to(objective.device) if isinstance(data, DataLoader) or is_on_disk(data) else x
    raise ValueError(EMPTY_LOADER)


def _check_num_data(objective: Objective, num_rows: int) -> None:
    num_data = getattr(objective.mll, "num_data", num_rows)
    if (torch.as_tensor(num_data) < num_rows).any():
        raise ValueError(
            f"The objective has num_data={num_data} but the data has {num_rows} rows, which would overweight the KL "
            f"term. Build it with num_data={num_rows}."
        )


def _check_own_data(objective: Objective, rows: Rows) -> None:
    model = objective.model
    held = [*(model.train_inputs or ()), model.train_targets]
    if len(held) != 2 or not all(
        ours.shape == theirs.shape and torch.allclose(ours, theirs.to(ours), rtol=0, atol=0, equal_nan=True)
        for ours, theirs in zip((rows.x, rows.y), held, strict=True)
    ):
        raise ValueError(
            f"An ExactGP predicts from the data that it holds, which differs from this x {tuple(rows.x.shape)} and "
            f"y {tuple(rows.y.shape)}. Call model.set_train_data(x, y, strict=False) with these shapes first."
        )
