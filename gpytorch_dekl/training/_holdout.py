"""The rows that a fit holds out, and what it leaves on the model to say so."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._data.folds import NUM_FOLDS, Folds
from .._data.rows import Rows
from .._data.sketches import row_keys, sketch, units_of
from .._data.sources import Source
from .._utils.checksums import fingerprint
from .._utils.memory import CHUNK_SIZE
from ..likelihoods import Response, response_of
from ..models import parameter_groups
from ..variational import is_untrained
from ._objective import Objective


class FitRecord(NamedTuple):
    """What the fits of one model have done. It is no part of the state dict, which must tell nothing of a row.

    Attributes:
        trained: The names of the parameters that they have trained.
        num_rows: The rows of the last one, if its objective counts them, and else 0.
        unseen: The keys of rows that none has trained on.
        weights: The fingerprint of the learners, without which ``unseen`` no longer holds.
    """

    trained: tuple[str, ...] = ()
    num_rows: int = 0
    unseen: Tensor | None = None
    weights: str = ""

    @classmethod
    def of(cls, model: nn.Module) -> "FitRecord":
        """Return the model's record, as far as it is still true."""
        record = vars(model).get("_fit_record", cls())
        return record if record.unseen is None or record.weights == _weights(model) else record._replace(unseen=None)


def hold_out(sketches: Tensor, response: Response, generator: torch.Generator) -> Tensor:
    """Choose a fifth of the rows, or at most one chunk. Copies go together, so one distinct row gives none."""
    if not (units := units_of(sketches)).any():
        return torch.zeros_like(units, dtype=torch.bool)
    strata = sketches[:, -1].unique(return_inverse=True)[1] if response.has_temperature else None
    weight = torch.ones_like(units, dtype=torch.float64)
    rows = Folds.draw(weight, NUM_FOLDS, generator, groups=units, strata=strata).parts()[0]
    return torch.isin(units, units[rows[:CHUNK_SIZE]])


def split(objective: Objective, source: Source) -> tuple[Source, Source, Tensor]:
    """Return the rows to train on, those to hold out, and the keys of the latter. The choice is always the same."""
    sketches = torch.cat([sketch(rows) for rows in source.once().chunks(CHUNK_SIZE)])
    objective.check_num_data(len(sketches))
    is_held_out = hold_out(sketches, response_of(objective.likelihood), torch.Generator().manual_seed(0))
    if not is_held_out.any():
        raise ValueError("fit needs 2 or more distinct rows to hold one out, got 1. Pass epochs= to hold none out.")
    keys = row_keys(sketches)
    return *source.split(is_held_out, keys), keys[is_held_out]


@contextmanager
def recording(objective: Objective, held_out_keys: Tensor | None) -> Iterator[None]:
    """Leave a record on the model, however the block ends."""
    model, unseen = objective.model, held_out_keys
    before = FitRecord.of(model) if unseen is not None else getattr(model, "_fit_record", FitRecord())
    if unseen is not None and (before.trained or not is_untrained(model)):  # Earlier training may have seen them.
        unseen = None if before.unseen is None else unseen[torch.isin(unseen, before.unseen)]
    try:
        yield
    finally:
        trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        num_data = getattr(objective.mll, "num_data", None)
        num_rows = 0 if num_data is None else int(torch.as_tensor(num_data).max())
        weights = "" if unseen is None else _weights(model)
        model._fit_record = FitRecord(tuple(sorted(trained.union(before.trained))), num_rows, unseen, weights)


@contextmanager
def holding_only(objective: Objective, part: Rows, whole: Rows) -> Iterator[None]:
    """Let an ``ExactGP`` hold only a part of its rows for a while."""

    def hold(rows: Rows) -> None:
        objective.mll.train()  # In eval mode, a model of BoTorch holds transformed inputs.
        objective.model.set_train_data(rows.x, rows.y, strict=False)
        if rows.noise is not None:
            objective.likelihood.noise_covar.noise = rows.noise
        objective.mll.eval()

    hold(part)
    try:
        yield
    finally:
        hold(whole)


def _weights(model: Any) -> str:
    return fingerprint(*(parameter.float() for parameter in parameter_groups(model)["learners"]))
