"""Values of a target that lie far from its bulk, such as a timeout."""

import torch
from torch import Tensor, nn


class FarMasses(nn.Module):
    """A values for each of T targets, whose chances are linear in a model's F features.

    Attributes:
        values: ``(A, T)``. A target with fewer has a chance of zero for the rest.
        weight: With ``offset``, gives the chances: ``(A, T, F)`` and ``(A, T)``.
    """

    values: Tensor
    weight: Tensor
    offset: Tensor

    def __init__(self, num_masses: int, num_targets: int, num_features: int) -> None:
        super().__init__()
        for name, shape in {"values": (), "weight": (num_features,), "offset": ()}.items():
            self.register_buffer(name, torch.zeros(num_masses, num_targets, *shape, dtype=torch.float64))

    @classmethod
    def of(cls, values: Tensor, weight: Tensor, offset: Tensor) -> "FarMasses":
        """Return the masses with these attributes."""
        masses = cls(*weight.shape)
        masses.values, masses.weight, masses.offset = values, weight, offset
        return masses

    def forward(self, features: Tensor) -> Tensor:
        """Map ``(N, F)`` to the chances ``(A, T, N)``, which sum to at most 1."""
        chances = (self.weight @ features.mT + self.offset.unsqueeze(-1)).clamp_min(0)
        return chances / chances.sum(0).clamp_min(1)
