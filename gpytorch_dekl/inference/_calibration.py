"""What held-out rows say of a prediction: its parts' shares, and the noise or the temperature."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.minimize import minimize
from ..likelihoods import NoiseCurve, Response, noise_margin
from ..training import Folds

# Held-out rows lie near the data, so they cannot ask for what a gap needs. The distance-aware variance stays whole
# unless a factor of e saves each of them this many nats.
_PULL_TO_WHOLE = 0.003
# Members that are trained by β-NLL understate how much the noise varies, but not by more than this power.
_MAX_EXPONENT = 1.5
# The prior deviations of the logarithm of a share or of a noise's scale, and of a temperature's.
_WIDE, _TEMPERATURE_STDDEV = 2.0, 0.5
# A prior deviation that allows any logit or log count, and keeps that of a class without rows finite.
WIDEST_LATENT = 5.0


class Blend(NamedTuple):
    """The shares ``(S,)`` of S predictions in a mixture, and the factor on each one's own variance."""

    shares: Tensor
    widening: Tensor


class HeldOut(NamedTuple):
    """Predictions of M rows, by S models that never saw the row. Of several, the last is the distance-aware one.

    Attributes:
        means: The latent means, ``(S, M, ...)``.
        variances: The latent variances, likewise.
        weight: ``(M,)``, summing to 1.
        num_rows: How many independent rows they are worth.
    """

    means: Tensor
    variances: Tensor
    weight: Tensor
    num_rows: float

    def moments(self, blend: Blend) -> tuple[Tensor, Tensor]:
        """Return the mixture's mean and variance, ``(M, ...)``."""
        mean = self.means.movedim(0, -1) @ blend.shares
        disagreement = (self.means - mean).square().movedim(0, -1) @ blend.shares
        return mean, disagreement + self.variances.movedim(0, -1) @ blend.widening

    def best(
        self, nll: Callable[[Tensor, Tensor, Tensor], Tensor], size: int, **search: Any
    ) -> tuple[Blend, Tensor, float]:
        """Return the most probable blend, further parameters, and their loss.

        Args:
            nll: From the mixture's moments and the further parameters to the rows' mean loss.
            size: The number of further parameters, whose prior is standard normal.
            **search: For :func:`minimize`, such as other ``parameters`` that ``nll`` reads, which are fitted in place.
        """
        count = len(self.means)

        def unpack(raw: Tensor) -> tuple[Blend, Tensor, Tensor]:
            logits, log_widening, further = raw.split([count, 1, size])
            shares = (_WIDE * logits).softmax(0)
            return Blend(shares, torch.cat([shares[:-1], log_widening.exp()])), log_widening, further

        def loss(raw: Tensor) -> Tensor:
            blend, log_widening, further = unpack(raw)
            prior = 0.5 * raw.square().sum() / self.num_rows + _PULL_TO_WHOLE * log_widening.square().sum()
            return nll(*self.moments(blend), further) + prior

        raw = minimize(loss, self.weight.new_zeros(count + 1 + size), bound=8.0, **search)
        blend, _, further = unpack(raw)
        return blend, further, loss(raw).item()


class NoiseCalibration(NamedTuple):
    """The blend and the noise of a merged model, the held-out rows' means and variances of y, and their loss."""

    blend: Blend
    noise: NoiseCurve
    mean: Tensor
    variance: Tensor
    loss: float


def calibrate_noise(held_out: HeldOut, y: Tensor, log_noise: Tensor) -> NoiseCalibration:
    """Calibrate one standardised real target.

    Args:
        held_out: With means ``(S, M)``.
        y: The targets, ``(M,)``.
        log_noise: How the first model expects the noise to vary, ``(M,)``. A constant gives a constant noise.
    """
    weight = held_out.weight
    mean_square = (weight * (y - held_out.means).square()).sum(-1).min()
    log_error = (mean_square + torch.finfo(torch.float32).eps ** 2).log()
    middle = weight @ log_noise
    reach = 3 * (weight @ (log_noise - middle).square()).sqrt()
    center = (weight.log() + log_noise).logsumexp(0)

    def curve(raw: Tensor) -> NoiseCurve:
        exponent, log_scale, log_floor = _WIDE * raw
        power = _MAX_EXPONENT * exponent.sigmoid()
        return NoiseCurve(
            middle - reach, middle + reach, center, power, log_error + log_scale, log_error + log_floor - 2
        )

    def nll(mean: Tensor, variance: Tensor, raw: Tensor) -> Tensor:
        variance = variance + curve(raw).variance(log_noise)
        return 0.5 * weight @ ((y - mean).square() / variance + variance.log())

    blend, raw, loss = held_out.best(nll, 3)
    noise, (mean, latent_variance) = curve(raw), held_out.moments(blend)
    variance = latent_variance + noise.variance(log_noise)
    return NoiseCalibration(
        blend, noise.times(weight.new_tensor(noise_margin(held_out.num_rows))), mean, variance, loss
    )


class LatentCalibration(NamedTuple):
    """A blend, after which the latent mean becomes ``sharpness·mean + bias``, and the loss of that."""

    blend: Blend
    sharpness: Tensor
    bias: Tensor
    loss: float


def calibrate_latent(
    held_out: HeldOut,
    response: Response,
    y: Tensor,
    offset: Tensor | float = 0.0,
    folds: Folds | None = None,
    *,
    may_scale: bool = False,
    keep_mean: bool = False,
) -> LatentCalibration:
    """Calibrate the latent values of targets ``(M, ...)``, and in place any parameters of their likelihood.

    The means are ``(S, M, L)``. The ``offset`` is added to them last. With the ``folds`` of members, it is their
    average that is calibrated. Labels get a sharpness, and so do others if ``may_scale``.
    """

    def unpack(raw: Tensor) -> tuple[Tensor, Tensor]:
        raw = raw * (not keep_mean)
        log_sharpness = (may_scale or response.has_temperature) * _TEMPERATURE_STDDEV * raw[0]
        return log_sharpness.exp(), raw.new_tensor(response.bias_stddev) * raw[1:]

    def by_row(moments: Tensor, y: Tensor) -> Tensor:
        return -response.log_marginal(y, *moments.unbind(1))

    def nll(mean: Tensor, variance: Tensor, raw: Tensor) -> Tensor:
        sharpness, bias = unpack(raw)
        mean = offset + sharpness * mean + bias
        moments = torch.stack([mean.squeeze(-1), variance.squeeze(-1)], dim=1)
        if folds is None:
            return held_out.weight @ by_row(moments, y)
        return folds.merged_loss(by_row, moments, y, is_positive=response.is_discrete)

    # The loss of a rare class or of noisy counts has so little slope that the usual tolerance would stop at the start.
    size, parameters = 1 + held_out.means.size(-1), response.likelihood.parameters()
    blend, raw, loss = held_out.best(nll, size, parameters=parameters, tolerance=1e-8)
    return LatentCalibration(blend, *unpack(raw), loss)
