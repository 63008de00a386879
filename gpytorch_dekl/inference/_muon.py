"""Muon (Jordan et al., 2024) for stacked weights. Torch's own takes single matrices only."""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM, _WEIGHT_DECAY = 0.9, 0.03
# Jordan's polynomial, which drives singular values towards 1. Three rounds are enough for narrow layers.
_COEFFICIENTS, _NUM_ROUNDS = (3.4445, -4.775, 2.0315), 3
# The root mean square of a step at lr = 1. It is about Adam's, so that the two can share a learning rate.
_STEP_SIZE = 0.4


class StackedMuon(torch.optim.Optimizer):
    """Steps along the orthogonalised Nesterov momentum of each matrix in ``(..., out, in)``."""

    def __init__(self, weights: Iterable[Tensor], *, lr: float) -> None:
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every weight from its gradient."""
        for group in self.param_groups:
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state["momentum"] = torch.zeros_like(weight)
                direction = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
                step = orthogonalize(direction.flatten(0, -3)).view_as(weight)
                size = group["lr"] * _STEP_SIZE * max(weight.shape[-2:]) ** 0.5
                weight.mul_(1 - group["lr"] * _WEIGHT_DECAY).sub_(step, alpha=size)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Keep the singular vectors of ``(B, out, in)``, and move its singular values towards 1."""
    if matrices.size(-2) > matrices.size(-1):
        return orthogonalize(matrices.mT).mT
    linear, cubic, quintic = _COEFFICIENTS
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(_NUM_ROUNDS):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(
            matrices, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear
        )
    return matrices
