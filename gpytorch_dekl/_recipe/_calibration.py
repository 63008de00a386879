"""The noise level and the Fourier block's share, from predictions of held-out rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._tables import NoiseCurve
from .._utils.minimize import minimize
from ..likelihoods import noise_margin
from ._folds import Folds

# The loss in nats that a share e times larger may cost. Held-out rows lie near the data, so they cannot ask for one.
_REWARD_FOR_SHARE = 0.003
# The noise keeps this part of its held-out level, however much the members disagree.
_MIN_NOISE_PART = 0.2
# Members that are trained by β-NLL understate how much the noise varies, but not by more than this power.
_MAX_EXPONENT = 1.5
# The curve's weak prior: a floor of e⁻² of the mean squared error, and this many nats for a unit step away.
_LOG_FLOOR, _PRIOR_PRECISION = -2.0, 0.1


class HeldOut(NamedTuple):
    """Predictions of one standardised target at ``Folds.held_out``, by models that never saw the row.

    The weights sum to 1, and are 0 where the target is missing.
    """

    y: Tensor
    weight: Tensor
    mean: Tensor
    log_noise: Tensor
    fourier_mean: Tensor
    fourier_variance: Tensor

    def mixture(self, share: Tensor, curve: NoiseCurve) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of y, when the Fourier block has this share."""
        disagreement = (1 - share) * (self.mean - self.fourier_mean).square()
        variance = curve.variance(self.log_noise) + share * (self.fourier_variance + disagreement)
        return self.mean.lerp(self.fourier_mean, share), variance


class Calibration(NamedTuple):
    """The Fourier block's share, the merged model's noise, and the held-out rows' moments, weights and loss."""

    share: Tensor
    noise: NoiseCurve
    mean: Tensor
    variance: Tensor
    weight: Tensor
    loss: float


def calibrate(held_out: HeldOut, folds: Folds) -> Calibration:
    """Return the share and the noise that best predict the held-out rows."""
    weight, log_noise = held_out.weight, held_out.log_noise
    num_rows = min(folds.num_units, len(folds.held_out[weight > 0].unique()))
    log_error = (weight @ (held_out.y - held_out.mean).square() + torch.finfo(torch.float32).eps ** 2).log()

    def unpack(raw: Tensor) -> tuple[Tensor, NoiseCurve]:
        share, exponent, log_scale, log_floor = raw
        return share.sigmoid(), NoiseCurve(
            low=log_noise[weight > 0].min(),
            high=log_noise[weight > 0].max(),
            center=(weight.log() + log_noise).logsumexp(0),
            exponent=_MAX_EXPONENT * exponent.sigmoid(),
            log_scale=log_error + log_scale,
            log_floor=log_error + log_floor + _LOG_FLOOR,
        )

    def loss(raw: Tensor) -> Tensor:
        share, curve = unpack(raw)
        mean, variance = held_out.mixture(share, curve)
        nll = 0.5 * weight @ ((held_out.y - mean).square() / variance + variance.log())
        prior = _PRIOR_PRECISION * raw[1:].square().sum() / num_rows
        return nll + prior - _REWARD_FOR_SHARE * (share * (1 - share)).log()

    best = minimize(loss, weight.new_tensor([-2, 0, 0, 0]), bound=12.0, max_steps=100)
    share, curve = unpack(best)
    noise = curve.times(noise_margin(num_rows) * _part_that_is_noise(held_out, folds, share, curve))
    return Calibration(share, noise, *held_out.mixture(share, curve), weight, loss(best).item())


def _part_that_is_noise(held_out: HeldOut, folds: Folds, share: Tensor, curve: NoiseCurve) -> Tensor:
    """Return what is left of the curve's variance without the members' disagreement.

    One member's error holds its own scatter. Their average has less of it, and the merged covariance adds it again.
    """
    _, variance = held_out.mixture(share, curve)
    scatter = 0.5 * _mean_over_pairs(held_out, variance, folds) * (1 - 1 / len(folds.train))
    excess = scatter * ((1 - share).square() + (1 - share))
    noise = held_out.weight @ (curve.variance(held_out.log_noise) / variance)
    return (1 - excess / noise).clamp_min(_MIN_NOISE_PART)


def _mean_over_pairs(held_out: HeldOut, variance: Tensor, folds: Folds) -> Tensor:
    """Return two members' mean squared difference on a row that both held out, in units of its variance."""
    first, second = folds.shared_rows()
    mean, weight = held_out.mean, held_out.weight[first]
    if not weight.sum() > 0:
        return mean.new_zeros(())
    return weight @ (2 * (mean[first] - mean[second]).square() / (variance[first] + variance[second])) / weight.sum()
