"""Members on their folds and two ridge regressions, calibrated on held-out rows and pooled into one linear model."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from .._utils.minimize import minimize
from .._utils.random import fill_normal
from .._utils.scales import moments
from .._weights import KNOWN, BlocksPlusLowRank, Gaussian, mix
from ..learners import Concatenated
from ..likelihoods import HeteroscedasticGaussianLikelihood, NoiseCurve, OfNumberedRows, Response
from ..models import MAX_KERNEL_TARGETS
from ..training import Folds
from ._calibration import WIDEST_LATENT, Blend, HeldOut, NoiseCalibration, calibrate_latent, calibrate_noise
from ._members import Members, Problem, train_members
from ._ridges import LinearModel, Ridge, fit_ridge, kernel_for, linear_features

# More held-out rows would not change a calibration, nor more rows a ridge regression.
MAX_CALIBRATED_ROWS, _MAX_CALIBRATED_LATENTS = 100_000, 2_000_000
# The inverse temperatures under which a check judges the members, in steps of about a third.
_TRIAL_SHARPNESSES = (0.15, 0.2, 0.27, 0.36, 0.48, 0.62, 0.8, 1.0, 1.3)
# The place of the mean among a member's two outputs for a real target. The other is the log noise.
MEAN = 0
# The power of the noise by which rows are weighted: in the members' loss, and inversely in the ridge regressions.
_NOISE_POWER = 0.5
# A prediction costs the square of the Fourier features. The large block must gain this many nats on held-out rows.
_FOURIER_SIZES, _MIN_GAIN = (256, 512), 0.01
# This part of a member's error stays in their average, however much they disagree, and their variance stands for
# at most that part of the average's error.
_MIN_SHARED_ERROR, _MAX_MODEL_PART = 0.5, 0.7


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
        mean: With ``variance``, the predictions of the standardised targets at ``folds.held_out``: ``(M, T)``.
        variance: See ``mean``.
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
    variance: Tensor
    member_share: Tensor


class LatentFit(NamedTuple):
    """A pooled model of L logits or of a log rate: its network, its weights ``(L, F)`` and its offset ``(L,)``."""

    network: nn.Module
    weights: BlocksPlusLowRank
    offset: Tensor


def train_on_real_targets(problem: Problem, y: Tensor) -> Members:
    """Train members with a noise of their own on standardised targets ``(N, T)``, to their lowest squared error."""
    likelihood = HeteroscedasticGaussianLikelihood(beta=_NOISE_POWER, allow_missing=bool(y.isnan().any()))
    return train_members(problem, likelihood, y, y.new_zeros(2), squared_error)


def squared_error(outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
    """Estimate the error of the members' average, from their held-out outputs ``(M, T, 2)`` and targets ``(M, T)``."""
    return folds.merged_loss(lambda mean, y: (mean - y).square(), outputs[..., MEAN], y)


def fit_real(problem: Problem, y: Tensor, *, noise_varies: bool = True) -> RealFit:
    """Fit float64 targets ``(N, T)`` in any units. Each has two or more values that are not NaN."""
    center, scale = moments(y, problem.folds.row_weight)
    members = train_on_real_targets(problem, y := (y - center) / scale)
    folds = problem.folds.sample(MAX_CALIBRATED_ROWS, problem.generator)
    y = y[folds.origin]
    mean, log_noise = members.held_out(folds).unbind(-1)  # (M, T) each
    variance = members.held_out_variances(folds)[..., MEAN]

    def calibrate(ridges: list[Ridge], target: int) -> NoiseCalibration:
        is_known, values = ~y[:, target].isnan(), y[folds.held_out, target].nan_to_num()
        weight = normalize(folds.weight * is_known[folds.held_out], p=1, dim=0)
        means, variances = _side_by_side(mean, variance, ridges)[..., target]
        unit = log_noise[:, target].exp()
        means[0], variances[0], kept = _as_average(means[0], variances[0], unit, values, weight, folds)
        held_out = HeldOut(means, variances, weight, folds.effective_rows(is_known))
        found = calibrate_noise(held_out, values, noise_varies * log_noise[:, target])
        found.blend.widening[0] *= kept
        return found

    candidates = _real_ridges(problem, folds, y, mean, log_noise)
    calibrated = [[calibrate(ridges, target) for target in range(y.size(-1))] for ridges in candidates]
    losses = [sum(each.loss for each in by_target) / y.size(-1) for by_target in calibrated]
    best = min(range(len(losses)), key=lambda place: losses[place] + _MIN_GAIN * place)
    blends, curves, means, variances, _ = zip(*calibrated[best], strict=True)

    of_mean, of_log_noise = zip(*(weights.unbind(1) for weights in members.weights()), strict=True)
    blend = Blend(*map(torch.stack, zip(*blends, strict=True)))
    network, weights = pool(problem, of_mean, [ridge.model for ridge in candidates[best]], blend)
    readout = torch.cat([weights.mean for weights in of_log_noise], dim=-1) / len(of_log_noise)
    readout = pad(readout, (0, weights.mean.size(-1) - readout.size(-1)))
    noise = NoiseCurve(*map(torch.stack, zip(*curves, strict=True)))
    held_out = torch.stack(means, dim=-1), torch.stack(variances, dim=-1)
    return RealFit(network, weights, center, scale, readout, noise, folds, *held_out, blend.shares[:, 0])


def fit_latent(problem: Problem, response: Response, y: Tensor) -> LatentFit:
    """Fit packed targets ``(N, ...)``, whose latent values are of about 1, and in place the likelihood."""
    numbers, share = response.as_numbers(y.double()), problem.folds.row_weight / problem.folds.row_weight.sum()
    num_latents = numbers.size(-1)

    def nll(f: Tensor, y: Tensor) -> Tensor:
        return -response.log_density(y, f.squeeze(-1))

    def weak_prior(raw: Tensor) -> Tensor:
        return 0.5 * (raw / WIDEST_LATENT).square().sum() / problem.folds.num_units

    # All parts add to the best constant, on which they then fall back where they have learned nothing.
    values, frequencies = y, share
    if response.has_stock_units:  # Labels and counts take few values.
        values, inverse = y.unique(return_inverse=True)
        frequencies = inverse.bincount(share)
    offset = minimize(lambda f: frequencies @ nll(f.expand(len(values), -1), values) + weak_prior(f), numbers.mean(0))

    # The members' targets are row numbers, unless the likelihood can take the targets themselves.
    likelihood = response.likelihood if response.has_stock_units else OfNumberedRows(response, y)
    targets = y if response.has_stock_units else torch.arange(len(y), device=y.device)

    def loss(outputs: Tensor, targets: Tensor, folds: Folds) -> Tensor:
        """Members grow too sure long before they stop learning, and calibration will mend that."""
        own = targets[:, 0] if response.has_stock_units else y[targets[:, 0].long()]
        trials = (offset + by * outputs[:, 0] for by in (_TRIAL_SHARPNESSES if response.has_temperature else [1]))
        return torch.stack([folds.merged_loss(nll, f, own, is_positive=response.is_discrete) for f in trials]).min()

    members = train_members(problem, likelihood, targets[:, None], offset, loss)
    folds = problem.folds.sample(min(MAX_CALIBRATED_ROWS, _MAX_CALIBRATED_LATENTS // num_latents), problem.generator)
    mean, weights = members.held_out(folds)[:, 0], [own.unbind(0)[0] for own in members.weights()]
    # The softmax ignores a shift of all logits, so members that differ by one do not disagree.
    if num_latents > 1 and response.has_temperature:
        mean = mean - mean.mean(-1, keepdim=True)
        for own in weights:
            own.mean = own.mean - own.mean.mean(0)
    y = y[folds.origin][folds.held_out]

    def best_line(values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slope and the shifts that turn held-out values into latent ones."""

        def loss(raw: Tensor) -> Tensor:
            return folds.weight @ nll(offset + raw[0].abs() * values + raw[1:], y) + weak_prior(raw)

        # A fold lacks its own rows, so a useless model would pass for a good one with its sign turned.
        line = minimize(loss, pad(values.new_ones(1), (0, num_latents)))
        return line[0].abs(), line[1:]

    if response.has_temperature:
        slope, _ = best_line(mean)
        mean, weights = slope * mean, [own.times(slope) for own in weights]
    ridges = [ridge.along(*best_line(ridge.mean)) for ridge in _latent_ridges(problem, folds, numbers[folds.origin])]
    means, variances = _side_by_side(mean, folds.scatter(mean).expand_as(mean), ridges)
    found = calibrate_latent(
        HeldOut(means, variances, folds.weight, folds.effective_rows()), response, y, offset, folds
    )
    blend = Blend(*(part.expand(num_latents, -1) for part in found.blend))
    network, merged = pool(problem, weights, [ridge.model for ridge in ridges], blend)
    merged.mean = found.sharpness * merged.mean
    return LatentFit(network, merged, offset + found.bias)


def pool(
    problem: Problem, members: Sequence[Gaussian], others: Sequence[LinearModel], blend: Blend
) -> tuple[nn.Module, BlocksPlusLowRank]:
    """Return the features of all, and the weights ``(T, F)`` of their mixture under a blend ``(T, S)``."""
    shares, widening = blend.shares.mT, blend.widening.mT
    parts = [
        mix(members, shares.new_full((len(members), shares.size(-1)), 1 / len(members))),
        *(other.weights for other in others),
    ]
    widened = [part.times(factor) for part, factor in zip(parts, (widening / shares).sqrt(), strict=True)]
    for own, part in zip(widened, parts, strict=True):
        own.mean = part.mean
    weights = mix(widened, shares)
    networks = [network.module for network in problem.networks]
    if problem.columns is not None:
        networks.append(nn.Sequential(problem.columns, Concatenated(other.network for other in others)))
    return Concatenated(networks), weights


def _as_average(
    mean: Tensor, variance: Tensor, unit: Tensor, y: Tensor, weight: Tensor, folds: Folds
) -> tuple[Tensor, Tensor, Tensor]:
    """Return stand-ins for the held-out means and variances of the members' average, and the part of Σ that it keeps.

    The average errs less than one member, by the members' scatter. All is measured in the variances ``unit``.
    """
    scatter, error = folds.scatter(mean, unit), weight @ ((y - mean).square() / unit)
    shared = (1 - scatter / error).nan_to_num(1).clamp_min(_MIN_SHARED_ERROR)
    # Merged, the members' variance holds their scatter too. The error near the data bears out only so much of that.
    variance = variance + scatter * unit
    kept = (_MAX_MODEL_PART * shared * error / (weight @ (variance / unit))).nan_to_num(1).clamp(KNOWN, 1)
    return y.lerp(mean, shared.sqrt()), kept * variance, kept


def _side_by_side(mean: Tensor, variance: Tensor, ridges: list[Ridge]) -> Tensor:
    """Return the held-out means and variances of the members and then of the ridges, ``(2, S, M, T)``."""
    means = torch.stack([mean, *(ridge.mean for ridge in ridges)])
    return torch.stack([means, torch.stack([variance, *(ridge.variance for ridge in ridges)])])


def _real_ridges(problem: Problem, folds: Folds, y: Tensor, mean: Tensor, log_noise: Tensor) -> list[list[Ridge]]:
    """Return the linear regression with each size of the Fourier block."""
    if problem.columns is None:
        return [[]]
    x, generator = problem.columns_at(folds.origin), problem.generator
    precision = folds.row_weight * (-_NOISE_POWER * folds.by_row(log_noise.mean(-1))).softmax(0)
    by_target = precision[:, None] * ~y.isnan()
    # Guesses stand in for missing targets, and set only the kernel.
    error = (y[folds.held_out] - mean).square().nanmean(0).sqrt()
    y = y.where(~y.isnan(), folds.by_row(mean) + error * fill_normal(torch.empty_like(y), generator))
    kernel = kernel_for(x, y, precision, folds, generator)
    linear = fit_ridge(linear_features(x, generator), x, y, by_target, folds, None)
    sizes = _FOURIER_SIZES if problem.may_shrink else _FOURIER_SIZES[1:]
    sizes = _FOURIER_SIZES[:1] if y.size(-1) > MAX_KERNEL_TARGETS else sizes  # Each target has its own covariance.
    features = [kernel.features(size, like=x, generator=generator) for size in sizes]
    return [[linear, fit_ridge(each, x, y, by_target, folds, kernel.noise)] for each in features]


def _latent_ridges(problem: Problem, folds: Folds, numbers: Tensor) -> list[Ridge]:
    if problem.columns is None:
        return []
    x, generator = problem.columns_at(folds.origin), problem.generator
    center, scale = moments(numbers, folds.row_weight)
    y, precision = (numbers - center) / scale.square().mean().sqrt(), folds.row_weight
    blends = y @ _contrasts(y, generator)
    kernel = kernel_for(x, blends / moments(blends)[1], precision, folds, generator)
    linear = fit_ridge(linear_features(x, generator), x, y, precision[:, None], folds, None)
    features = kernel.features(_FOURIER_SIZES[0], like=x, generator=generator)
    return [linear, fit_ridge(features, x, y, precision[:, None], folds, kernel.noise.mean(0, keepdim=True))]


def _contrasts(y: Tensor, generator: torch.Generator) -> Tensor:
    """Return a few orthogonal blends of C classes, ``(C, K)``. Free ones might all pick a class that shows nothing."""
    count = min(y.size(-1) - 1, MAX_KERNEL_TARGETS)
    draws = fill_normal(y.new_empty(y.size(-1), count), generator)
    directions = torch.linalg.qr(pad(draws, (1, 0), value=1)).Q
    return directions[:, 1:] if count else directions  # The first is the sum of the classes, which is constant.
