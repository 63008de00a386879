"""Failed runs, for which an experimenter has written down a penalty."""

import warnings

import torch
from torch import Tensor

from .._recipe import extremes
from ..likelihoods import without_gaps
from ..models import DEKL, FeaturesAndMean, weights_by_output
from ._record import OutcomeRecord

# Fewer distinct values than this show no ordinary range.
_MIN_ORDINARY = 4
# A gap, in ordinary ranges, that a penalty lies beyond if it is low and was typed, or else if it is one of the two.
_NEAR, _FAR = 8, 100
# A failure is this many deviations worse than the prediction or the best result. More would bend the rest of the model.
_DISAPPOINTMENT = 3.0
# Its noise, in predicted variances. So little is left to learn there that the search moves on.
_NOISE_SHARE = 0.1
# A failure is no accident if this many of the nearest runs failed too.
_NUM_NEIGHBOURS = 2


def penalty_sides(y: Tensor, record: OutcomeRecord | None = None) -> Tensor:
    """Return -1 for each low penalty among outcomes ``(n, m)``, 1 for a high one and else 0, and warn of any."""
    values = y if record is None else torch.cat([record.distinct_values, y])
    low, high = torch.stack([_ordinary_range(column[~column.isnan()]) for column in values.mT], dim=-1)
    sides = (y > high).double() - (y < low).double()
    if sides.any():
        row, column = sides.nonzero()[0].tolist()
        warnings.warn(
            f"Y holds {y[row, column].item():g} at row {row}, far from its other values, as a penalty for a failed run "
            "would be. Such a value counts as a poor ordinary result. If it is real, fit a logarithm of Y.",
            stacklevel=3,
        )
    return sides


def in_failing_regions(inputs: Tensor, sides: Tensor) -> Tensor:
    """Return which penalties ``(n, m)`` have only penalties next to them, among standardised points ``(n, P)``."""
    rows, is_penalty = sides.any(-1).nonzero()[:, 0], sides != 0
    distances = torch.cdist(inputs[rows], inputs)
    nearest = distances.topk(min(_NUM_NEIGHBOURS + 1, len(inputs)), largest=False).indices  # With the row itself.
    return is_penalty.index_put((rows,), is_penalty[rows] & is_penalty[nearest].all(-2))


@torch.no_grad()
def after_failures(model: DEKL, x: Tensor, sides: Tensor, record: OutcomeRecord) -> DEKL:
    """Return the model that has seen the failures among these rows. Their results stay within the ordinary range."""
    has_failed = sides.any(-1)
    if not has_failed.any():
        return model
    x, sides = x[has_failed], sides[has_failed]
    mean, variance = (part.mT for part in FeaturesAndMean(model)(x).marginals(weights_by_output(model)))
    low, high = extremes(record.values)
    result = (mean.clamp(low, high) + _DISAPPOINTMENT * sides * variance.sqrt()).clamp(low, high)
    result = torch.where(sides < 0, result.minimum(mean), result.maximum(mean))
    y, noise = without_gaps(result.masked_fill(sides == 0, torch.nan), _NOISE_SHARE * variance + record.misfit)
    return model.condition(x, y, noise=noise)


def _ordinary_range(known: Tensor) -> Tensor:
    """A typed value is whole or repeated. BoTorch maximises, so a high one needs more proof: it may be the prize."""
    values, counts = known.unique(return_counts=True)
    is_typed = (counts > 1) | (values == values.round())
    num_low = _count_far_below(values, torch.where(is_typed, _NEAR, _FAR))
    values, is_typed = values[num_low:].flip(0), is_typed[num_low:].flip(0)
    num_high = _count_far_below(-values, torch.where(is_typed, _FAR, torch.inf))
    return torch.stack([values[-1], values[num_high]])


def _count_far_below(ascending: Tensor, least_gap: Tensor) -> int:
    """Return how many values lie below the last wide gap that leaves at least half of them above it."""
    is_wide = ascending.diff() > least_gap[:-1] * (ascending[-1] - ascending[1:])
    most = max(0, min(len(ascending) // 2, len(ascending) - _MIN_ORDINARY))
    places = is_wide[:most].nonzero()
    return int(places[-1]) + 1 if len(places) else 0
