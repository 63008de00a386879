"""Checked minibatches, from tensors or from a DataLoader."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .._data import Data, Rows, check_inputs, unpack
from ._objective import Objective

# Validation keeps no graph, so it can afford larger batches than training.
_MIN_VALIDATION_BATCH = 1024


def first_inputs(data: Data, device: torch.device) -> Tensor:
    """Return some checked inputs, to try the model on."""
    if not isinstance(data, DataLoader):
        return check_inputs(unpack(data, allow_noise=True)[0])
    for batch in data:
        return check_inputs(unpack(batch, device=device, allow_noise=True)[0])
    raise ValueError("The DataLoader gave 0 rows; at least 1 is needed.")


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

    def __init__(self, loader: DataLoader, objective: Objective, device: torch.device, *, training: bool) -> None:
        self.loader, self.objective, self.device, self.training = loader, objective, device, training

    def __iter__(self) -> Iterator[Rows]:
        num_rows = 0
        for number, batch in enumerate(self.loader):
            try:
                rows = self.objective.check(*unpack(batch, device=self.device, allow_noise=True))
            except ValueError as error:
                raise ValueError(f"In batch {number} of the DataLoader: {error}") from None
            num_rows += rows.num_rows
            yield rows
        if num_rows == 0:
            raise ValueError("The DataLoader gave 0 rows; at least 1 is needed.")
        if self.training:
            _check_num_data(self.objective, num_rows)


Batches = TensorBatches | LoaderBatches


def training_batches(
    objective: Objective, data: Data, device: torch.device, batch_size: int, generator: torch.Generator | None
) -> Batches:
    """Check the training data, and return an iterable over one epoch."""
    if isinstance(data, DataLoader):
        if objective.is_exact:
            raise TypeError("An ExactGP trains on all its rows at once. Pass (x, y) rather than a DataLoader.")
        return LoaderBatches(data, objective, device, training=True)
    if objective.has_known_noise and len(data) == 2:
        data = (*data, objective.likelihood.noise_covar.noise)
    rows = objective.check(*data)
    _check_num_data(objective, rows.num_rows)
    if objective.is_exact:
        _check_own_data(objective, rows)
        batch_size = rows.num_rows
    return TensorBatches(rows, batch_size, shuffle=True, generator=generator)


def validation_batches(objective: Objective, data: Data, device: torch.device, batch_size: int) -> Batches:
    """Check the validation data, and return an iterable over it."""
    if isinstance(data, DataLoader):
        return LoaderBatches(data, objective, device, training=False)
    try:
        rows = objective.check(*unpack(data, allow_noise=True))
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the validation data: {error}") from None
    return TensorBatches(rows, max(batch_size, _MIN_VALIDATION_BATCH), shuffle=False)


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
