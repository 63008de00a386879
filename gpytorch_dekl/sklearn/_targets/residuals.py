"""The distribution of the standardised residuals, and their correlations between targets, from held-out rows.

At a normal score z, the residual is (1 - w)·z + w·Q(Φ(z)), where Q is the residuals' empirical quantile function. The
weight is w = max(0, 1 - 2.5 / A²), for the Anderson-Darling statistic A². The targets are joined by a Gaussian copula.
"""

import torch
from torch import Tensor

from ..._data.folds import Folds
from .outcomes import Outcome
from .warps import EM_ROUNDS, MIN_ROWS_FOR_SHAPE, curve_of_ranks

# Gaussian residuals have an Anderson-Darling statistic above this less than once in 20 times, if nothing was fitted.
_GAUSSIAN_LIMIT = 2.5


def fit_residual(outcome: Outcome, mean: Tensor, stddev: Tensor, y: Tensor, generator: torch.Generator) -> None:
    """Give one target's outcome the residuals' own shape, as far as that is clearly not Gaussian."""
    if len(y) < MIN_ROWS_FOR_SHAPE:
        return
    mean, stddev, y = mean[None], stddev[None], y[None]
    gaussian = outcome.residual
    scores = torch.special.ndtri((torch.arange(y.numel()).to(y) + 0.5) / y.numel())
    # At a count or a mass the residual is drawn from the shape so far, which is stochastic EM.
    has_draws = not torch.equal(*outcome.interval(mean, stddev, y))
    for _ in range(EM_ROUNDS if has_draws else 1):
        residuals = outcome.residuals(mean, stddev, y, generator)[0].sort().values
        weight = 1 - _GAUSSIAN_LIMIT / _anderson_darling(residuals)
        if not weight > 0:
            outcome.residual = gaussian
            return
        outcome.residual = curve_of_ranks(scores, scores.lerp(residuals, weight))
    outcome.residual.values -= outcome.residual_moments()[0]  # The latent function stays the mean.


def correlation_root(scores: Tensor, folds: Folds) -> Tensor:
    """Return a root of the correlations of the held-out rows' normal scores ``(M, T)``, which are 0 where missing."""
    is_known = (scores != 0).to(scores.dtype)
    pairs = is_known.mT @ (folds.weight[:, None] * is_known)
    # One more row, of no correlation, stands in for targets that are never known together.
    covariance = scores.mT @ (folds.weight[:, None] * scores) / (pairs + 1 / folds.num_groups)
    covariance.diagonal().add_(1 / folds.num_groups)
    values, vectors = torch.linalg.eigh(covariance)
    return torch.nn.functional.normalize((vectors * values.clamp_min(0).sqrt()) @ vectors.mT, dim=-1)


def _anderson_darling(ordered: Tensor) -> Tensor:
    """Return how far sorted values are from a standard normal distribution."""
    size = len(ordered)
    weights = (2 * torch.arange(size).to(ordered) + 1) / size
    return -size - weights @ (torch.special.log_ndtr(ordered) + torch.special.log_ndtr(-ordered.flip(0)))
