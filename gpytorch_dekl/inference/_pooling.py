"""Members on their folds and a posterior on fixed features, calibrated on held-out rows and pooled into one model.

The result has the moments of their mixture, except that the posterior's own variance stays whole, whatever its share:
it is what grows away from the data.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from gpytorch.likelihoods import Likelihood, MultitaskGaussianLikelihood
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn.functional import normalize, pad

from .._utils.scales import moments
from .._weights import KNOWN, BlocksPlusLowRank, Gaussian, mix
from ..learners import Concatenated
from ..likelihoods import (
    CurveResponse,
    HeteroscedasticGaussianLikelihood,
    LikelihoodParameters,
    NoiseCurve,
    Response,
    response_of,
)
from ..training import Folds
from ._calibration import Calibration, HeldOut, calibrate
from ._members import Members, Problem, train_members
from ._reference import LinearModel, Reference, fit_reference

# More held-out rows would not change a calibration, nor more rows a posterior on a few hundred features.
MAX_CALIBRATED_ROWS, _MAX_CALIBRATED_LATENTS = 100_000, 2_000_000
# The inverse temperatures under which a check judges the members, in steps of about a third.
_TRIAL_SHARPNESSES = (0.15, 0.2, 0.27, 0.36, 0.48, 0.62, 0.8, 1.0, 1.3)
# The place of the mean among a member's two outputs for a real target. The other is the log noise.
MEAN = 0
# The power of the noise by which rows are weighted: in the members' loss, and inversely in the posterior.
_NOISE_POWER = 0.5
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
    """A pooled model of L latent functions, f = offset + unit·Φa: its network, its weights ``(L, F)``, and ``(L,)``."""

    network: nn.Module
    weights: BlocksPlusLowRank
    offset: Tensor
    unit: Tensor


class _MembersFit(NamedTuple):
    """Each member's weights, a factor ``(L,)`` on their covariance, and held-out moments. All in standard units."""

    weights: Sequence[Gaussian]
    widening: Tensor
    mean: Tensor
    variance: Tensor


def train_on_real_targets(problem: Problem, y: Tensor) -> Members:
    """Train members with a noise of their own on standardised targets ``(N, T)``, to their lowest squared error."""
    likelihood = HeteroscedasticGaussianLikelihood(beta=_NOISE_POWER, allow_missing=bool(y.isnan().any()))
    return train_members(problem, likelihood, y, y.new_zeros(2), squared_error)


def squared_error(outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
    """Estimate the error of the members' average, from their held-out outputs ``(M, T, 2)`` and targets ``(M, T)``."""
    return folds.merged_loss(lambda mean, y: (mean - y).square(), outputs[..., MEAN], y)


def fit_real(problem: Problem, y: Tensor) -> RealFit:
    """Fit float64 targets ``(N, T)`` in any units, with a noise that varies. Each has two or more that are not NaN."""
    center, scale = moments(y, problem.folds.row_weight)
    y = (y - center) / scale
    folds = problem.folds.sample(MAX_CALIBRATED_ROWS, problem.generator)
    members, log_noise, log_noise_weights = _fit_real_members(problem, folds, y)
    y, zeros, ones = y[folds.origin], torch.zeros_like(center), torch.ones_like(scale)

    precision = (-_NOISE_POWER * folds.by_row(log_noise.mean(-1))).softmax(0)
    constant_noise = LikelihoodParameters(response_of(MultitaskGaussianLikelihood(len(ones)).to(ones)), ones)
    references = fit_reference(problem, folds, constant_noise, y, zeros, precision * folds.row_weight)

    response, y = CurveResponse(log_noise, folds.weight), y[folds.held_out]
    parameters, packed = LikelihoodParameters(response, ones), torch.cat([y, log_noise], dim=-1)
    start = parameters.start(_first_noise(y, [members, *references], folds))
    found, calibration, held_out = _pooled(problem, folds, members, references, parameters, start, packed, zeros)
    mean, variance = calibration.moments(held_out)
    readout = pad(log_noise_weights, (0, found.weights.mean.size(-1) - log_noise_weights.size(-1)))
    noise = NoiseCurve(*(part.detach() for part in response.curve))
    variance = variance + noise.variance(log_noise)
    return RealFit(*found[:2], center, scale, readout, noise, folds, mean, variance, calibration.shares[0, 0])


def fit_latent(problem: Problem, response: Response, y: Tensor, num_latents: int) -> LatentFit:
    """Fit packed float64 targets ``(N, P)``, and in place the float64 likelihood."""
    folds = problem.folds.sample(min(MAX_CALIBRATED_ROWS, _MAX_CALIBRATED_LATENTS // num_latents), problem.generator)
    sampled, weight = y[folds.origin], folds.row_weight / folds.row_weight.mean()
    center, unit = response.units(sampled, sampled.new_zeros(len(sampled), num_latents), weight[:, None])
    parameters = LikelihoodParameters(response, unit)
    parameters.write(parameters.start(torch.ones_like(unit)))
    references = fit_reference(problem, folds, parameters, sampled, center, weight)

    targets, start = sampled[folds.held_out], parameters.read(like=y)
    if response.has_constant_noise:
        members, _, _ = _fit_real_members(problem, folds, (y - center) / unit)
        start = parameters.start(_first_noise((targets - center) / unit, [members, *references], folds))
    else:
        members = _fit_latent_members(problem, folds, parameters, y, center)
    return _pooled(problem, folds, members, references, parameters, start, targets, center)[0]


def pool(
    problem: Problem, members: Sequence[Gaussian], others: Sequence[LinearModel], shares: Tensor, widening: Tensor
) -> tuple[nn.Module, BlocksPlusLowRank]:
    """Return the features of all, and the weights ``(T, F)`` of a mixture of the members' average and the others.

    Each of those S parts has its ``shares`` ``(S, T)``, and its own covariance counts ``widening`` times, likewise.
    """
    average = mix(members, shares.new_full((len(members), shares.size(-1)), 1 / len(members)))
    parts = [average, *(other.weights for other in others)]
    widened = [part.times(factor) for part, factor in zip(parts, (widening / shares).sqrt(), strict=True)]
    for own, part in zip(widened, parts, strict=True):
        own.mean = part.mean
    networks = [network.module for network in problem.networks]
    if problem.columns is not None:
        networks.append(nn.Sequential(problem.columns, Concatenated(other.network for other in others)))
    return Concatenated(networks), mix(widened, shares)


def _pooled(
    problem: Problem,
    folds: Folds,
    members: _MembersFit,
    references: list[Reference],
    parameters: LikelihoodParameters,
    start: Tensor,
    y: Tensor,
    center: Tensor,
) -> tuple[LatentFit, Calibration, HeldOut]:
    """Calibrate on the packed targets of the held-out rows, from the θ ``start``."""
    unit, nothing = parameters.unit, torch.zeros_like(members.variance)
    means = torch.stack([members.mean, *(each.mean for each in references)])
    own_variances = [members.variance, *(each.variance for each in references)]
    whole = nothing
    if references:
        whole, own_variances[-1] = own_variances[-1], nothing
    weight = folds.effective_rows() * folds.weight[:, None]
    held_out = HeldOut(
        unit * means, unit.square() * whole, center, y, weight, unit.square() * torch.stack(own_variances)
    )
    calibration = calibrate(held_out, parameters, start)

    shares, sharpness = calibration.shares[:, 0], calibration.sharpness.flatten()
    widening = torch.cat([shares[:1] * members.widening, shares[1:]])
    if references:
        widening[-1] = calibration.factor / sharpness[-1].square()
    of_members = [own.times(sharpness[0]) for own in members.weights]
    others = [
        LinearModel(each.model.network, each.model.weights.times(own))
        for each, own in zip(references, sharpness[1:], strict=True)
    ]
    network, weights = pool(problem, of_members, others, shares, widening)
    return LatentFit(network, weights, center + calibration.bias, unit), calibration, held_out


def _first_noise(y: Tensor, models: Sequence[_MembersFit | Reference], folds: Folds) -> Tensor:
    """Return the part ``(T,)`` of the best model's squared error that its variance leaves, or at least a quarter."""
    weight = normalize(folds.weight[:, None] * ~y.isnan(), p=1, dim=0)
    errors = torch.stack([(weight * (y - model.mean).square()).nansum(0) for model in models])
    variances = torch.stack([(weight * model.variance).sum(0) for model in models])
    return (errors - variances).maximum(errors / 4).amin(0) + torch.finfo(torch.float32).eps ** 2


def _fit_real_members(problem: Problem, folds: Folds, y: Tensor) -> tuple[_MembersFit, Tensor, Tensor]:
    """Take standardised targets. Also return the members' held-out log noise, and the weights of its average."""
    members = train_on_real_targets(problem, y)
    mean, log_noise = members.held_out(folds).unbind(-1)  # (M, T) each
    variance = members.held_out_variances(folds)[..., MEAN]
    of_mean, of_log_noise = zip(*(weights.unbind(1) for weights in members.weights()), strict=True)
    mean, variance, kept = _as_average(mean, variance, log_noise.exp(), y[folds.origin[folds.held_out]], folds)
    log_noise_weights = torch.cat([weights.mean for weights in of_log_noise], dim=-1) / len(of_log_noise)
    return _MembersFit(of_mean, kept, mean, variance), log_noise, log_noise_weights


def _as_average(mean: Tensor, variance: Tensor, unit: Tensor, y: Tensor, folds: Folds) -> tuple[Tensor, Tensor, Tensor]:
    """Return stand-ins for the held-out means and variances of the members' average, and the part of Σ that it keeps.

    The average has no held-out rows. It errs less than one member, by the members' scatter (Krogh and Vedelsby, 1995),
    so the residuals are shrunk by that. All is ``(M, T)``, and is measured in the variances ``unit``.
    """
    weight, y = normalize(folds.weight[:, None] * ~y.isnan(), p=1, dim=0), y.where(~y.isnan(), mean)
    scatter, error = folds.scatter(mean, unit), (weight * (y - mean).square() / unit).sum(0)
    shared = (1 - scatter / error).nan_to_num(1).clamp_min(_MIN_SHARED_ERROR)
    # Merged, the members' variance holds their scatter too. The error near the data bears out only so much of that.
    variance = variance + scatter * unit
    kept = (_MAX_MODEL_PART * shared * error / (weight * variance / unit).sum(0)).nan_to_num(1).clamp(KNOWN, 1)
    return y.lerp(mean, shared.sqrt()), kept * variance, kept


def _fit_latent_members(
    problem: Problem, folds: Folds, parameters: LikelihoodParameters, y: Tensor, center: Tensor
) -> _MembersFit:
    """Train the members under the likelihood's present parameters. They add to the centre."""
    response, unit = parameters.response, parameters.unit

    def misfit(f: Tensor, y: Tensor) -> Tensor:
        return -response.log_density(y, f)

    def loss(outputs: Tensor, targets: Tensor, folds: Folds) -> Tensor:
        """Members grow too sure long before they stop learning, and calibration will mend that."""
        own = y[folds.origin[folds.held_out]]
        trials = (
            center + by * unit * outputs[:, 0] for by in (_TRIAL_SHARPNESSES if response.has_temperature else [1])
        )
        return torch.stack([folds.merged_loss(misfit, f, own, is_positive=response.is_discrete) for f in trials]).min()

    if response.is_discrete and response.has_stock_units:  # These have a quicker objective of their own.
        members = train_members(problem, response.likelihood, y, center, loss)
    else:
        numbers = torch.arange(len(y), device=y.device)[:, None]
        members = train_members(problem, _OfNumberedRows(response, y, center, unit), numbers, 0 * center, loss)
    mean, weights = members.held_out(folds)[:, 0], [own.unbind(0)[0] for own in members.weights()]
    # The softmax ignores a shift of all logits, so members that differ by one do not disagree.
    if response.has_temperature and len(center) > 1:
        mean = mean - mean.mean(-1, keepdim=True)
        for own in weights:
            own.mean = own.mean - own.mean.mean(0)
    return _MembersFit(weights, torch.ones_like(unit), mean, folds.scatter(mean).expand_as(mean))


class _OfNumberedRows(Likelihood):
    """Lets a variational objective train in standard units under any response. Its targets are row numbers in y."""

    def __init__(self, response: Response, y: Tensor, center: Tensor, unit: Tensor) -> None:
        super().__init__()
        self.response, self.y, self.center, self.unit = response, y, center, unit

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Normal:
        """Return a distribution that shows only the shape: one density for all of a row's latent values."""
        return Normal(function_samples[..., 0], 1)

    def expected_log_prob(self, observations: Tensor, function_dist: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Average the log density over the latent values."""
        mean, variance = (part.reshape(-1, len(self.unit)) for part in (function_dist.mean, function_dist.variance))
        y = self.y[observations.long().flatten()]
        densities = self.response.log_densities(y, self.center + self.unit * mean, self.unit.square() * variance)
        return densities.mean(0).sum(-1).view(observations.shape)
