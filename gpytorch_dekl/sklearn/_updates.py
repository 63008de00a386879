"""What later rows change in a fitted regressor: its weights, its spread, its support and its point masses.

A target y is taken back to the latent scale, as z = mean + stddev·r for its standardised residual r. The weights are
then conditioned on z = f(x) + ε in closed form. Where |r| passes a threshold t, the variance of ε grows by
(|r| / t - 1)·stddev², so that the row's influence is bounded.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._utils.memory import CHUNK_SIZE, join_rows
from .._utils.privacy import MIN_CELL
from .._weights import BlocksPlusLowRank
from ..learners import Scale
from ..likelihoods import ENDLESS_NOISE
from ..models import DEKL
from ..variational import posterior_weights, with_weights
from ._features.extrapolation import ExtrapolationFeatures
from ._new_levels import layer_of
from ._predictors import RegressionMoments
from ._saving.estimators import FittedFunction
from ._targets.masses import PointMasses, far_targets, mass_values, nearest_mass
from ._targets.observation import Moments, ObservationModel
from ._targets.warps import pinball_loss

# A row further than this many deviations from its prediction is far from it.
_MAX_DEVIATIONS = 4.0
# A calibration aims at the ends of the usual intervals, and the scale so far counts as this many rows.
_LEVELS, _PRIOR_ROWS = (0.025, 0.05, 0.1, 0.9, 0.95, 0.975), 10


class NewObservations(NamedTuple):
    """Rows that a fitted regressor has not seen.

    Attributes:
        observation: Its observation model, with the support and the point masses that they show.
        before: Its predictions of them.
        residuals: Their standardised latent residuals ``(T, N)``. NaN is missing, or belongs to a point mass.
    """

    observation: ObservationModel
    before: Moments
    residuals: Tensor

    @classmethod
    def of(
        cls,
        model: DEKL,
        observation: ObservationModel,
        x: Tensor,
        y: Tensor,
        generator: torch.Generator | None,
        *,
        are_counted: bool = False,
    ) -> "NewObservations":
        """Take targets ``(N, T)``, which the masses may have counted already.

        Where many latent values give a target, one is drawn, or with no generator their median.
        """
        observation = _with_widened_support(observation, y)
        before, outcome = predicted_moments(model, observation, x), observation.outcome
        inside = y.nan_to_num().clamp(outcome.lower, outcome.upper).mT
        residuals = outcome.residuals(before.latent_mean, before.latent_stddev, inside, generator)
        is_far = (residuals.abs() > _outlier_threshold(observation)) & ~y.isnan().mT
        medians = outcome(before.latent_mean, before.latent_stddev, torch.zeros_like(residuals))
        counter = copy.deepcopy(observation) if are_counted else observation
        is_in_mass = _add_to_masses(counter, y, is_far.mT, medians.mT)
        return cls(observation, before, residuals.masked_fill((y.isnan() | is_in_mass).mT, torch.nan))


@torch.no_grad()
def update_regressor(model: DEKL, rows: NewObservations, x: Tensor, categories: list[int]) -> tuple[DEKL, Tensor]:
    """Condition on the rows. Also return which of their targets ``(N, T)`` counted for less.

    A row pulls no harder than one at the threshold would (Huber, 1964). Rows that agree move the threshold out to them.
    """
    before, residuals = rows.before, rows.residuals.nan_to_num()
    both_ways = pad(torch.stack([-residuals, residuals]), (0, MIN_CELL))
    below, above = both_ways.topk(MIN_CELL).values[..., -1:].maximum(_outlier_threshold(rows.observation))
    excess = (residuals / torch.where(residuals < 0, -below, above)).clamp_min(1)
    noise = before.latent_noise + (excess - 1) * before.latent_stddev.square()
    latent = before.latent_mean + before.latent_stddev * residuals
    noise = noise.masked_fill(rows.residuals.isnan(), ENDLESS_NOISE)
    # Two variances are not shared with the next row, so they count as noise: the members' disagreement, which is the
    # low-rank factor, and that of an unknown level.
    weights = BlocksPlusLowRank.of(posterior_weights(model))
    without_disagreement = copy.deepcopy(with_weights(model, weights.with_factor(weights.factor[..., :0])))
    if categories:
        layer_of(without_disagreement, ExtrapolationFeatures).slope[categories] = 0
    shared_variance = predicted_moments(without_disagreement, rows.observation, x).latent_variance
    unshared_variance = (before.latent_variance - shared_variance).clamp_min(0)
    updated = without_disagreement.condition(x, latent.mT, noise=(noise + unshared_variance).mT)
    if categories:
        layer_of(updated, ExtrapolationFeatures).slope.copy_(layer_of(model, ExtrapolationFeatures).slope)
    updated = with_weights(updated, BlocksPlusLowRank.of(posterior_weights(updated)).with_factor(weights.factor))
    return updated, (excess > 1).mT


@torch.no_grad()
def usual_targets(model: DEKL, observation: ObservationModel, x: Tensor) -> Tensor:
    """Return values ``(K, T)`` that span the targets so far, and the predictions of these rows."""
    predicted = predicted_moments(model, observation, x)
    values = [predicted.mean + sign * predicted.variance.sqrt() for sign in (-1, 1)]
    if observation.departures.any():  # It holds each target's part of the scale. Format 1 has none.
        scale = layer_of(model, Scale).factor * observation.departures.amax(-1, keepdim=True).sqrt()
        center = model.mean_module.constant.view(-1, 1)
        values.append(observation.outcome.warp(center + scale * scale.new_tensor([-1, 1])))
    return torch.cat(values, dim=-1).mT


def best_spread(function: FittedFunction, x: Tensor, y: Tensor) -> tuple[ObservationModel, Tensor]:
    """Return the observation model after unseen rows, and the factors ``(T,)`` on its spread that suit them.

    Each factor minimises the pinball loss of the residuals' quantiles, and is then shrunk towards 1.
    """
    generator = torch.Generator().manual_seed(0)
    observation, _, residuals = NewObservations.of(function.model, function.noise, x, y, generator)
    levels = residuals.new_tensor(_LEVELS)
    quantiles = observation.outcome.residual(torch.special.ndtri(levels).repeat(len(residuals), 1))
    log_factors, best = torch.linspace(-3, 5, 401).to(residuals), []
    for values, own in zip(residuals, quantiles, strict=True):
        known = values[~values.isnan()]
        losses = torch.stack([pinball_loss(known, factor * own, levels).sum() for factor in log_factors.exp()])
        best.append(log_factors[losses.argmin()] * len(known) / (len(known) + _PRIOR_ROWS))
    return observation, torch.stack(best).exp()


def with_spread(observation: ObservationModel, factor: Tensor) -> ObservationModel:
    """Return a copy whose residuals are ``factor`` ``(T,)`` times as large."""
    observation = copy.deepcopy(observation)
    observation.outcome.residual.values *= factor[:, None]
    observation.spread = factor[:, None] * (1 if observation.spread is None else observation.spread)
    return observation


@torch.no_grad()
def predicted_moments(model: DEKL, observation: ObservationModel, x: Tensor) -> Moments:
    """Predict in bounded memory."""
    predictor, chunks = RegressionMoments(model, observation), x.split(CHUNK_SIZE // observation.num_targets + 1)
    return Moments.unpack(join_rows((predictor.marginals(rows).pack() for rows in chunks), len(x)))


def _outlier_threshold(observation: ObservationModel) -> Tensor:
    """Return the residual ``(T, 1)`` beyond which a row is far. Heavy tails put it further out."""
    scores = observation.departures.new_full((observation.num_targets, 1), _MAX_DEVIATIONS)
    return observation.outcome.residual(scores).clamp_min(_MAX_DEVIATIONS)


def _with_widened_support(observation: ObservationModel, y: Tensor) -> ObservationModel:
    """Return a copy without a rounding that the targets ``(N, T)`` break, or a bound that they cross.

    Behind the bound of a warp or a mass, the latent function stands for nothing that was measured. Such a bound stays.
    """
    observation = copy.deepcopy(observation)
    outcome = observation.outcome
    outcome.rounding[(y.frac().abs() > 0).any(0)] = 0
    if not observation.is_latent:
        outcome.lower[(y < outcome.lower).any(0)] = -torch.inf
        outcome.upper[(y > outcome.upper).any(0)] = torch.inf
    return observation


def _add_to_masses(observation: ObservationModel, y: Tensor, is_far: Tensor, medians: Tensor) -> Tensor:
    """Count the targets ``(N, T)`` that lie at a point mass, or that are enough to make a new one. Return which do."""
    masses = observation.masses or PointMasses(0, observation.num_targets, observation.num_features).to(y.device)
    is_outside = (y < observation.outcome.lower) | (y > observation.outcome.upper)
    by_target, is_counted = [], torch.zeros_like(is_far)
    for index, values in enumerate(y.mT):
        is_used = (masses.offset[:, index] != 0) | masses.weight[:, index].any(-1)
        known, weight, offset = (part[is_used, index] for part in (masses.values, masses.weight, masses.offset))
        # A mass of few rows is stored only roughly.
        is_near = (values[:, None] - known).abs() < (known - medians[:, index, None]).abs() / 4
        is_at_known = is_near.any(-1) & (is_far | is_outside)[:, index]
        is_new = (far_targets(values) & is_far[:, index] | is_outside[:, index]) & ~is_at_known
        is_new &= is_new.sum() >= MIN_CELL
        is_counted[:, index] = is_at_known | is_new

        known = torch.cat([known, mass_values(values[is_new], medians[:, index].mean())])
        counts = nearest_mass(values[is_counted[:, index]], known).sum(0)
        total = observation.num_rows + (~values.isnan()).sum().clamp_min(1)
        added, kept = len(known) - len(offset), observation.num_rows / total
        weight, offset = (torch.cat([part, part.new_zeros(added, *part.shape[1:])]) for part in (weight, offset))
        by_target.append((known, kept * weight, kept * offset + counts / total))
    if observation.masses is not None or is_counted.any():
        observation.masses = PointMasses.stack(by_target)
    observation.num_rows += len(y)
    return is_counted
