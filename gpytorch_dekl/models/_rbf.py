"""An exact RBF GP on a sample of rows, whose evidence chooses the scales of Fourier features."""

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

from .._utils.random import permutation

# Of the signal's variance. It keeps the Cholesky factor of a smooth kernel in reach.
LEAST_NOISE = 1e-6


def rbf(x: Tensor, outputscale: Tensor) -> Tensor:
    """Return the RBF kernel's matrix, for rows ``(N, D)`` that are divided by their length scales.

    GPyTorch's ``RBFKernel`` is no quicker, and turns indefinite at the shortest length scales that a fit tries.
    """
    half_norms = 0.5 * x.square().sum(-1, keepdim=True)
    correlation = (x @ x.mT - half_norms - half_norms.mT).clamp(-100, 0).exp()
    # A very short length scale makes that difference inexact. This bound on a row's errors keeps the matrix definite.
    rounding = len(x) * torch.finfo(x.dtype).eps * half_norms.detach().squeeze(-1)
    return outputscale * correlation.diagonal_scatter(correlation.diagonal() + rounding)


def gp_evidence(covariance: Tensor, y: Tensor, noise: Tensor) -> Tensor:
    """Return each target's log p(y), for a covariance ``([T], N, N)``, and targets and noise variances ``(N, T)``."""
    noisy = covariance + noise.mT.diag_embed()
    return MultivariateNormal(torch.zeros_like(y.mT), noisy, validate_args=False).log_prob(y.mT)


def sample_for_kernel(x: Tensor, *others: Tensor, size: int, generator: torch.Generator | None) -> list[Tensor]:
    """Return at most ``size`` random rows of x and of the other tables, in float64.

    Of the rows at a point where all are equal, one is kept: they would pass for proof that there is no noise.
    """
    tables, subset = (x, *others), permutation(len(x), x.device, generator)[:size]
    rows = torch.cat([table[subset].double() for table in tables], dim=-1).detach()
    distinct, counts = rows.unique(dim=0, return_counts=True)
    _, point, variants = distinct[:, : x.size(-1)].unique(dim=0, return_inverse=True, return_counts=True)
    kept = distinct.repeat_interleave(torch.where(variants[point] > 1, counts, 1), dim=0)
    return list(kept.split([table.size(-1) for table in tables], dim=-1))
