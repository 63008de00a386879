"""The mean of y as a model that is linear in its weights, by the delta method.

For latent weights a ~ N(μ, Σ) and features φ, E[y | x, a] ≈ E[y | x] + slope(x)·φ(x)ᵀ(a - μ). This is a regressor's
``model_`` where the latent function is not itself the mean of y.
"""

import torch
from torch import Tensor, nn

from ..._weights import KNOWN, FullRank
from .observation import ObservationModel


class Linearised(nn.Module):
    """Turns the features of a latent function into features of the mean of y, to first order in the weights.

    They are the T means, and then the latent features times the outcome's slope, which several targets share.

    Attributes:
        mean: With ``scale_tril`` and ``offset``, the latent function: ``(T, F)``, ``(T, F, F)`` and ``(T, 1)``.
        typical_slope: The part of each target's slope that its weights carry, ``(T, 1)``.
    """

    mean: Tensor
    scale_tril: Tensor
    offset: Tensor
    typical_slope: Tensor

    def __init__(self, observation: ObservationModel) -> None:
        super().__init__()
        self.num_targets, self.observation = observation.num_targets, observation
        size = observation.num_features
        for name, shape in {"mean": [size], "scale_tril": [size, size], "offset": [1], "typical_slope": [1]}.items():
            self.register_buffer(name, torch.zeros(self.num_targets, *shape, dtype=torch.float64))

    def forward(self, features: Tensor) -> Tensor:
        """Map ``(..., N, F)`` to ``(..., N, T + F)``."""
        rows = features.flatten(0, -2)
        mean, variance = FullRank(self.mean, self.scale_tril).marginals(rows)
        moments = self.observation(rows, mean + self.offset, variance)
        slope = (moments.slope / self.typical_slope).mean(0)
        return torch.cat([moments.mean.mT, slope[:, None] * rows], dim=-1).unflatten(0, features.shape[:-1])

    def weights(self) -> FullRank:
        """Return the weights of its features: 1 for a target's own mean, and the latent ones less their mean."""
        own = torch.eye(self.num_targets).to(self.mean)
        scale_tril = nn.functional.pad(self.typical_slope[..., None] * self.scale_tril, (self.num_targets, 0) * 2)
        scale_tril.diagonal(dim1=-2, dim2=-1)[:, : self.num_targets] = KNOWN * (own + KNOWN)
        return FullRank(torch.cat([own, torch.zeros_like(self.mean)], dim=-1), scale_tril)
