"""Ridge regression at any penalty, from one eigendecomposition of the Gram matrix.

The model is y = Φa + ε. A row of weight w has the noise variance σ²/w, and a weight of scale s has the prior variance
s²σ²/penalty. A penalty is a number, or a tensor that broadcasts to ``(..., T)``: ``(P, 1)`` tries P of them at once.
"""

import copy
import math
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from .gaussians import FullRank
from .ridge import lower_root


class Gram(NamedTuple):
    """What ridge regression needs of its rows, in float64. Each field is a sum over them.

    Attributes:
        matrix: ΦᵀWΦ, ``(F, F)``.
        cross: ΦᵀWy, ``(F, T)``.
        squares: yᵀWy, ``(T,)``.
        num_rows: How many have a positive weight.
        log_weight: The sum of their log weights.
    """

    matrix: Tensor
    cross: Tensor
    squares: Tensor
    num_rows: Tensor
    log_weight: Tensor

    @classmethod
    def of(cls, features: Tensor, targets: Tensor, weight: Tensor | None = None) -> "Gram":
        """Take features ``(N, F)``, targets ``(N, T)`` and weights ``(N,)``. A row of weight 0 counts for nothing."""
        features, targets, weight = features.double(), targets.double(), _column(weight, features)
        weighted, counts = weight * features, weight > 0
        squares, log_weight = (weight * targets.square()).sum(0), weight.where(counts, 1).log().sum()
        return cls(weighted.mT @ features, weighted.mT @ targets, squares, counts.sum().double(), log_weight)

    @classmethod
    def total(cls, chunks: Iterable["Gram"]) -> "Gram":
        """Add up chunks of rows, as they come."""
        return reduce(lambda first, second: cls(*map(torch.add, first, second)), chunks)


class Spectrum:
    """The posterior in the basis where the weights are independent, whatever the penalty: a = basis·u.

    Args:
        gram: The rows.
        scales: s, ``(F,)``. The default is 1.

    Attributes:
        basis: ``(F, F)``. The methods take features that :meth:`rotate` has turned into it.
        eigenvalues: Those of the scaled Gram matrix, ``(F, 1)``.
    """

    def __init__(self, gram: Gram, scales: Tensor | None = None) -> None:
        scales = _column(scales, gram.matrix)
        eigenvalues, vectors = torch.linalg.eigh(scales * gram.matrix * scales.mT)
        self.gram, self.basis, self.eigenvalues = gram, scales * vectors, eigenvalues.clamp_min(0)[:, None]
        self._cross = self.basis.mT @ gram.cross

    def for_targets(self, rotated: Tensor, targets: Tensor) -> "Spectrum":
        """Return the spectrum of the same unweighted rows with other targets, which needs no new decomposition."""
        other = copy.copy(self)
        other.gram, other._cross = self.gram._replace(squares=targets.square().sum(0)), rotated.mT @ targets
        return other

    def rotate(self, features: Tensor) -> Tensor:
        """Return the float64 features ``(..., F)`` that u multiplies."""
        return features.double() @ self.basis

    def variances(self, penalty: Tensor | float) -> Tensor:
        """Return the posterior variances of u over σ², ``(..., F, T)``. T is 1 if the targets share the penalty."""
        return 1 / (self.eigenvalues + self._as_row(penalty))

    def weights(self, penalty: Tensor | float) -> Tensor:
        """Return the posterior mean of u, ``(..., F, T)``."""
        return self.variances(penalty) * self._cross

    def noise(self, penalty: Tensor | float) -> Tensor:
        """Return the σ² ``(..., T)`` that maximises the evidence. Rounding can make that of an exact fit negative."""
        return (self.gram.squares - (self.weights(penalty) * self._cross).sum(-2)) / self.gram.num_rows

    def log_evidence(self, penalty: Tensor | float, noise: Tensor) -> Tensor:
        """Return log p(y) ``(..., T)``, for σ² ``(..., T)``."""
        by_row = self.noise(penalty) / noise + (2 * math.pi * noise).log()
        logdet = (self.eigenvalues / self._as_row(penalty)).log1p().sum(-2)
        return -0.5 * (self.gram.num_rows * by_row + logdet - self.gram.log_weight)

    def posterior(self, penalty: Tensor | float, noise: Tensor) -> FullRank:
        """Return the distribution of a, with mean ``(..., T, F)``, for σ² ``(..., T)``."""
        stddev = (self.variances(penalty) * noise.unsqueeze(-2)).sqrt()
        return FullRank((self.basis @ self.weights(penalty)).mT, lower_root(self.basis * stddev.mT.unsqueeze(-2)))

    def predict(self, rotated: Tensor, penalty: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return the latent mean and its variance over σ² at any rows ``(N, F)``. They broadcast to ``(..., N, T)``."""
        return rotated @ self.weights(penalty), rotated.square() @ self.variances(penalty)

    def leave_one_out(
        self, rotated: Tensor, targets: Tensor, penalty: Tensor | float, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """As :meth:`predict`, for some of the Gram matrix's own rows, each as if it alone had been left out."""
        mean, variance = self.predict(rotated, penalty)
        leverage = _column(weight, rotated) * variance
        unexplained = (1 - leverage).clamp_min(torch.finfo(leverage.dtype).eps)
        return targets - (targets - mean) / unexplained, variance / unexplained

    def _as_row(self, penalty: Tensor | float) -> Tensor:
        penalty = torch.as_tensor(penalty, dtype=self.basis.dtype, device=self.basis.device)
        return torch.atleast_1d(penalty).unsqueeze(-2)


def _column(values: Tensor | None, rows: Tensor) -> Tensor:
    """Return a float64 value for each row, ``(N, 1)``, which is 1 by default."""
    return rows.new_ones(len(rows), 1, dtype=torch.float64) if values is None else values.double()[:, None]
