"""Failed runs, for which an experimenter has written down a code of nines. Every other outcome is a measurement."""

import warnings

import torch
from torch import Tensor

from ..sklearn import is_code
from ._record import OutcomeRecord

# A failure is this many deviations worse than predicted. More would bend the rest of the model.
_DISAPPOINTMENT = 3.0
# Its noise, in predicted variances. So little is left to learn there that the search moves on.
_NOISE_SHARE = 0.1
# A failure is no accident if this many of the nearest runs failed too.
_NUM_NEIGHBOURS = 2


def penalty_sides(y: Tensor, known: Tensor | None = None) -> Tensor:
    """Return the sign of each code among outcomes ``(n, m)`` and else 0, and warn of any. ``known`` is ``(K, m)``."""
    sides = torch.where(is_code(y, known), y.sign(), 0).detach()
    if sides.any():
        row, column = sides.nonzero()[0].tolist()
        warnings.warn(
            f"Y holds {y[row, column].item():g} at row {row}: a number of nines far from its other values, which is "
            "taken for the penalty for a failed run. If it is a measurement, give Y in other units.",
            stacklevel=3,
        )
    return sides


def in_failing_regions(inputs: Tensor, sides: Tensor) -> Tensor:
    """Return which penalties ``(n, m)`` have only penalties next to them, among standardised points ``(n, P)``."""
    rows, is_penalty = sides.any(-1).nonzero()[:, 0], sides != 0
    distances = torch.cdist(inputs[rows], inputs)
    nearest = distances.topk(min(_NUM_NEIGHBOURS + 1, len(inputs)), largest=False).indices  # With the row itself.
    return is_penalty.index_put((rows,), is_penalty[rows] & is_penalty[nearest].all(-2))


def imputed(mean: Tensor, variance: Tensor, sides: Tensor, record: OutcomeRecord) -> tuple[Tensor, Tensor]:
    """Return a poor result and its noise for each failure, from the prediction ``(..., n, m)``. The rest is NaN."""
    low, high = record.usual_range
    result = mean.clamp(low, high) + _DISAPPOINTMENT * sides * variance.sqrt()
    # It is never better than the prediction or the mean result, which keeps it out of the best runs.
    poor_if_low = result.clamp(low, record.center).minimum(mean)
    poor_if_high = result.clamp(record.center, high).maximum(mean)
    result = torch.where(sides < 0, poor_if_low, poor_if_high)
    return result.masked_fill(sides == 0, torch.nan), _NOISE_SHARE * variance + record.nugget
