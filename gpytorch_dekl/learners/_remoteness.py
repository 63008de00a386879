"""How far a row lies outside the data, in the columns that matter: (Σ (rate·max(|x| - reach, 0))²)²."""

import torch
from torch import Tensor, nn

# In length scales. The fourth power of more would overflow a float32 variance.
_FARTHEST = 100.0


class Remoteness(nn.Module):
    """Maps standardised columns ``(..., N, D)`` to one feature ``(..., N, 1)``, which is zero inside the data's range.

    Outside, it is the fourth power of the distance in length scales. A network's logits grow only with the first, so an
    unknown weight on this feature takes a classifier back to its base rates.
    """

    reach: Tensor
    rate: Tensor

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.in_features = in_features
        self.register_buffer("reach", torch.zeros(in_features))
        self.register_buffer("rate", torch.zeros(in_features))

    @classmethod
    def of(cls, columns: Tensor, lengthscale: Tensor) -> "Remoteness":
        """Take the rows ``(N, D)``, and the length scales ``(D,)`` of a kernel that was fitted to them."""
        remoteness = cls(columns.size(-1))
        remoteness.reach = columns.new_zeros(columns.size(-1))
        remoteness.extend(columns)
        remoteness.rate = (2 / lengthscale).to(columns)  # The feature reaches 1 at half a length scale.
        return remoteness

    def extend(self, columns: Tensor) -> None:
        """Widen the range to hold these rows ``(N, D)``. It is rounded, so that it gives no row's value."""
        self.reach = self.reach.maximum(columns.amax(0).maximum(-columns.amin(0)).ceil())

    def forward(self, x: Tensor) -> Tensor:
        """Compute the feature."""
        excess = self.rate * (x.abs() - self.reach).relu()
        return excess.square().sum(-1, keepdim=True).clamp_max(_FARTHEST**2).square()
