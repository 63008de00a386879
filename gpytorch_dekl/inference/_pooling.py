"""Members on their folds and two posteriors on fixed features, calibrated on held-out rows and pooled into one model.

The result has the moments of their mixture, except that the kernel block's own variance stays whole, whatever its
share: it is what grows away from the data.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from .._data.folds import Folds
from .._utils.scales import moments
from .._weights import BlocksPlusLowRank, mix
from ..likelihoods import CurveResponse, LikelihoodParameters, NoiseCurve, Response, response_of
from ..training import Calibration, HeldOut, calibrate
from ._ensemble import NOISE_POWER, fit_latent_members, fit_real_members
from ._members import Problem
from ._reference import Component, fit_references

# More held-out rows would not change a calibration, nor more rows a posterior on a few hundred features.
MAX_CALIBRATED_ROWS, _MAX_CALIBRATED_LATENTS = 100_000, 2_000_000


class RealFit(NamedTuple):
    """A pooled model of T real targets.

    Attributes:
        network: From the inputs to F features.
        weights: Of the standardised targets, ``(T, F)``.
        center: With ``scale``, the targets' units: ``(T,)``.
        scale: See ``center``.
        log_noise: Turns the features into the members' log noise, ``(T, F)``.
        noise: Turns that into the noise variances of the standardised targets.
        folds: The rows that calibrated it.
        mean: With ``stddev``, the predictions of the targets at ``folds.held_out``: ``(M, T)``.
        stddev: See ``mean``.
        member_share: The members' part of the mixture, ``(T,)``.
    """

    network: nn.Module
    weights: BlocksPlusLowRank
    center: Tensor
    scale: Tensor
    log_noise: Tensor
    noise: NoiseCurve
    folds: Folds
    mean: Tensor
    stddev: Tensor
    member_share: Tensor


class LatentFit(NamedTuple):
    """A pooled model of L latent functions, f = offset + unit·Φa.

    Attributes:
        network: Φ.
        weights: a, ``(L, F)``.
        offset: With ``unit``, ``(L,)``.
        unit: See ``offset``.
        held_out: The calibrated predictions of the held-out rows, as those of one model with no offset, if any.
    """

    network: nn.Module
    weights: BlocksPlusLowRank
    offset: Tensor
    unit: Tensor
    held_out: HeldOut | None


def fit_real(problem: Problem, y: Tensor) -> RealFit:
    """Fit float64 targets ``(N, T)`` in any units, with a noise that varies. Each has two or more that are not NaN."""
    center, scale = moments(y, problem.folds.row_weight)
    y, zeros, ones = (y - center) / scale, torch.zeros_like(center), torch.ones_like(scale)
    folds = problem.folds.sample(MAX_CALIBRATED_ROWS, problem.generator)
    members, log_noise, log_noise_weights = fit_real_members(problem, folds, y)

    y = y[folds.origin]
    precision = folds.row_weight * (-NOISE_POWER * folds.by_row(log_noise.mean(-1))).softmax(0)
    constant_noise = LikelihoodParameters(response_of(MultitaskGaussianLikelihood(len(ones)).to(ones)), ones)
    network, references = fit_references(problem, folds, constant_noise, y, zeros, precision)

    y, components = y[folds.held_out], [members, *references]
    response = CurveResponse(log_noise, folds.weight)
    likelihood = LikelihoodParameters(response, ones)
    held_out = _held_out(components, folds, torch.cat([y, log_noise], dim=-1), zeros, ones)
    calibration = calibrate(held_out, likelihood, likelihood.start(_first_noise(y, components, folds)))

    weights, noise = _mixture(components, calibration), NoiseCurve(*map(Tensor.detach, response.curve))
    readout = pad(log_noise_weights, (0, weights.mean.size(-1) - log_noise_weights.size(-1)))
    mean, variance = calibration.moments(held_out)
    mean, stddev = center + scale * mean, scale * (variance + noise.variance(log_noise)).sqrt()
    return RealFit(network, weights, center, scale, readout, noise, folds, mean, stddev, calibration.shares[0, 0])


def fit_latent(problem: Problem, response: Response, y: Tensor, num_latents: int) -> LatentFit:
    """Fit packed float64 targets ``(N, P)``, and in place the float64 likelihood."""
    folds = problem.folds.sample(min(MAX_CALIBRATED_ROWS, _MAX_CALIBRATED_LATENTS // num_latents), problem.generator)
    sampled, weight = y[folds.origin], folds.row_weight / folds.row_weight.mean()
    center, unit = response.units(sampled, sampled.new_zeros(len(sampled), num_latents), weight[:, None])
    likelihood = LikelihoodParameters(response, unit)
    likelihood.write(likelihood.start(torch.ones_like(unit)))
    network, references = fit_references(problem, folds, likelihood, sampled, center, weight)

    targets, start = sampled[folds.held_out], likelihood.read(like=y)
    if response.has_constant_noise:
        components = [fit_real_members(problem, folds, (y - center) / unit)[0], *references]
        start = likelihood.start(_first_noise((targets - center) / unit, components, folds))
    else:
        components = [fit_latent_members(problem, folds, likelihood, y, center), *references]
    held_out = _held_out(components, folds, targets, center, unit)
    calibration = calibrate(held_out, likelihood, start)
    mean, variance = calibration.moments(held_out)
    pooled = HeldOut(mean[None], variance, torch.zeros_like(center), targets, held_out.weight)
    return LatentFit(network, _mixture(components, calibration), center + calibration.bias, unit, pooled)


def _held_out(components: Sequence[Component], folds: Folds, y: Tensor, center: Tensor, unit: Tensor) -> HeldOut:
    """Take the packed targets of the held-out rows. After the members, the last component is the kernel block's."""
    means = unit * torch.stack([each.mean for each in components])
    own_variances = unit.square() * torch.stack([each.variance for each in components])
    whole = torch.zeros_like(means[0])
    if len(components) > 1:
        whole += own_variances[-1]
        own_variances[-1] = 0
    return HeldOut(means, whole, center, y, folds.effective_rows() * folds.weight[:, None], own_variances)


def _mixture(components: Sequence[Component], calibration: Calibration) -> BlocksPlusLowRank:
    """Return the weights that have the calibrated moments, in standard units."""
    shares, sharpness = calibration.shares[:, 0], calibration.sharpness.flatten()
    narrowing = calibration.mean_sharpness**-2
    weights = [each.weights.times(own) for each, own in zip(components, sharpness, strict=True)]
    if len(components) > 1:
        weights[-1] = weights[-1].widened(calibration.factor / (narrowing * shares[-1] * sharpness[-1].square()))
    return mix(weights, shares).widened(narrowing.expand_as(calibration.factor))


def _first_noise(y: Tensor, components: Sequence[Component], folds: Folds) -> Tensor:
    """Return the part ``(T,)`` of the best model's squared error that its variance leaves, or at least a quarter."""
    weight = normalize(folds.weight[:, None] * ~y.isnan(), p=1, dim=0)
    errors = torch.stack([(weight * (y - each.mean).square()).nansum(0) for each in components])
    variances = torch.stack([(weight * each.variance).sum(0) for each in components])
    return (errors - variances).maximum(errors / 4).amin(0) + torch.finfo(torch.float32).eps ** 2
