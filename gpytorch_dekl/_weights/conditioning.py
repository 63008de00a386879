"""Exact inference in the Bayesian linear model of section 2.1."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .gaussians import FullRank
from .ridge import Ridge


class WhitenedRows(NamedTuple):
    """Rows of y = offset + Φa + ε in float64, rewritten as r = Au + e with u and e both N(0, I).

    Attributes:
        design: A, ``(..., N, F)``.
        residuals: r, ``(..., N)``.
        normaliser: The sum of log 2πσ² over the rows.
    """

    design: Tensor
    residuals: Tensor
    normaliser: Tensor

    @classmethod
    def whiten(
        cls, weights: FullRank, features: Tensor, targets: Tensor, *, offset: Tensor, noise: Tensor
    ) -> "WhitenedRows":
        """Rewrite rows, for a = μ + Lu.

        Args:
            weights: The distribution of a before these rows.
            features: Φ, ``(..., N, F)``.
            targets: y, ``(..., N)``. NaN marks a missing target.
            offset: The mean function at the rows, ``(..., N)``.
            noise: The variances of ε, ``(..., N)``.
        """
        predicted, root = FullRank(weights.mean.double(), weights.scale_tril.double()).predict(features.double())
        observed, noise = ~targets.isnan(), noise.double()
        row_scale = observed * noise.rsqrt()
        residuals = (torch.where(observed, targets, 0).double() - offset - predicted) * row_scale
        return cls(root * row_scale.unsqueeze(-1), residuals, (observed * (2 * math.pi * noise).log()).sum(-1))

    @classmethod
    def join(cls, parts: Sequence["WhitenedRows"]) -> "WhitenedRows":
        """Return at most F + 1 rows with the summed statistics [A, r]ᵀ[A, r] of the parts. It has no gradient.

        They are the root of that sum, by QR, because the sum itself would square the condition number.
        """
        rows = torch.linalg.qr(torch.cat([part.rows() for part in parts], dim=-2), mode="r").R
        return cls(rows[..., :-1], rows[..., -1], torch.stack([part.normaliser for part in parts]).sum(0))

    def rows(self) -> Tensor:
        """[A, r]."""
        return torch.cat([self.design.expand(*self.residuals.shape, -1), self.residuals.unsqueeze(-1)], dim=-1)

    def solve(self) -> tuple[FullRank, Tensor]:
        """Return the posterior of u, and log p(y)."""
        ridge = Ridge(self.design)
        mean, quadratic = ridge.solve(self.residuals.unsqueeze(-1))
        evidence = -0.5 * (quadratic.squeeze(-1) + ridge.logdet() + self.normaliser)
        return FullRank(mean.squeeze(-1), ridge.inverse_root), evidence

    def expected_log_prob(self, whitened: FullRank) -> Tensor:
        """Return Eq. 8 for u. At the fixed exact posterior, its gradient is that of log p(y)."""
        return -0.5 * (whitened.expected_squared_error(self.design, self.residuals) + self.normaliser)


def unwhiten(weights: FullRank, whitened: FullRank) -> FullRank:
    """Turn a distribution of u into that of a = μ + Lu, in float64."""
    scale_tril = weights.scale_tril.double()
    return FullRank(
        weights.mean + (scale_tril @ whitened.mean.unsqueeze(-1)).squeeze(-1), scale_tril @ whitened.scale_tril
    )
