"""Conditioning on a few rows at a cost that is linear in F, for large batches of fantasies."""

from typing import NamedTuple

import torch
from torch import Tensor

from .ridge import Ridge


class Update(NamedTuple):
    """What n rows do to the whitened weights u ~ N(0, I) of f = mean + root·u.

    They become N(step, SSᵀ), where S = I - Aᵀ·shrink is never formed (Andrews, 1968).

    Attributes:
        design: A, the root at the rows over their noise's standard deviation: ``(..., n, F)``.
        shrink: ``(..., n, F)``.
        step: ``(..., F, 1)``.
    """

    design: Tensor
    shrink: Tensor
    step: Tensor

    @classmethod
    def observe(cls, mean: Tensor, root: Tensor, targets: Tensor, noise: Tensor) -> "Update":
        """Take the float64 prediction at the rows, their targets ``(..., n)`` and their noise variances."""
        row_scale = noise.rsqrt().unsqueeze(-1)
        design, residuals = root * row_scale, (targets - mean).unsqueeze(-1) * row_scale
        inverse_root = Ridge(design.mT).inverse_root  # Of I + AAᵀ.
        whitened = inverse_root.mT @ design
        identity = torch.eye(design.size(-2), dtype=design.dtype, device=design.device)
        shrink = inverse_root @ torch.linalg.solve_triangular(identity + inverse_root.mT, whitened, upper=True)
        return cls(design, shrink, whitened.mT @ (inverse_root.mT @ residuals))

    def apply(self, mean: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
        """Turn a prediction from before the rows into the one after them."""
        return mean + (root @ self.step).squeeze(-1), root - (root @ self.design.mT) @ self.shrink
