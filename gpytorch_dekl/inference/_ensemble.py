"""The members' average, as one of the models that a cross-fit pools: how they train, and what they predict.

For real targets, member k has two outputs: y ~ N(mₖ(x), exp gₖ(x)). Under any other likelihood its outputs are the
latent values. The average has the mean and the covariance of the even mixture of the members.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .._data.folds import Folds
from .._weights import KNOWN, BlocksPlusLowRank, Gaussian, mix
from ..likelihoods import HeteroscedasticGaussianLikelihood, LikelihoodParameters, response_of
from ._members import Members, Problem, train_members
from ._reference import Component

# The inverse temperatures under which a check judges the members, in steps of about a third.
_TRIAL_SHARPNESSES = (0.15, 0.2, 0.27, 0.36, 0.48, 0.62, 0.8, 1.0, 1.3)
# The place of the mean among a member's two outputs for a real target. The other is the log noise.
MEAN = 0
# The power of the noise by which rows are weighted: in the members' loss, and inversely in the posterior.
NOISE_POWER = 0.5
# This part of a member's error stays in their average, however much they disagree.
_MIN_SHARED_ERROR = 0.5


def train_on_real_targets(problem: Problem, y: Tensor) -> Members:
    """Train members with a noise of their own on standardised targets ``(N, T)``, to their lowest squared error."""
    response = response_of(HeteroscedasticGaussianLikelihood(beta=NOISE_POWER, allow_missing=bool(y.isnan().any())))

    def log_density(y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return response.expected_log_density(y.mT, mean.mT, variance.mT)

    members = Members(problem, y.size(-1), 2, is_real=True)
    return train_members(problem, members, y.to(problem.dtype), log_density, squared_error)


def squared_error(outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
    """Estimate the error of the members' average, from their held-out outputs ``(M, T, 2)`` and targets ``(M, T)``."""
    return folds.merged_loss(lambda mean, y: (mean - y).square(), outputs[..., MEAN], y)


def average(members: Sequence[Gaussian]) -> BlocksPlusLowRank:
    """Return the weights ``(T, F)`` of an even mixture."""
    like = members[0].mean
    return mix(members, like.new_full((len(members), len(like)), 1 / len(members)))


def fit_real_members(problem: Problem, folds: Folds, y: Tensor) -> tuple[Component, Tensor, Tensor]:
    """Take standardised targets. Also return the members' held-out log noise, and the weights of its average."""
    members = train_on_real_targets(problem, y)
    means, variances = members.held_out(folds)
    (mean, log_noise), variance = means.unbind(-1), variances[..., MEAN]  # (M, T) each
    of_mean, of_log_noise = zip(*(weights.unbind(1) for weights in members.weights()), strict=True)
    mean, variance, kept = _as_average(mean, variance, log_noise.exp(), y[folds.origin[folds.held_out]], folds)
    return Component(average(of_mean).widened(kept), mean, variance), log_noise, average(of_log_noise).mean


def fit_latent_members(
    problem: Problem, folds: Folds, likelihood: LikelihoodParameters, y: Tensor, center: Tensor
) -> Component:
    """Train the members under the likelihood's present parameters. They add to the centre."""
    response, unit = likelihood.response, likelihood.unit

    def misfit(f: Tensor, y: Tensor) -> Tensor:
        return -response.log_density(y, f)

    def loss(outputs: Tensor, y: Tensor, folds: Folds) -> Tensor:
        """Members grow too sure long before they stop learning, and calibration will mend that."""
        trials = (
            center + by * unit * outputs[:, 0] for by in (_TRIAL_SHARPNESSES if response.has_temperature else [1])
        )
        return torch.stack([folds.merged_loss(misfit, f, y, is_positive=response.is_discrete) for f in trials]).min()

    def log_density(y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        mean, variance = center + unit * mean[:, 0].mT, unit.square() * variance[:, 0].mT  # (K, n, L)
        if response.is_discrete and response.bare_class is not None:  # These have a closed form.
            return response.expected_log_density(y[..., 0], mean.squeeze(-1), variance.squeeze(-1))
        return response.log_densities(y.flatten(0, 1), mean.flatten(0, 1), variance.flatten(0, 1)).mean(0)

    members = train_members(problem, Members(problem, 1, len(center), is_real=False), y, log_density, loss)
    mean, weights = members.held_out(folds)[0, :, 0], [own.unbind(0)[0] for own in members.weights()]
    # The softmax ignores a shift of all logits, so members that differ by one do not disagree.
    if response.is_categorical and len(center) > 1:
        mean = mean - mean.mean(-1, keepdim=True)
        for own in weights:
            own.mean = own.mean - own.mean.mean(0)
    return Component(average(weights), mean, folds.scatter(mean).expand_as(mean))


def _as_average(mean: Tensor, variance: Tensor, unit: Tensor, y: Tensor, folds: Folds) -> tuple[Tensor, Tensor, Tensor]:
    """Return stand-ins for the held-out means and variances of the members' average, and the part of Σ that it keeps.

    The average has no held-out rows. It errs less than one member, by the members' scatter (Krogh and Vedelsby, 1995),
    so the residuals are shrunk by that. All is ``(M, T)``, and is measured in the variances ``unit``.
    """
    weight, y = normalize(folds.weight[:, None] * ~y.isnan(), p=1, dim=0), y.where(~y.isnan(), mean)
    scatter, error = folds.scatter(mean, unit), (weight * (y - mean).square() / unit).sum(0)
    # Few rows can overstate the scatter. The members would then win the stacking, with intervals that are too narrow.
    shared = (1 - folds.belief_in_pairs() * scatter / error).nan_to_num(1).clamp_min(_MIN_SHARED_ERROR)
    # Merged, the members' variance holds their scatter too. It may not exceed their error near the data.
    variance = variance + scatter * unit
    kept = (shared * error / (weight * variance / unit).sum(0)).nan_to_num(1).clamp(KNOWN, 1)
    return y.lerp(mean, shared.sqrt()), kept * variance, kept
