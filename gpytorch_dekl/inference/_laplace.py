"""Any likelihood but constant Gaussian noise: a Laplace approximation, which held-out rows calibrate."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.minimize import minimize
from .._utils.random import seeded
from .._weights import Gram, Spectrum
from ..likelihoods import Response
from ._calibration import WIDEST_LATENT, HeldOut, LatentCalibration, calibrate_latent
from ._design import Chunk, Design, Posterior
from ._features import Layout
from ._gaussian import block_scales

# The prior deviations of the latent function that are tried in turn, until one is worse than the best.
_SCALES = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
# The Fourier block's prior variance, beside the linear block's 1, where the targets cannot show it.
_FOURIER_SHARE = 0.5
# Enough draws of targets that their own chance does not move a calibration.
_NUM_DRAWS = 2000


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


class _Trial(NamedTuple):
    """A prior scale, its mode, its calibration, and the likelihood's state after that."""

    scale: float
    mode: _Mode
    calibration: LatentCalibration
    state: dict[str, Tensor]


def laplace_posterior(
    design: Design, training: Design, checks: Chunk, layout: Layout, response: Response, *, keep_mean: bool = False
) -> Posterior:
    """Return the posterior of a design. The ``checks`` choose among those of ``training``, and set any dispersion."""
    first = next(iter(training))
    scales, trials = _prior(training, layout, response)
    zeros = scales.new_zeros(len(scales), first.offset.size(-1))
    constant = zeros[0] if keep_mean else _best_constant(first, response)
    mode = _expand(scales, zeros, constant, training, response)
    level = _best_constant(checks._replace(offset=checks.known), response)  # A temperature shrinks towards this.

    def renewed(mode: _Mode, scale: float, rows: Design) -> _Mode:
        return (
            _expand(scales, zeros, constant, rows, response) if keep_mean else _find_mode(mode, scale, rows, response)
        )

    best: _Trial | None = None
    first_state = copy.deepcopy(response.likelihood.state_dict())
    # A trained mean fits under any prior, so few checks cannot tell narrow ones apart. The wider wins within a nat.
    least, slack = math.inf, layout.is_flattered / len(checks.y)
    for scale in trials:
        mode = mode if keep_mean else renewed(mode, scale, training)
        if any(each.requires_grad for each in response.likelihood.parameters()):
            response.likelihood.load_state_dict(first_state)  # A dispersion that has reached 0 would stay there.
            _fit_dispersion(mode, checks, response)
            # The variance must be that under this dispersion. One that is too wide would take the noise's place.
            mode = renewed(mode, scale, training)
        calibration = _calibration(mode, scale, checks, level, layout, response, keep_mean)
        if best is not None and not calibration.loss < least + slack:
            break
        least = min(least, calibration.loss)
        best = _Trial(scale, mode, calibration, copy.deepcopy(response.likelihood.state_dict()))

    assert best is not None
    scale, mode, (blend, sharpness, bias, _), state = best
    response.likelihood.load_state_dict(state)
    if keep_mean or len(design) > len(training) or not response.has_stock_units:
        mode = renewed(mode, scale, design)
    bias = layout.is_flattered * bias  # Any other model knows its level from all the rows.
    prior_stddev = scale * blend.widening.sqrt()
    return Posterior(
        rotation=mode.basis * prior_stddev,
        mean=mode.weights.mT * (sharpness / prior_stddev),
        stddev=mode.variance(scale).sqrt().mT / scale,
        factor=sharpness.expand_as(level),
        constant=level + sharpness * (mode.constant - level) + bias,
    )


def blind_checks(
    training: Design, others: Design, layout: Layout, response: Response, generator: torch.Generator
) -> Chunk:
    """Return the ``others``, with targets drawn from a model of the Fourier block alone that has not seen them.

    A network has seen the real ones. Checked on these, it is no surer than that model can justify.
    """
    first, rows = layout.num_linear - 1, others.sample(generator)
    training, blind = training.blind(first), rows.without_network(first)
    found = laplace_posterior(training, training, blind, layout._replace(num_linear=1, is_flattered=False), response)
    features = blind.features.double() @ found.rotation
    mean = rows.known + found.constant + features @ found.mean.mT
    stddev = (features.square() @ found.stddev.square().mT).sqrt()
    repeats = -(-_NUM_DRAWS // len(mean))
    rows = Chunk(*(part.repeat(repeats, 1) for part in rows))
    with seeded(0, mean.device):
        latent = torch.normal(mean.repeat(repeats, 1), stddev.repeat(repeats, 1))
        return rows._replace(y=response.sample(rows.targets, latent.squeeze(-1)).view_as(rows.y))


def _prior(design: Design, layout: Layout, response: Response) -> tuple[Tensor, Iterable[float]]:
    """Return each feature's prior deviation, and the factors on them that are to be tried."""
    if response.has_stock_units:
        return layout.spread(1.0, _FOURIER_SHARE).to(next(iter(design)).y.device).sqrt(), _SCALES

    # The targets stand for the latent function, so a Gaussian fit of them shows what each block has to do.
    def gram(chunk: Chunk) -> Gram:
        numbers = response.as_numbers(chunk.targets.double())
        return Gram.of(chunk.features, (numbers - chunk.offset[:, : numbers.size(-1)]).nan_to_num())

    scales, least_ratio, noise = block_scales(Gram.total(map(gram, design)), layout)
    return scales * noise.sqrt(), dict.fromkeys(max(scale, least_ratio**0.5) for scale in _SCALES)


def _latent(chunk: Chunk, weights: Tensor, constant: Tensor) -> Tensor:
    """Return ``(n, T)``, or for one output ``(n,)``."""
    dtype = chunk.features.dtype
    return (chunk.offset + chunk.features @ weights.to(dtype) + constant.to(dtype)).squeeze(-1)


def _best_constant(chunk: Chunk, response: Response) -> Tensor:
    """Return the targets' level. Far from it, the curvature of counts says nothing about the way there."""

    def loss(constant: Tensor) -> Tensor:
        fit = response.log_density(chunk.targets, (chunk.offset + constant).squeeze(-1)).sum()
        return (0.5 * (constant / WIDEST_LATENT).square().sum() - fit) / len(chunk.y)

    return minimize(loss, chunk.offset.new_zeros(chunk.offset.size(-1), dtype=torch.float64))


def _log_likelihood(weights: Tensor, constant: Tensor, design: Design, response: Response) -> Tensor:
    """Return the sum over the rows, with its gradient. One chunk's graph is in memory at a time."""
    leaves, total = [part.detach().requires_grad_() for part in (weights, constant)], weights.new_zeros(())
    for chunk in design:
        term = response.log_density(chunk.targets, _latent(chunk, *leaves)).double().sum()
        term.backward(inputs=leaves)
        total += term.detach()
    for part, leaf in zip((weights, constant), leaves, strict=True):
        assert leaf.grad is not None
        total = total + ((part - leaf.detach()) * leaf.grad).sum()  # Zero, with the gradient that was added up.
    return total


def _find_mode(start: _Mode, scale: float, design: Design, response: Response) -> _Mode:
    """Search in units of the last posterior's deviations, in which the loss is nearly round."""
    constant_variance = 1 / (start.constant_curvature + WIDEST_LATENT**-2)
    unit = (len(design) * torch.cat([start.variance(scale), constant_variance[None]])).sqrt()

    def position(step: Tensor) -> tuple[Tensor, Tensor]:
        move = unit * step
        return start.weights + move[:-1], start.constant + move[-1]

    def loss(step: Tensor) -> Tensor:
        weights, constant = position(step)
        penalty = 0.5 * ((weights / scale).square().sum() + (constant / WIDEST_LATENT).square().sum())
        return (penalty - _log_likelihood(start.basis @ weights, constant, design, response)) / len(design)

    weights, constant = position(minimize(loss, torch.zeros_like(unit)))
    return _expand(start.scales, start.basis @ weights, constant, design, response)


def _expand(scales: Tensor, unrotated: Tensor, constant: Tensor, design: Design, response: Response) -> _Mode:
    """Measure the curvature at these weights of the features themselves, and find the basis that suits it."""

    def curvatures() -> Iterator[tuple[Tensor, Tensor]]:
        for chunk in design:
            rows = response.curvature(chunk.targets, _latent(chunk, unrotated, constant))
            yield chunk.features, rows.view_as(chunk.offset)

    gram = Gram.total(Gram.of(features, rows[:, :0], rows.mean(-1)) for features, rows in curvatures())
    basis, curvature, constant_curvature = Spectrum(gram, scales).basis, torch.zeros_like(unrotated), 0 * constant
    for features, rows in curvatures():
        curvature += (features @ basis.to(features.dtype)).square().mT @ rows.to(features.dtype)
        constant_curvature += rows.sum(0)
    weights = basis.mT @ (unrotated / scales.square()[:, None])
    return _Mode(scales, basis, weights, constant, curvature, constant_curvature)


def _fit_dispersion(mode: _Mode, checks: Chunk, response: Response) -> None:
    """Fit the likelihood's parameters in place, as if the latent function were known."""
    y, mean = checks.targets, mode.latent(checks).double()
    parameters = response.likelihood.parameters()
    minimize(lambda _: -response.log_density(y, mean).mean(), mean.new_zeros(1), bound=8.0, parameters=parameters)


def _calibration(
    mode: _Mode, scale: float, checks: Chunk, level: Tensor, layout: Layout, response: Response, keep_mean: bool
) -> LatentCalibration:
    y, mean = checks.targets, mode.latent(checks).double()
    variance = (checks.features.double() @ mode.basis).square() @ mode.variance(scale)
    added = mean.view_as(variance) - checks.known - level
    held_out = HeldOut(added[None], variance[None], mean.new_full((len(y),), 1 / len(y)), len(y))
    return calibrate_latent(
        held_out, response, y, checks.known + level, may_scale=layout.is_flattered, keep_mean=keep_mean
    )
