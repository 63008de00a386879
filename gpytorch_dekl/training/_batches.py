"""Checked minibatches, from tensors or from a DataLoader."""

from collections.abc import Iterator

import torch
from gpytorch.likelihoods import DirichletClassificationLikelihood
from torch import Tensor
from torch.utils.data import DataLoader

from .._data import EMPTY_LOADER, Data, Rows, check_inputs, unpack
from ._objective import Objective
from ._targets import TargetRules

# Validation keeps no graph, so it can afford larger batches than training.
_MIN_VALIDATION_BATCH = 1024


class TensorBatches:
    """Minibatches of rows in memory. Models in a batch take the same row numbers."""

    def __init__(self, rows: Rows, size: int, *, shuffle: bool, generator: torch.Generator | None = None) -> None:
        self.rows, self.size, self.shuffle, self.generator = rows, size, shuffle, generator

    def __iter__(self) -> Iterator[Rows]:
        num_rows = self.rows.num_rows
        if not self.shuffle or self.size >= num_rows:
            return self.rows.chunks(self.size)
        device = None if self.generator is None else self.generator.device
        order = torch.randperm(num_rows, generator=self.generator, device=device).to(self.rows.x.device)
        # A last batch of one row joins the one before, because BatchNorm cannot train on it.
        end = num_rows if self.size == 1 else num_rows - 1
        return map(self.rows.take, order.tensor_split(list(range(self.size, end, self.size))))


class LoaderBatches:
    """A DataLoader's own batches, moved to the model's device and checked as they come."""

    def __init__(self, loader: DataLoader, objective: Objective, rules: TargetRules, *, training: bool) -> None:
        self.loader, self.objective, self.rules, self.training = loader, objective, rules, training

    def __iter__(self) -> Iterator[Rows]:
        num_rows, device = 0, _device(self.objective)
        for number, batch in enumerate(self.loader):
            x, *targets = unpack(batch, device=device, allow_noise=True)
            if isinstance(self.objective.likelihood, DirichletClassificationLikelihood):
                targets = [part.movedim(0, -1) for part in targets]  # A loader puts rows first; its classes go first.
            try:
                rows = self.rules.check(x, *targets)
            except ValueError as error:
                raise ValueError(f"In batch {number} of the DataLoader: {error}") from None
            num_rows += rows.num_rows
            yield rows
        if num_rows == 0:
            raise ValueError(EMPTY_LOADER)
        if self.training:
            _check_num_data(self.objective, num_rows)


Batches = TensorBatches | LoaderBatches


def make_batches(
    objective: Objective, data: Data, validation: Data | None, *, batch_size: int, generator: torch.Generator | None
) -> tuple[Batches, Batches | None]:
    """Check the data, and return iterables over one epoch of training rows and over the validation rows."""
    rules = TargetRules(objective.mll, _first_inputs(objective, data))
    training = _training_batches(objective, rules, data, batch_size, generator)
    if validation is None:
        return training, None
    if isinstance(validation, DataLoader):
        return training, LoaderBatches(validation, objective, rules, training=False)
    try:
        rows = rules.check(*unpack(validation, allow_noise=True))
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the validation data: {error}") from None
    return training, TensorBatches(rows, max(batch_size, _MIN_VALIDATION_BATCH), shuffle=False)


def _training_batches(
    objective: Objective, rules: TargetRules, data: Data, batch_size: int, generator: torch.Generator | None
) -> Batches:
    if isinstance(data, DataLoader):
        if objective.is_exact:
            raise TypeError("An ExactGP trains on all its rows at once. Pass (x, y) rather than a DataLoader.")
        return LoaderBatches(data, objective, rules, training=True)
    if rules.needs_noise and len(data) == 2:
        data = (*data, objective.likelihood.noise_covar.noise)
    rows = rules.check(*data)
    _check_num_data(objective, rows.num_rows)
    if objective.is_exact:
        _check_own_data(objective, rows)
        batch_size = rows.num_rows
    return TensorBatches(rows, batch_size, shuffle=True, generator=generator)


def _first_inputs(objective: Objective, data: Data) -> Tensor:
    if not isinstance(data, DataLoader):
        return check_inputs(unpack(data, allow_noise=True)[0])
    for batch in data:
        return check_inputs(unpack(batch, device=_device(objective), allow_noise=True)[0])
    raise ValueError(EMPTY_LOADER)


def _device(objective: Objective) -> torch.device:
    return next(objective.model.parameters(), next(objective.mll.parameters())).device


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
