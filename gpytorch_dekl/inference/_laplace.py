"""Labels and counts: a Laplace approximation, whose prior scale and temperature come from held-out rows."""

import copy
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.minimize import minimize
from .._weights import Gram, Spectrum
from ..likelihoods import Response
from ._design import Chunk, Design, Posterior
from ._features import Layout

# The prior deviations of the latent function that are tried in turn, until one is worse than the last.
_SCALES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
_FOURIER_SHARE = 0.5
# Wide enough for any log count, and it keeps the logit of a class without rows finite.
_CONSTANT_STDDEV = 10.0
# The log of the temperature, and of a factor on the deviations, have Gaussian priors with this deviation.
_CALIBRATION_STDDEV = 0.5


class _Mode(NamedTuple):
    """The weights ``(F, T)`` of the features in a ``basis`` ``(F, F)``, and the curvature of the rows' loss in them.

    The basis holds the features' prior ``scales``. The outputs share it, and in it their mean curvature is diagonal.
    For one output that is exact.
    """

    scales: Tensor
    basis: Tensor
    weights: Tensor
    constant: Tensor
    curvature: Tensor
    constant_curvature: Tensor

    def latent(self, chunk: Chunk) -> Tensor:
        """Return the latent mean."""
        return _latent(chunk, self.basis @ self.weights, self.constant)

    def variance(self, scale: float) -> Tensor:
        """Return the weights' posterior variances."""
        return 1 / (self.curvature + scale**-2)


class _Calibration(NamedTuple):
    """A score that is lower if better, factors on the latent mean and deviation, and the likelihood's state."""

    score: float
    temperature: float
    widening: float
    state: dict[str, Tensor]


def laplace_posterior(
    design: Design, training: Design, checks: Chunk | None, layout: Layout, response: Response
) -> Posterior:
    """Return the posterior of a design. The ``checks`` are rows of it outside ``training``, and set any dispersion."""
    first = next(iter(training))
    scales = layout.spread(1.0, _FOURIER_SHARE).to(first.features.device).sqrt()
    zeros = scales.new_zeros(len(scales), first.offset.size(-1))
    mode = _expand(scales, zeros, _first_constant(first, response), training, response)
    best: tuple[_Calibration, float, _Mode] | None = None
    for scale in _SCALES:
        mode = _find_mode(mode, scale, training, response)
        if checks is None:
            tried = _by_evidence(mode, scale, training, response)
        else:
            tried = _calibrate(mode, scale, checks, response)
        if best is not None and not tried.score < best[0].score:
            break
        best = tried, scale, mode

    assert best is not None
    calibration, scale, mode = best
    response.likelihood.load_state_dict(calibration.state)
    if len(design) > len(training):
        mode = _find_mode(mode, scale, design, response)
    prior_stddev = scale * calibration.widening
    return Posterior(
        rotation=mode.basis * prior_stddev,
        mean=mode.weights.mT * (calibration.temperature / prior_stddev),
        stddev=mode.variance(scale).sqrt().mT / scale,
        factor=torch.full_like(mode.constant, calibration.temperature),
        constant=mode.constant * calibration.temperature,
    )


def _latent(chunk: Chunk, weights: Tensor, constant: Tensor) -> Tensor:
    """Return ``(n, T)``, or for one output ``(n,)``."""
    dtype = chunk.features.dtype
    return (chunk.offset + chunk.features @ weights.to(dtype) + constant.to(dtype)).squeeze(-1)


def _first_constant(chunk: Chunk, response: Response) -> Tensor:
    """Start at the targets' level. Far from it, the curvature of counts says nothing about the way there."""

    def loss(constant: Tensor) -> Tensor:
        fit = response.log_density(chunk.y[:, 0], (chunk.offset + constant).squeeze(-1)).sum()
        return (0.5 * (constant / _CONSTANT_STDDEV).square().sum() - fit) / len(chunk.y)

    return minimize(loss, chunk.offset.new_zeros(chunk.offset.size(-1), dtype=torch.float64))


def _log_likelihood(weights: Tensor, constant: Tensor, design: Design, response: Response) -> Tensor:
    """Return the sum over the rows, with its gradient. One chunk's graph is in memory at a time."""
    leaves, total = [part.detach().requires_grad_() for part in (weights, constant)], weights.new_zeros(())
    for chunk in design:
        term = response.log_density(chunk.y[:, 0], _latent(chunk, *leaves)).double().sum()
        term.backward(inputs=leaves)
        total += term.detach()
    for part, leaf in zip((weights, constant), leaves, strict=True):
        assert leaf.grad is not None
        total = total + ((part - leaf.detach()) * leaf.grad).sum()  # Zero, with the gradient that was added up.
    return total


def _find_mode(start: _Mode, scale: float, design: Design, response: Response) -> _Mode:
    """Search in units of the last posterior's deviations, in which the loss is nearly round."""
    constant_variance = 1 / (start.constant_curvature + _CONSTANT_STDDEV**-2)
    unit = (len(design) * torch.cat([start.variance(scale), constant_variance[None]])).sqrt()

    def position(step: Tensor) -> tuple[Tensor, Tensor]:
        move = unit * step
        return start.weights + move[:-1], start.constant + move[-1]

    def loss(step: Tensor) -> Tensor:
        weights, constant = position(step)
        penalty = 0.5 * ((weights / scale).square().sum() + (constant / _CONSTANT_STDDEV).square().sum())
        return (penalty - _log_likelihood(start.basis @ weights, constant, design, response)) / len(design)

    weights, constant = position(minimize(loss, torch.zeros_like(unit)))
    return _expand(start.scales, start.basis @ weights, constant, design, response)


def _expand(scales: Tensor, unrotated: Tensor, constant: Tensor, design: Design, response: Response) -> _Mode:
    """Measure the curvature at these weights of the features themselves, and find the basis that suits it."""

    def curvatures() -> Iterator[tuple[Tensor, Tensor]]:
        for chunk in design:
            rows = response.curvature(chunk.y[:, 0], _latent(chunk, unrotated, constant))
            yield chunk.features, rows.view_as(chunk.offset)

    gram = Gram.total(Gram.of(features, rows[:, :0], rows.mean(-1)) for features, rows in curvatures())
    basis, curvature, constant_curvature = Spectrum(gram, scales).basis, torch.zeros_like(unrotated), 0 * constant
    for features, rows in curvatures():
        curvature += (features @ basis.to(features.dtype)).square().mT @ rows.to(features.dtype)
        constant_curvature += rows.sum(0)
    weights = basis.mT @ (unrotated / scales.square()[:, None])
    return _Mode(scales, basis, weights, constant, curvature, constant_curvature)


def _calibrate(mode: _Mode, scale: float, checks: Chunk, response: Response) -> _Calibration:
    mean = mode.latent(checks).double()
    variance = ((checks.features.double() @ mode.basis).square() @ mode.variance(scale)).view_as(mean)

    def factors(raw: Tensor) -> tuple[Tensor, Tensor]:
        return (response.has_temperature * raw[0]).exp(), raw[1].exp()

    def loss(raw: Tensor) -> Tensor:
        temperature, widening = factors(raw)
        fit = response.log_marginal(checks.y[:, 0], temperature * mean, widening.square() * variance).sum()
        return (0.5 * (raw / _CALIBRATION_STDDEV).square().sum() - fit) / len(mean)

    best = minimize(loss, mean.new_zeros(2), parameters=response.likelihood.parameters())
    temperature, widening = factors(best)
    state = copy.deepcopy(response.likelihood.state_dict())
    return _Calibration(loss(best).item(), temperature.item(), widening.item(), state)


def _by_evidence(mode: _Mode, scale: float, design: Design, response: Response) -> _Calibration:
    fit = math.fsum(response.log_density(chunk.y[:, 0], mode.latent(chunk)).sum().item() for chunk in design)
    complexity = 0.5 * ((mode.weights / scale).square() + (scale**2 * mode.curvature).log1p()).sum().item()
    return _Calibration(complexity - fit, 1.0, 1.0, response.likelihood.state_dict())
