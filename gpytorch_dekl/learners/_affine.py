"""Fixed affine maps."""

import torch
from torch import Tensor, nn


class Affine(nn.Module):
    """Maps ``(..., N, D)`` to ``x @ weight + bias``, ``(..., N, F)``. Nothing in it is trained."""

    weight: Tensor
    bias: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.register_buffer("weight", torch.zeros(in_features, out_features))
        self.register_buffer("bias", torch.zeros(out_features))

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None = None) -> "Affine":
        """Return the map with these values."""
        affine = cls(*weight.shape)
        affine.weight = weight.contiguous()
        affine.bias = weight.new_zeros(weight.size(-1)) if bias is None else bias
        return affine

    def forward(self, x: Tensor) -> Tensor:
        """Apply the map."""
        return nn.functional.linear(x, self.weight.mT, self.bias)


class Scale(nn.Module):
    """Multiplies features, which puts the prior of their weights in the target's units."""

    factor: Tensor

    def __init__(self, factor: Tensor | float = 1.0) -> None:
        super().__init__()
        self.register_buffer("factor", torch.as_tensor(factor, dtype=torch.float64))

    def forward(self, features: Tensor) -> Tensor:
        """Scale ``(..., N, F)``."""
        return self.factor * features
