"""Failed runs, for which an experimenter has written down a penalty. Every other outcome is a measurement.

Distance alone cannot tell a penalty from a discovery: one user's -50 among results near 0 is a failure, and that of
another, who minimises, is the best run. So a failure is what lies outside the range that the user gives, or else a far
value that has plainly been typed. Any other far value is believed, with a warning.
"""

import torch
from torch import Tensor

from .._utils.warning import warn
from ..sklearn import NINES, far_targets, is_code
from ._record import OutcomeRecord

# Between fits, a failure is this many deviations worse than predicted. More would bend the rest of the model.
_FAILURE_DEVIATIONS = 3.0
# Its noise, in predicted variances. So little is left to learn there that the search moves on.
_NOISE_SHARE = 0.1


def failure_signs(
    y: Tensor, valid_range: Tensor | None, known: Tensor | None = None, *, warns_of_far: bool = True
) -> Tensor:
    """Return -1 for a failure below the ordinary outcomes ``(n, m)``, 1 for one above them, and else 0.

    Args:
        y: The outcomes, which may be NaN.
        valid_range: The user's ends ``(2, m)``. Without them, penalties are recognised, and each guess is announced.
        known: Further ordinary values, ``(K, m)``.
        warns_of_far: Whether to announce a far value that is believed.
    """
    y = y.detach()
    if valid_range is not None:
        nearest = y.double().clamp(*valid_range)
        return (y - nearest).sign().nan_to_num().masked_fill(_are_equal(y.double(), nearest), 0)
    is_penalty = is_code(y, known, shortfalls=(0, *NINES))  # A power of ten is a usual penalty too.
    others = y.masked_fill(is_penalty, torch.nan)
    others = others if known is None else torch.cat([others, known])
    is_far = torch.stack(list(map(far_targets, others.mT)), dim=-1)[: len(y)]
    if is_penalty.any():
        warn(
            f"Y holds {_first(y, is_penalty)}, which is taken for the penalty for a failed run. If it is a "
            "measurement, fit with a valid_range=(low, high) that includes it."
        )
    if warns_of_far and is_far.any():
        warn(
            f"The outcome {_first(y, is_far)} lies so far from the others that they will look alike. It is taken for a "
            "measurement. If it marks a failed run, fit with a valid_range=(low, high) that excludes it."
        )
    return torch.where(is_penalty, y.sign(), 0)


def imputed(mean: Tensor, variance: Tensor, signs: Tensor, record: OutcomeRecord) -> tuple[Tensor, Tensor]:
    """Return a poor result and its noise for each failure, from the prediction ``(..., n, m)``. The rest is NaN.

    It is only as poor as the prediction allows, since the scales that might let the model bend further are fixed.
    """
    low, high = record.usual_range
    result = mean.clamp(low, high) + _FAILURE_DEVIATIONS * signs * variance.sqrt()
    # It is never better than the prediction or the mean result, which keeps it out of the best runs.
    poor_if_low = result.clamp(low, record.center).minimum(mean)
    poor_if_high = result.clamp(record.center, high).maximum(mean)
    result = torch.where(signs < 0, poor_if_low, poor_if_high)
    return result.masked_fill(signs == 0, torch.nan), _NOISE_SHARE * variance + record.nugget


def _are_equal(first: Tensor, second: Tensor) -> Tensor:
    """A number that was typed may have been through float32."""
    return first.isclose(second, rtol=torch.finfo(torch.float32).eps, atol=0)


def _first(y: Tensor, is_meant: Tensor) -> str:
    row, column = is_meant.nonzero()[0].tolist()
    return f"{y[row, column].item():g} at row {row}"
