"""Calibration: what held-out rows say of the predictions of several models.

S models give the means mₛ of f less its offset. They share a variance v, and in a mixture each has its own vₛ besides.
With m = Σ πₛtₛmₛ, the calibrated prediction is

    f ~ N(offset + bias + m,  c·v + Σ πₛ(tₛ²vₛ + (tₛmₛ - m)²)/t̄²),    y ~ p(y | f, θ).

The shares π are those of stacking (Wolpert, 1992). Each sharpness tₛ is an inverse temperature, which only labels have,
and t̄ is their geometric mean. The factor c multiplies any noise variance in θ as well. All maximise the rows' log
density under weak priors, except that c is then averaged over its posterior. That is the margin which few rows need, as
in Student's t.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.minimize import minimize
from ..likelihoods import LikelihoodParameters

# The prior deviations of the logarithms of a share, of c, and of the two factors of a sharpness: one that the models
# share, and each one's own.
_SHARE_STDDEV, _FACTOR_STDDEV, _SHARPNESS_STDDEV = 2.0, 0.7, 0.7
# That of θ, round its value before.
_PARAMETER_STDDEV = 0.3
# Held-out rows lie near the data, so however many they are, they cannot show what a gap needs. Against the prior of c,
# they count as this many at most.
_MAX_ROWS_FOR_FACTOR = 300
# For the same reason, a c below 1 is this many times as many deviations away. Under a temperature it need not narrow.
_NARROWING = 1.5
# A variance that was measured on G independent values needs a margin of about 1 + 2/(G + 1), as in Student's t. The
# average over c gives that of the rows. Groups get what theirs is larger by.
_MARGIN = 2.0
# The values over which c is averaged, in prior deviations from the most probable one.
_TRIALS = torch.linspace(-3, 4, 15)


class HeldOut(NamedTuple):
    """Predictions of N rows, by S models that have not seen them.

    Attributes:
        means: ``(S, N, L)``.
        variance: v, ``(N, L)``.
        offset: It broadcasts to ``(N, L)``.
        y: The packed targets, ``(N, P)``.
        weight: How many independent rows each is worth, ``(N, 1)``.
        own_variances: vₛ, like the means. Without them, only the means are pooled, and c·v is all the variance.
        num_groups: How many subjects or runs the rows come from, if the weights do not allow for that.
    """

    means: Tensor
    variance: Tensor
    offset: Tensor
    y: Tensor
    weight: Tensor
    own_variances: Tensor | None = None
    num_groups: float = math.inf


class Calibration(NamedTuple):
    """The shares ``(S, 1, L)``, the sharpness ``(S, 1, 1)``, c and the bias ``(L,)``, θ, and the loss of all that."""

    shares: Tensor
    sharpness: Tensor
    factor: Tensor
    bias: Tensor
    parameters: Tensor
    loss: Tensor | float = torch.inf

    @property
    def mean_sharpness(self) -> Tensor:
        """t̄, which sharpens the mean alone. If it scaled the deviations too, it could never make a label surer."""
        return self.sharpness.log().mean().exp()

    def moments(self, held_out: HeldOut) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of f, ``(N, L)``."""
        means, variance = self.sharpness * held_out.means, self.factor * held_out.variance
        mean = (self.shares * means).sum(0)
        if held_out.own_variances is not None:
            own = self.sharpness.square() * held_out.own_variances + (means - mean).square()
            variance = variance + (self.shares * own).sum(0) / self.mean_sharpness.square()
        return held_out.offset + self.bias + mean, variance


def calibrate(
    held_out: HeldOut, likelihood: LikelihoodParameters, start: Tensor, *, keep_mean: bool = False
) -> Calibration:
    """Return the calibration, and leave its θ in the likelihood.

    Args:
        held_out: The predictions.
        likelihood: Its parameters.
        start: The θ under which the models were fitted.
        keep_mean: Leave out the sharpness and the bias.
    """
    response, (num_models, _, num_latents) = likelihood.response, held_out.means.shape
    num_factors = 1 if response.has_temperature else num_latents  # Labels say too little for one each.
    sizes = [num_factors, num_models * num_factors, 1, num_models, num_latents, len(start)]
    sharpness_stddev = _SHARPNESS_STDDEV if response.has_temperature and not keep_mean else 0
    bias_stddev = start.new_tensor(0 if keep_mean else response.bias_stddev)
    factor_stddev = _FACTOR_STDDEV * (held_out.weight.sum() / _MAX_ROWS_FOR_FACTOR).clamp_min(1).rsqrt()

    def unpack(raw: Tensor) -> Calibration:
        """Each entry is in deviations of its prior."""
        factor, logits, common, own, bias, change = raw.split(sizes)
        shares = (_SHARE_STDDEV * logits).view(num_models, 1, -1).softmax(0).expand(-1, -1, num_latents)
        sharpness = (sharpness_stddev * (common + own)).exp().view(-1, 1, 1)
        log_factor = (factor_stddev * factor).expand(num_latents)
        parameters = start + likelihood.of_noise(log_factor) + _PARAMETER_STDDEV * response.parameter_unit * change
        return Calibration(shares, sharpness, log_factor.exp(), bias_stddev * bias, parameters)

    def log_densities(raw: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's ``(N, K)``, and their sum ``(K,)`` with any priors that the user has put on θ."""
        calibration = unpack(raw)
        with likelihood.replaced_by(calibration.parameters):
            by_row = response.log_marginal(held_out.y, *calibration.moments(held_out))
            by_row = by_row.sum(-1, keepdim=True) if response.has_temperature else by_row
            return by_row, (held_out.weight * by_row).sum(0) + likelihood.log_prior() / by_row.size(-1)

    def penalty(factor: Tensor) -> Tensor:
        return 0.5 * factor.where((factor > 0) | response.has_temperature, _NARROWING * factor).square()

    def loss(raw: Tensor) -> Tensor:
        factor, others = raw.split([num_factors, len(raw) - num_factors])
        return penalty(factor).sum() - log_densities(raw)[1].sum() + 0.5 * others.square().sum()

    best = minimize(loss, start.new_zeros(sum(sizes)))
    factor, others = best.split([num_factors, len(best) - num_factors])

    def log_posterior(trial: Tensor) -> Tensor:
        try:
            return log_densities(torch.cat([trial, others]))[1] - penalty(trial)
        except ValueError:  # It has left the support of a prior.
            return torch.full_like(trial, -torch.inf)

    trials = factor + _TRIALS.to(factor)[:, None]
    log_chances = (torch.stack(list(map(log_posterior, trials))) / _doubt(log_densities(best)[0])).log_softmax(0)
    # The mean of c itself, not that of its logarithm.
    log_average = (log_chances + factor_stddev * trials).logsumexp(0)
    margin = math.log1p(_MARGIN * max(0, 1 / (held_out.num_groups + 1) - 1 / (len(held_out.y) + 1)))
    calibration = unpack(torch.cat([(log_average + margin) / factor_stddev, others]))
    likelihood.write(calibration.parameters)
    return calibration._replace(loss=loss(best))


def _doubt(log_densities: Tensor) -> Tensor:
    """Return by what factor ``(K,)`` the rows show less of c than their number says.

    They count half, as they also chose the epoch and the shares. They count less still where a few large errors make
    their log densities ``(N, K)`` vary more than a Gaussian's do, whose variance is ½.
    """
    variance = (log_densities - log_densities.mean(0)).square().mean(0).nan_to_num()
    return 2 * (2 * variance).clamp(1, 4)
