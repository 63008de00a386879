"""The rows that a fit holds out, and what it leaves on the model to say so."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._data.folds import hold_out, strata_of
from .._data.groups import check_groups, find_groups
from .._data.rows import Rows
from .._data.source import Source
from .._data.standardization import far_bounds
from .._data.summaries import Summary
from .._utils import collectives
from .._utils.checksums import fingerprint
from .._utils.collectives import Group
from .._utils.memory import CHUNK_SIZE
from ..models import parameter_groups
from ..variational import is_untrained
from ._objective import Objective


class Split(NamedTuple):
    """Which rows a model has trained on.

    A row is known by its place, in any data set that starts with the same targets. In any other it can only be known
    by its values.

    Attributes:
        targets: The checksum of the targets, in the order of their places.
        is_held_out: By place, the rows that it has not trained on.
        held_out_keys: With ``trained_keys``, the values of the rows of all ranks and of all its fits.
    """

    targets: str
    is_held_out: Tensor
    held_out_keys: Tensor
    trained_keys: Tensor

    def has_places_in(self, summary: Summary) -> bool:
        """Whether these rows start with those of the split."""
        return fingerprint(summary.y[: len(self.is_held_out)].float()) == self.targets

    def was_trained_on(self, summary: Summary) -> Tensor:
        """Return the mask of those among these rows."""
        was_seen = torch.isin(summary.keys, self.trained_keys)
        if self.has_places_in(summary):
            was_seen[: len(self.is_held_out)] = ~self.is_held_out
        return was_seen


class FitRecord(NamedTuple):
    """What the fits of one model have done. It is no part of the state dict, which must tell nothing of a row.

    Attributes:
        trained: The names of the parameters that they have trained.
        num_rows: The rows of the last one, if its objective counts them, and else 0.
        was_over_ranks: Whether several processes each had a part of those.
        split: Their rows, if all that the model has ever trained on are known.
        weights: The fingerprint of the learners, without which ``split`` no longer holds.
    """

    trained: tuple[str, ...] = ()
    num_rows: int = 0
    was_over_ranks: bool = False
    split: Split | None = None
    weights: str = ""

    @classmethod
    def of(cls, model: nn.Module) -> "FitRecord":
        """Return the model's record, as far as it is still true."""
        record = vars(model).get("_fit_record", cls())
        return record if record.split is None or record.weights == _weights(model) else record._replace(split=None)


class Validation(NamedTuple):
    """The rows that stop a fit and calibrate it.

    Attributes:
        source: The rows.
        num_groups: How many subjects or runs they come from.
        is_unseen: Whether the model has surely never trained on them.
        split: If they are part of the data, how that was split.
    """

    source: Source
    num_groups: float = math.inf
    is_unseen: bool = True
    split: Split | None = None


def split_rows(
    objective: Objective, source: Source, groups: Any, row_group: Group, saved: Any
) -> tuple[Source, Validation]:
    """Return the rows to train on and those to hold out. The choice is always the same.

    Args:
        objective: What is trained.
        source: This rank's rows.
        groups: Each one's subject, or ``None``.
        row_group: The ranks that split the rows.
        saved: A function from the rows' summary to the mask that a checkpoint's run held out, or ``None``.
    """
    if source.num_places is None or (row_group is not None and source.whole is None):
        kind = "a stream, whose rows have no places" if source.num_places is None else "a DataLoader under group="
        raise ValueError(f"fit cannot hold out rows of {kind}. Pass validation=, or epochs= to hold none out.")
    objective.check_num_data(sum(collectives.gather(source.num_places, row_group)))
    groups = None if groups is None else check_groups(groups, source.num_places)
    summary = Summary.of(source.by_place(), source.num_places)
    groups = find_groups(summary) if groups is None else groups

    record, strata = FitRecord.of(objective.model), strata_of(summary.y, are_labels=objective.response.has_temperature)
    is_unseen = record.split is not None or (not record.trained and is_untrained(objective.model))
    was_seen = None if record.split is None else record.split.was_trained_on(summary)
    is_held_out = hold_out(groups, strata, torch.Generator().manual_seed(0), was_seen)
    if not is_held_out.any():
        is_unseen, is_held_out = False, hold_out(groups, strata, torch.Generator().manual_seed(0))
    is_held_out = _without_far_rows(is_held_out, summary.x) if saved is None else saved(summary)
    if not is_held_out.any():
        raise ValueError(
            "fit needs 2 or more distinct rows or groups to hold one out, got 1. Pass epochs= to hold none out."
        )

    earlier = [] if record.split is None else [record.split.trained_keys]
    held_out_keys = torch.cat(collectives.gather(summary.keys[is_held_out], row_group))
    trained_keys = torch.cat([*earlier, *collectives.gather(summary.keys[~is_held_out], row_group)])
    split = Split(fingerprint(summary.y.float()), is_held_out, held_out_keys, trained_keys)
    num_groups = sum(collectives.gather(len(groups[is_held_out].unique()), row_group))
    is_unseen = all(collectives.gather(is_unseen, row_group))
    return source.select(~is_held_out), Validation(source.select(is_held_out), num_groups, is_unseen, split)


@contextmanager
def recording(objective: Objective, validation: Validation | None, row_group: Group) -> Iterator[None]:
    """Leave a record on the model, however the block ends."""
    model = objective.model
    try:
        yield
    finally:
        trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        trained.update(getattr(model, "_fit_record", FitRecord()).trained)
        num_rows = int(torch.as_tensor(getattr(objective.mll, "num_data", 0)).max())
        split = validation.split if validation is not None and validation.is_unseen else None
        weights = "" if split is None else _weights(model)
        model._fit_record = FitRecord(tuple(sorted(trained)), num_rows, row_group is not None, split, weights)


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


def _without_far_rows(is_held_out: Tensor, x: Tensor) -> Tensor:
    """The error at a far x is that of an extrapolation. It would pass for the noise of all the other rows."""
    low, high = far_bounds(x[:: -(-len(x) // CHUNK_SIZE)])
    is_near = is_held_out.masked_scatter(is_held_out, x[is_held_out].clamp(low, high).eq(x[is_held_out]).all(-1))
    return is_near if is_near.any() else is_held_out


def _weights(model: Any) -> str:
    return fingerprint(*(parameter.float() for parameter in parameter_groups(model)["learners"]))
