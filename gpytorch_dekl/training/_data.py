"""The data of one fit, checked against its objective."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .._data.rows import Rows
from .._data.sources import Data, Source, open_source, open_validation
from ._objective import Objective
from ._targets import TargetRules


def open_data(objective: Objective, data: Data, validation: Data | None) -> tuple[Source, Source | None]:
    """Return the sources of the training rows and of the validation rows."""
    training = open_source(data, objective.placement)
    rules = TargetRules(objective.mll, training.example())
    collated = isinstance(data, DataLoader)
    training.check_with(partial(rules.check, collated=collated, has_own_noise=not collated))
    if objective.is_exact:
        _check_own_data(objective, training.whole)
    if validation is None:
        return training, None
    check = partial(rules.check, collated=isinstance(validation, DataLoader))
    return training, open_validation(validation, objective.placement, check)


def _check_own_data(objective: Objective, rows: Rows | None) -> None:
    """Require the rows that an ``ExactGP`` holds."""
    if rows is None:
        raise TypeError("An ExactGP trains on all its rows at once. Pass (x, y) rather than a DataLoader.")
    model = objective.model
    held = [*(model.train_inputs or ()), model.train_targets]
    if not isinstance(rows.x, Tensor):
        raise TypeError(f"An ExactGP takes x as one tensor, got a {type(rows.x).__name__}. Use DEKL instead.")
    if len(held) != 2 or not all(
        ours.shape == theirs.shape and torch.allclose(ours, theirs.to(ours), rtol=0, atol=0, equal_nan=True)
        for ours, theirs in zip((rows.x, rows.y), held, strict=True)
    ):
        raise ValueError(
            f"An ExactGP predicts from the data that it holds, which differs from this x {tuple(rows.x.shape)} and "
            f"y {tuple(rows.y.shape)}. Call model.set_train_data(x, y, strict=False) with these shapes first."
        )
