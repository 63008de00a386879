"""Exact inference in the Bayesian linear model of section 2.1."""

import math

import torch
from torch import Tensor

from .gaussians import FullRank
from .ridge import Ridge


def condition(
    weights: FullRank, features: Tensor, targets: Tensor, *, offset: Tensor, noise: Tensor
) -> tuple[FullRank, Tensor]:
    """Observe y = offset + Φa + ε, and return the posterior and log p(y), both in float64.

    Feeding the posterior back in with further rows gives the same result as one call on all rows.

    Args:
        weights: The distribution of a before these rows.
        features: Φ, ``(..., N, F)``.
        targets: y, ``(..., N)``. NaN marks a missing target.
        offset: The mean function at the rows, ``(..., N)``.
        noise: The variances of ε, ``(..., N)``.
    """
    mean, scale_tril, noise = weights.mean.double(), weights.scale_tril.double(), noise.double()
    predicted, root = FullRank(mean, scale_tril).predict(features.double())
    observed = ~targets.isnan()
    row_scale = observed * noise.rsqrt()
    residuals = (torch.where(observed, targets, 0).double() - offset - predicted) * row_scale

    ridge = Ridge(root * row_scale.unsqueeze(-1))
    step, quadratic = ridge.solve(residuals.unsqueeze(-1))
    posterior = FullRank(mean + (scale_tril @ step).squeeze(-1), scale_tril @ ridge.inverse_root)
    normaliser = (observed * (2 * math.pi * noise).log()).sum(-1)
    return posterior, -0.5 * (quadratic.squeeze(-1) + ridge.logdet() + normaliser)
