"""What later rows change in a fitted regressor: its weights, its spread and its support.

A target y is taken back to the latent scale, as z = mean + stddev·r for its standardised residual r. The weights are
then conditioned on z = f(x) + ε in closed form, where ε has heavy tails (Huber, 1964): if |r| passes a threshold t,
the variance of ε grows by (|r| / t - 1)·stddev², so that the row pulls as one at t would.

A far row may also mean that f has changed. So rows that confirm one another count in full, up to t for each of their
pairs. Then Σ gains the term ddᵀ, for the change d in the weights that would follow the far rows: the intervals widen
until later rows decide.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.memory import CHUNK_SIZE, join_rows
from .._weights import BlocksPlusLowRank
from ..learners import Scale
from ..likelihoods import ENDLESS_NOISE
from ..models import DEKL
from ..variational import posterior_weights, with_weights
from ._features.extrapolation import ExtrapolationFeatures
from ._new_levels import layer_of
from ._predictors import RegressionMoments
from ._saving.estimators import FittedFunction
from ._targets.masses import far_targets
from ._targets.observation import Moments, ObservationModel
from ._targets.warps import pinball_loss

# A row further than this many deviations from its prediction is far from it.
_MAX_DEVIATIONS = 4.0
# A calibration aims at the ends of the usual intervals. Against narrowing, the scale so far counts as this many rows.
_LEVELS, _PRIOR_ROWS = (0.025, 0.05, 0.1, 0.9, 0.95, 0.975), 10


class NewObservations(NamedTuple):
    """Rows that a fitted regressor has not seen.

    Attributes:
        observation: Its observation model, with the support that they show.
        before: Its predictions of them.
        residuals: Their standardised latent residuals ``(T, N)``. NaN is missing, or belongs to a point mass.
        threshold: The residual ``(T, 1)`` beyond which a row is far. Heavy tails put it further out.
        is_outside: Which targets lie beyond a bound that stays, ``(T, N)``. They count as lying on it.
    """

    observation: ObservationModel
    before: Moments
    residuals: Tensor
    threshold: Tensor
    is_outside: Tensor

    @classmethod
    def of(
        cls, model: DEKL, observation: ObservationModel, x: Tensor, y: Tensor, generator: torch.Generator | None
    ) -> "NewObservations":
        """Take targets ``(N, T)``. Where many latent values give one, it is drawn, or with no generator the median."""
        observation = _with_widened_support(observation, y)
        before, outcome = predicted_moments(model, observation, x), observation.outcome
        inside = y.nan_to_num().clamp(outcome.lower, outcome.upper).mT
        residuals = outcome.residuals(before.latent_mean, before.latent_stddev, inside, generator)
        threshold = outcome.residual(torch.full_like(residuals[:, :1], _MAX_DEVIATIONS)).clamp_min(_MAX_DEVIATIONS)

        # A mass of few rows is stored only roughly.
        masses, medians = observation.mass_values[..., None], outcome.warp(before.latent_mean)
        is_near_mass = ((y.mT - masses).abs() < (masses - medians).abs() / 4) & (before.mass_probabilities > 0)
        is_outside = (y.mT - inside).abs() > 0
        is_in_mass = is_near_mass.any(0) & ((residuals.abs() > threshold) | is_outside)
        residuals = residuals.masked_fill(y.isnan().mT | is_in_mass, torch.nan)
        return cls(observation, before, residuals, threshold, is_outside & ~is_in_mass)


class _Conditioner:
    """The part of a model that new rows share, and the noise that the rest is to them.

    Two variances are not shared with the next row, so they count as noise: the members' disagreement, which is the
    low-rank factor of Σ, and that of an unknown level.
    """

    def __init__(self, model: DEKL, rows: NewObservations, x: Tensor, categories: list[int]) -> None:
        self.rows, self.x, self.is_far = rows, x, rows.residuals.abs() > rows.threshold
        self.weights = BlocksPlusLowRank.of(posterior_weights(model))
        self.shared = copy.deepcopy(with_weights(model, self.weights.with_factor(self.weights.factor[..., :0])))
        if categories:
            layer_of(self.shared, ExtrapolationFeatures).slope[categories] = 0
        self.variance = self.predict(self.shared).latent_variance
        noise = rows.before.latent_noise + (rows.before.latent_variance - self.variance).clamp_min(0)
        self.noise = noise.masked_fill(rows.residuals.isnan(), ENDLESS_NOISE)

    def predict(self, model: DEKL) -> Moments:
        return predicted_moments(model, self.rows.observation, self.x)

    def condition(self, changes: Tensor, noise: Tensor) -> DEKL:
        """Condition f on changes ``(T, N)`` from its prediction."""
        return self.shared.condition(self.x, (self.rows.before.latent_mean + changes).mT, noise=noise.mT)

    def follow(self, changes: Tensor, noise: Tensor) -> DEKL:
        """Condition with Σ widened to the size of the far changes. For the mean, less noise does the same."""
        widening = (self.is_far * changes.square()).sum(-1) / (self.is_far * self.variance).sum(-1)
        return self.condition(changes, noise / widening.nan_to_num(1).clamp_min(1)[:, None])

    def are_confirmed(self) -> Tensor:
        """Return which rows the other half of the rows predicts. Rows that are equally far go to both halves."""
        before, residuals = self.rows.before, self.rows.residuals.nan_to_num()
        changes, has_odd_rank = before.latent_stddev * residuals, residuals.argsort().argsort() % 2 == 1
        is_confirmed = torch.zeros_like(self.is_far)
        for is_hidden in (has_odd_rank, ~has_odd_rank):
            expected = self.predict(self.follow(changes, self.noise.masked_fill(is_hidden, ENDLESS_NOISE)))
            errors = before.latent_mean + changes - expected.latent_mean
            is_confirmed |= is_hidden & (errors.abs() < self.rows.threshold * before.latent_stddev)
        return is_confirmed


@torch.no_grad()
def update_regressor(model: DEKL, rows: NewObservations, x: Tensor, categories: list[int]) -> tuple[DEKL, Tensor]:
    """Condition on the rows. Also return which of their targets ``(N, T)`` were far from their predictions."""
    conditioner, stddev = _Conditioner(model, rows, x, categories), rows.before.latent_stddev
    is_far, residuals = conditioner.is_far, rows.residuals.nan_to_num()
    is_confirmed = conditioner.are_confirmed() if is_far.any() else is_far
    # Two timeouts at one setting also agree. So the rows count as one threshold away at most, for each of their pairs.
    count = (is_far & is_confirmed).sum(-1, keepdim=True)
    reach = (count * (count - 1) / 2).clamp_min(1) * rows.threshold
    residuals = residuals.where(~is_confirmed, residuals.clamp(-reach, reach))

    excess = (residuals.abs() / rows.threshold - 1).clamp_min(0).masked_fill(is_confirmed, 0)
    updated = conditioner.condition(stddev * residuals, conditioner.noise + excess * stddev.square())
    posterior = posterior_weights(updated).full_rank()
    if is_far.any():
        # A row that nothing confirms casts doubt on half its pull. So rows that agree are heard one by one too.
        misfit = rows.before.latent_mean + stddev * residuals - conditioner.predict(updated).latent_mean
        limit = rows.threshold / 2 * stddev
        doubt = is_far * misfit.where(is_confirmed, misfit.clamp(-limit, limit))
        change = posterior_weights(conditioner.follow(doubt, conditioner.noise)).mean - conditioner.weights.mean
        posterior = BlocksPlusLowRank.of(posterior).with_factor(change[..., None]).full_rank()
    with_disagreement = BlocksPlusLowRank.of(posterior).with_factor(conditioner.weights.factor)
    return with_weights(model, with_disagreement), (is_far | rows.is_outside).mT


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


def best_spread(function: FittedFunction, x: Tensor, y: Tensor) -> tuple[ObservationModel, Tensor, Tensor]:
    """Return the observation model after unseen rows, and the factors ``(T,)`` on its spread that suit them.

    Each factor minimises the pinball loss of the residuals' quantiles, which a few outliers hardly move. One below 1
    is shrunk towards 1, as narrowing needs evidence. Also return which targets ``(N, T)`` no spread can account for.
    """
    rows = NewObservations.of(function.model, function.noise, x, y, torch.Generator().manual_seed(0))
    # A fit would give these a point mass, and keep them out of the bulk's spread.
    is_far = torch.stack(list(map(far_targets, y.mT))) & (rows.residuals.abs() > rows.threshold)
    observation, residuals = rows.observation, rows.residuals.masked_fill(is_far, torch.nan)
    levels = residuals.new_tensor(_LEVELS)
    quantiles = observation.outcome.residual(torch.special.ndtri(levels).repeat(len(residuals), 1))
    log_factors, best = torch.linspace(-3, 5, 401).to(residuals), []
    for values, own in zip(residuals, quantiles, strict=True):
        known = values[~values.isnan()]
        losses = torch.stack([pinball_loss(known, factor * own, levels).sum() for factor in log_factors.exp()])
        asked = log_factors[losses.argmin()] if len(known) else log_factors.new_zeros(())
        best.append(asked.maximum(asked * len(known) / (len(known) + _PRIOR_ROWS)))
    return observation, torch.stack(best).exp(), (is_far | rows.is_outside).mT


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
