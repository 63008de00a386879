"""What later rows change in a fitted regressor."""

import copy

import torch
from torch import Tensor

from .._tables import Moments, Observation, RegressionMoments
from .._utils.memory import join_rows
from .._utils.sources import CHUNK_SIZE
from ..likelihoods import ENDLESS_NOISE
from ..models import DEKL
from ._warps import pinball_loss

# A new row further than this many deviations from its prediction gets the noise that would put it there.
_MAX_DEVIATIONS = 4.0
# Rows that agree with each other win their trust back over these rounds.
_NUM_ROUNDS = 3
# A calibration aims at the ends of the usual intervals, and the scale so far counts as this many rows.
_LEVELS, _PRIOR_ROWS = (0.025, 0.05, 0.1, 0.9, 0.95, 0.975), 10


@torch.no_grad()
def update_regressor(
    model: DEKL, observation: Observation, x: Tensor, y: Tensor, *, is_robust: bool
) -> tuple[DEKL, Tensor]:
    """Condition on targets ``(N, T)``, which may hold NaN. Also return which of them were too far off to be trusted."""
    before = predicted_moments(model, observation, x)
    residuals = observation.outcome.residuals(before.latent_mean, before.latent_stddev, y.mT.nan_to_num(), None)
    is_missing = y.isnan().mT
    latent = before.latent_mean + before.latent_stddev * residuals.masked_fill(is_missing, 0)
    limit = observation.outcome.residual(x.new_full((len(latent), 1), _MAX_DEVIATIONS)).clamp_min(_MAX_DEVIATIONS)

    mean = before.latent_mean
    for _ in range(_NUM_ROUNDS):
        excess = ((latent - mean) / limit).square() - before.latent_stddev.square()
        is_far = (excess > 0) & ~is_missing & is_robust
        noise = before.latent_noise + is_far * excess * _distrust(latent, mean, before, limit)
        updated = model.condition(x, latent.mT, noise=noise.masked_fill(is_missing, ENDLESS_NOISE).mT)
        if not is_far.any():
            break
        mean = predicted_moments(updated, observation, x).latent_mean
    return updated, is_far.mT


def _distrust(latent: Tensor, mean: Tensor, before: Moments, limit: Tensor) -> Tensor:
    """Return how many times too far each row is. With this factor, the wilder a row is, the less it moves the mean."""
    return (latent - mean).abs() / (limit * before.latent_stddev)


def recalibrated_observation(observation: Observation, residuals: Tensor) -> Observation:
    """Return a copy whose spread suits these standardised residuals ``(T, N)``, which may hold NaN."""
    observation, levels = copy.deepcopy(observation), residuals.new_tensor(_LEVELS)
    quantiles = observation.outcome.residual(torch.special.ndtri(levels).repeat(len(residuals), 1))
    log_factors = torch.linspace(-3, 5, 401).to(residuals)
    for target, values in enumerate(residuals):
        if len(known := values[~values.isnan()]):
            losses = [pinball_loss(known, factor * quantiles[target], levels).mean() for factor in log_factors.exp()]
            trust = len(known) / (len(known) + _PRIOR_ROWS)
            observation.outcome.residual.values[target] *= (trust * log_factors[torch.stack(losses).argmin()]).exp()
    return observation


@torch.no_grad()
def standardised_residuals(model: DEKL, observation: Observation, x: Tensor, y: Tensor) -> Tensor:
    """Return ``(T, N)`` for targets ``(N, T)``, with NaN for the missing ones."""
    moments, generator = predicted_moments(model, observation, x), torch.Generator().manual_seed(0)
    residuals = observation.outcome.residuals(moments.latent_mean, moments.latent_stddev, y.mT.nan_to_num(), generator)
    return residuals.masked_fill(y.isnan().mT, torch.nan)


def predicted_moments(model: DEKL, observation: Observation, x: Tensor) -> Moments:
    """Predict in bounded memory."""
    predictor, chunks = RegressionMoments(model, observation), x.split(CHUNK_SIZE // observation.num_targets + 1)
    return Moments(*join_rows((torch.stack(predictor.marginals(rows)) for rows in chunks), len(x)))


def widened_support(observation: Observation, y: Tensor) -> Observation:
    """Return a copy that allows targets ``(N, T)``: it loses a bound that they cross, or a rounding they break."""
    observation = copy.deepcopy(observation)
    outcome = observation.outcome
    outcome.lower[(y < outcome.lower).any(0)] = -torch.inf
    outcome.upper[(y > outcome.upper).any(0)] = torch.inf
    outcome.rounding[(y.frac().abs() > 0).any(0)] = 0
    return observation
