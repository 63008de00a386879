"""Failed runs, for which an experimenter has written down a code of nines. Every other outcome is a measurement.

A failure is imputed as the predicted mean plus three standard deviations, in the direction of the code's sign, within
the outcomes' usual range. Where its neighbours failed too, it is the worst ordinary outcome.
"""

import warnings

import torch
from torch import Tensor

from ..sklearn import is_missing_code
from ._record import OutcomeRecord

# A failure is this many deviations worse than predicted. More would bend the rest of the model.
_FAILURE_DEVIATIONS = 3.0
# Its noise, in predicted variances. So little is left to learn there that the search moves on.
_NOISE_SHARE = 0.1
# A failure is no accident if this many of the nearest runs failed too.
_NUM_NEIGHBOURS = 2


def failure_signs(y: Tensor, known: Tensor | None = None) -> Tensor:
    """Return the sign of each code among outcomes ``(n, m)`` and else 0, and warn of any. ``known`` is ``(K, m)``."""
    signs = torch.where(is_missing_code(y, known), y.sign(), 0).detach()
    if signs.any():
        row, column = signs.nonzero()[0].tolist()
        warnings.warn(
            f"Y holds {y[row, column].item():g} at row {row}: a number of nines far from its other values, which is "
            "taken for the penalty for a failed run. If it is a measurement, give Y in other units.",
            stacklevel=3,
        )
    return signs


def in_failing_regions(inputs: Tensor, signs: Tensor) -> Tensor:
    """Return which penalties ``(n, m)`` have only penalties next to them, among standardised points ``(n, P)``."""
    rows, is_penalty = signs.any(-1).nonzero()[:, 0], signs != 0
    distances = torch.cdist(inputs[rows], inputs)
    nearest = distances.topk(min(_NUM_NEIGHBOURS + 1, len(inputs)), largest=False).indices  # With the row itself.
    return is_penalty.index_put((rows,), is_penalty[rows] & is_penalty[nearest].all(-2))


def imputed(mean: Tensor, variance: Tensor, signs: Tensor, record: OutcomeRecord) -> tuple[Tensor, Tensor]:
    """Return a poor result and its noise for each failure, from the prediction ``(..., n, m)``. The rest is NaN."""
    low, high = record.usual_range
    result = mean.clamp(low, high) + _FAILURE_DEVIATIONS * signs * variance.sqrt()
    # It is never better than the prediction or the mean result, which keeps it out of the best runs.
    poor_if_low = result.clamp(low, record.center).minimum(mean)
    poor_if_high = result.clamp(record.center, high).maximum(mean)
    result = torch.where(signs < 0, poor_if_low, poor_if_high)
    return result.masked_fill(signs == 0, torch.nan), _NOISE_SHARE * variance + record.nugget
