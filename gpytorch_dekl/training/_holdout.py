"""The rows that a fit holds out, and what it leaves on the model to say so."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._data.folds import hold_out
from .._data.groups import are_windows, check_groups, find_groups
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
        checksum: Of the targets, in the order of their places.
        is_held_out: By place, the rows that it has not trained on.
        groups: By place, the subjects that the user gave, if any.
        held_out_keys: With ``trained_keys``, the values of the rows of all ranks and of all its fits.
    """

    checksum: str
    is_held_out: Tensor
    groups: Tensor | None
    held_out_keys: Tensor
    trained_keys: Tensor

    def has_places_in(self, summary: Summary) -> bool:
        """Whether these rows start with those of the split."""
        return fingerprint(summary.y[: len(self.is_held_out)].float()) == self.checksum

    def find_in(self, summary: Summary) -> tuple[Tensor, Tensor]:
        """Return which of these rows were trained on, and which were held out."""
        was_trained, was_held_out = (torch.isin(summary.keys, keys) for keys in (self.trained_keys, self.held_out_keys))
        if self.has_places_in(summary):
            places = slice(len(self.is_held_out))
            was_trained[places], was_held_out[places] = ~self.is_held_out, self.is_held_out
        return was_trained, was_held_out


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


def hold_out_rows(
    objective: Objective, source: Source, groups: Any, row_group: Group, saved: Tensor | None
) -> tuple[Source, Validation]:
    """Return the rows to train on and those to hold out. The choice is always the same.

    Args:
        objective: What is trained.
        source: This rank's rows.
        groups: Each one's subject, or ``None``.
        row_group: The ranks that split the rows.
        saved: The mask that a checkpoint's run held out, if there is one.
    """
    if source.num_places is None or (row_group is not None and source.whole is None):
        kind = (
            "under group=" if source.num_places else "that streams or has batch_size=None, so that they have no places"
        )
        raise ValueError(f"fit cannot hold out rows of a DataLoader {kind}. Pass validation=, or epochs= for none.")
    objective.check_num_data(sum(collectives.gather(source.num_places, row_group)))
    given = None if groups is None else check_groups(groups, source.num_places)
    summary, are_labels = Summary.of(source.by_place(), source.num_places), objective.response.is_categorical
    if (groups := given) is None:
        copies, runs = find_groups(summary, are_windows=are_windows(source.by_place()), are_labels=are_labels)
        groups = copies if runs is None else runs
    fold = hold_out(groups, summary.y, torch.Generator().manual_seed(0), are_labels=are_labels)

    record = FitRecord.of(objective.model)
    is_unseen = not record.trained and is_untrained(objective.model)
    if record.split is not None:
        was_trained, was_held_out = record.split.find_in(summary)
        unseen = (fold | was_held_out) & ~torch.isin(groups, groups[was_trained])
        # If no row is recognised, these may be the same rows in other units.
        if is_unseen := bool(was_trained.any() and unseen.any()):
            fold = unseen
    is_held_out = _without_far_rows(fold, summary.x) if saved is None else saved
    if not all(collectives.gather(bool(is_held_out.any()), row_group)):
        raise ValueError(
            "fit needs 2 or more distinct rows or groups to hold one out, and some class must have 2 rows. Pass "
            "epochs= to hold none out."
        )

    earlier = [] if record.split is None else [record.split.trained_keys]
    held_out_keys = torch.cat(collectives.gather(summary.keys[is_held_out], row_group))
    trained_keys = torch.cat([*earlier, *collectives.gather(summary.keys[~is_held_out], row_group)])
    split = Split(fingerprint(summary.y.float()), is_held_out, given, held_out_keys, trained_keys)
    num_groups = sum(collectives.gather(len(groups[is_held_out].unique()), row_group))
    training, held_out = source.split(is_held_out)
    return training, Validation(held_out, num_groups, all(collectives.gather(is_unseen, row_group)), split)


@contextmanager
def recording(objective: Objective, validation: Validation | None, row_group: Group) -> Iterator[None]:
    """Leave a record on the model, however the block ends."""
    model = objective.model
    try:
        yield
    finally:
        trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        trained.update(getattr(model, "_fit_record", FitRecord()).trained)
        num_data = getattr(objective.mll, "num_data", None)
        num_rows = 0 if num_data is None else int(torch.as_tensor(num_data).max())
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
