"""Choosing the prior of a :class:`Posterior`, on a sample of its rows.

MacKay's (1992) update of the evidence sets each block's variance v to |a|²/γ, where γ counts the weights that the rows
have determined. In turn with it, leave-one-out predictions set ρ and θ. Under a shared covariance, γ is overstated and
the evidence asks for too narrow a prior, so there it is widened while rows that were really left out gain by that.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.minimize import minimize
from ..models import Design, Posterior, Prior
from ..training import HeldOut, calibrate

# More rows would hardly move a prior.
_SAMPLE_SIZE = 2048
# The variances move little after this many updates. Half do for classes, whose prior is widened afterwards.
_NUM_ROUNDS = 4
# The first variances count as this many determined weights of each latent function, so that rows which show
# nothing leave them alone.
_PRIOR_WEIGHTS = 1.0
# This many rows set ρ and θ. The prior deviation of θ round its start is wide. That of ρ - 1 is 1.
_ROWS_FOR_PARAMETERS, _PARAMETER_STDDEV = 512, 3.0
# The factors on v that are tried in turn, for as long as each gains this many nats.
_WIDENINGS = (1, 4, 16, 64, 256)
_MIN_GAIN = 1.0


class Sample(NamedTuple):
    """Row numbers in random order, but that the first ones are held out: no feature may be fitted to their targets."""

    rows: Tensor
    num_held_out: int

    @classmethod
    def of(cls, held_out: Tensor, others: Tensor) -> "Sample":
        """Take row numbers in random order."""
        held_out = held_out[: _SAMPLE_SIZE // 4]
        return cls(torch.cat([held_out, others])[:_SAMPLE_SIZE], len(held_out))


def fit_posterior(
    design: Design, first: Prior, sample: Sample, *, least: Tensor | float = 0.0, start: Tensor | None = None
) -> Posterior:
    """Choose the prior, and return the posterior of all the rows.

    Args:
        design: The rows.
        first: Where the prior starts.
        sample: The rows that choose it.
        least: A floor on v.
        start: A guess at the mode.
    """
    rows, prior, mode = design.take(sample.rows), first, start
    has_many_classes = first.likelihood.response.is_categorical and len(first.likelihood.unit) > 2
    for _ in range(_NUM_ROUNDS // 2 if has_many_classes else _NUM_ROUNDS):
        posterior = Posterior(rows, prior, mode, is_rough=True)
        mode, variances = posterior.mode, _most_probable_variances(posterior, first).clamp_min(least)
        prior = _best_noise(posterior, first)._replace(variances=variances)
    if sample.num_held_out and not posterior.is_exact:
        prior, mode = _widened(rows, sample.num_held_out, prior, posterior.mode)
    return Posterior(design, prior, mode)


def _most_probable_variances(posterior: Posterior, first: Prior) -> Tensor:
    remaining = posterior.precision.reciprocal() @ posterior.basis.square().mT
    determined = 1 - remaining / posterior.stddev.square()
    squares, count = (part.mean(-2, keepdim=True) @ first.blocks.mT for part in (posterior.mode.square(), determined))
    return (squares + _PRIOR_WEIGHTS * first.variances) / (count + _PRIOR_WEIGHTS)


def _best_noise(posterior: Posterior, first: Prior) -> Prior:
    """Return the prior with the ρ and the θ under which the first rows are best predicted when they are left out."""
    numbers, prior, response = slice(_ROWS_FOR_PARAMETERS), posterior.prior, posterior.response
    rows, (mean, variance) = posterior.design.take(numbers), posterior.leave_one_out(numbers)
    mean, variance = rows.offset + mean, variance - prior.missed(rows)
    stddev = _PARAMETER_STDDEV * response.parameter_unit

    def unpack(raw: Tensor) -> Prior:
        parameters = first.parameters + stddev * raw[1:]
        return prior._replace(exponent=1 + raw[0].clamp_min(0), parameters=parameters)

    def loss(raw: Tensor) -> Tensor:
        trial = unpack(raw)
        with prior.likelihood.replaced_by(trial.parameters):
            fit = (rows.weight * response.log_marginal(rows.y, mean, variance + trial.missed(rows))).sum()
            return 0.5 * raw.square().sum() - fit - prior.likelihood.log_prior()

    start = torch.cat([prior.exponent[None] - 1, (prior.parameters - first.parameters) / stddev])
    return unpack(minimize(loss, start, max_steps=6, reach=0.5))


def _widened(design: Design, num_held_out: int, prior: Prior, mode: Tensor) -> tuple[Prior, Tensor]:
    """Return the prior under which the first rows are best predicted by the others, and its mode."""
    numbers = torch.arange(num_held_out, device=mode.device)
    rows, others = design.take(numbers), design.without(numbers)
    best = prior, mode
    least_loss: Tensor | float = torch.inf
    for factor in _WIDENINGS:
        posterior = Posterior(others, prior._replace(variances=factor * prior.variances), best[1], is_rough=True)
        mean, variance = posterior.predict(rows)
        held_out = HeldOut(mean[None], variance, rows.offset, rows.y, rows.weight)
        loss = calibrate(held_out, prior.likelihood, prior.parameters).loss
        if not loss < least_loss - _MIN_GAIN:
            break
        best, least_loss = (posterior.prior, posterior.mode), loss
    return best
