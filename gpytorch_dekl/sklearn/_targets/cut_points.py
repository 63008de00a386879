"""Where the latent value reaches a bound that holds a mass.

    P(y = lower | x) = P(z ≤ c),    z = f(x) + σ(x)·residual

A warp is chosen for the values between the bounds, and says little of how near to a bound those come. So the cut point
c is a parameter of its own, as in an ordered probit model, and the held-out rows set it.
"""

import torch
from torch import Tensor
from torch.special import log_ndtr

from .curves import MonotoneCurve, even_knots
from .outcomes import Outcome

# The prior deviation of a cut point from the warp's own, in deviations of the latent value. At that distance, a mass of
# a third changes by a tenth.
_PRIOR_STDDEV = 0.25


def fit_cut_points(outcome: Outcome, mean: Tensor, stddev: Tensor, y: Tensor) -> None:
    """Bend one target's warp beside each bound that its held-out targets ``(N,)`` reach."""
    shifts = torch.linspace(-4, 4, 81).to(mean)  # A grid, in deviations of the prior.
    for sign, bound in ((1, outcome.lower), (-1, outcome.upper)):
        if not (y == bound).any():
            continue
        last_value = bound + sign * outcome.rounding / 2  # The furthest that still gives the bound.
        old = outcome.warp.invert(last_value[None])[0].squeeze()
        cuts = old + _PRIOR_STDDEV * stddev.median() * shifts
        scores = outcome.residual.invert((cuts[None, :, None] - mean) / stddev)[0][0]  # (cuts, N)
        log_likelihood = log_ndtr(torch.where(y == bound, sign, -sign) * scores).sum(-1)
        best = (log_likelihood - shifts.square() / 2).argmax()
        outcome.warp = _bent(outcome.warp, old, cuts[best], sign)


def _bent(warp: MonotoneCurve, old: Tensor, new: Tensor, sign: int) -> MonotoneCurve:
    """Return a warp whose knots end at ``new``, where it has the value that was at ``old``. The sign points inwards."""
    far_end = warp.knots()[0, -1 if sign > 0 else 0]
    # A target of only two values has nothing between its masses to bend.
    if sign * (far_end - new) <= 0 or sign * (far_end - old) <= 0:
        return warp
    knots = even_knots(new, far_end)
    # A cut point that moves outwards leaves a stretch to fill. The warp has half its slope until it has caught up.
    sources = sign * torch.maximum(sign * knots, sign * (old + (knots - new) / 2))
    sources[0] = old
    return MonotoneCurve.through(knots.sort().values, warp(sources.sort().values[None])[0])
