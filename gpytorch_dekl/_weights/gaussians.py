"""N(μ, Σ) over F weights, for each structure of Σ: its predictions and its KL terms."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from .._utils.modes import without_autocast
from .._utils.random import fill_normal
from .ridge import Ridge, lower_root

# The deviation of a weight that is known. Zero would make the covariance singular.
KNOWN = 1e-12
# Columns of a triangular root that are multiplied at a time. Narrower stripes run below the processor's speed.
_STRIPE_WIDTH = 96


def draw(mean: Tensor, root: Tensor, num_samples: int, generator: torch.Generator | None = None) -> Tensor:
    """Return ``(num_samples, ..., F)`` from N(mean, RRᵀ), for any root R ``(..., F, K)``."""
    noise = fill_normal(root.new_empty(*mean.shape[:-1], root.size(-1), num_samples), generator)
    with without_autocast(root.device):
        return mean + (root @ noise).movedim(-1, 0)


@dataclass(eq=False)
class Gaussian(ABC):
    """A Gaussian with mean ``(..., F)``. Subclasses supply what depends on the structure of Σ."""

    mean: Tensor

    def tensors(self) -> dict[str, Tensor]:
        """The constructor's arguments in order, by name. All have the mean's leading dimensions."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply a function to each tensor."""
        return type(self)(*map(function, self.tensors().values()))

    def times(self, factor: Tensor) -> Self:
        """The distribution of the weights times a factor, which broadcasts to the leading dimensions."""
        return self.map(lambda part: part * factor.view(*factor.shape, *[1] * (part.dim() - self.mean.dim() + 1)))

    def widened(self, factor: Tensor) -> Self:
        """The same mean, with the covariance times a factor, which broadcasts likewise."""
        other = self.times(factor.sqrt())
        other.mean = self.mean
        return other

    def unbind(self, dim: int) -> list[Self]:
        """Split along one of the leading dimensions, counted from the first."""
        parts = (tensor.unbind(dim) for tensor in self.tensors().values())
        return [type(self)(*each) for each in zip(*parts, strict=True)]

    def predict(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean ``(..., N)`` and a covariance root ``(..., N, K)`` of Φa, in the dtype of Φ."""
        rows = features.to(self.mean.dtype)
        with without_autocast(features.device):
            mean, root = (rows @ self.mean.unsqueeze(-1)).squeeze(-1), self._project(rows).to(features.dtype)
        return mean.to(features.dtype), root if root.shape[:-1] == mean.shape else root.expand(*mean.shape, -1)

    def marginals(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the means and variances ``(..., T, N)`` of T outputs, whose weights ``(..., T, F)`` share features."""
        columns = features.to(self.mean.dtype).mT
        with without_autocast(features.device):
            mean, variance = self.mean @ columns, self._variances(columns)
        return mean.to(features.dtype), variance.to(features.dtype)

    def expected_squared_error(self, features: Tensor, targets: Tensor) -> Tensor:
        """The expectation of ‖y - Φa‖², which is the part of Eq. 8 that depends on q."""
        mean, root = self.predict(features)
        return (mean - targets).square().sum(-1) + root.square().sum((-2, -1))

    def sample(self, num_samples: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw weights, ``(num_samples, ..., F)``."""
        return draw(self.mean, self._root(), num_samples, generator)

    def kl_identity(self) -> Tensor:
        """KL to N(0, I): Eq. 11, which for whitened weights is also Eq. 7."""
        return 0.5 * (self.mean.square().sum(-1) + self._trace() - self._logdet() - self.mean.size(-1))

    def kl_optimal(self) -> Tensor:
        """KL to :meth:`optimal_prior`: Eq. 10."""
        return (0.5 * self._signal_to_noise().log1p()).to(self.mean.dtype)

    def optimal_prior(self) -> "FullRank":
        """N(0, Σ + μμᵀ): Eq. 9."""
        root = torch.cat([self._root(), self.mean.unsqueeze(-1)], dim=-1)
        return FullRank(torch.zeros_like(self.mean), lower_root(root))

    def full_rank(self) -> "FullRank":
        """The same distribution with a triangular root."""
        return FullRank(self.mean, lower_root(self._root()))

    def _root(self) -> Tensor:
        return self.predict(torch.eye(self.mean.size(-1), dtype=self.mean.dtype, device=self.mean.device))[1]

    @abstractmethod
    def _variances(self, columns: Tensor) -> Tensor:
        """φᵀΣφ ``(..., T, N)``, for columns φ ``(..., F, N)``."""

    @abstractmethod
    def _project(self, features: Tensor) -> Tensor:
        """ΦS, for some S with SSᵀ = Σ."""

    @abstractmethod
    def _trace(self) -> Tensor:
        """The trace of Σ."""

    @abstractmethod
    def _logdet(self) -> Tensor:
        """The log determinant of Σ."""

    @abstractmethod
    def _signal_to_noise(self) -> Tensor:
        """μᵀΣ⁻¹μ."""


@dataclass(eq=False)
class FullRank(Gaussian):
    """Σ = LLᵀ, for a lower triangular L ``(..., F, F)`` whose diagonal may have any sign.

    Outputs that share their Σ have one L between them, ``(1, F, F)``.
    """

    scale_tril: Tensor

    @classmethod
    def standard(cls, num_features: int, *, like: Tensor, batch_shape: Sequence[int] = ()) -> "FullRank":
        """N(0, I), with the dtype and device of ``like``."""
        identity = torch.eye(num_features, dtype=like.dtype, device=like.device)
        return cls(like.new_zeros(*batch_shape, num_features), identity.expand(*batch_shape, -1, -1))

    def full_rank(self) -> "FullRank":
        """This distribution, whose root is triangular already."""
        return self

    def _root(self) -> Tensor:
        return self.scale_tril.expand(*self.mean.shape, -1)

    def _variances(self, columns: Tensor) -> Tensor:
        return triangular_squared_norms(self.scale_tril, columns)

    def _project(self, features: Tensor) -> Tensor:
        return features @ self.scale_tril

    def _trace(self) -> Tensor:
        return self.scale_tril.square().sum((-2, -1))

    def _logdet(self) -> Tensor:
        return 2 * self.scale_tril.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1)

    def _signal_to_noise(self) -> Tensor:
        solved = torch.linalg.solve_triangular(self.scale_tril.double(), self.mean.double().unsqueeze(-1), upper=False)
        return solved.square().sum((-2, -1))


class PointMass(Gaussian):
    """Σ = 0, for MAP weights."""

    def kl_identity(self) -> Tensor:
        """The negative log prior density, which GPyTorch uses in place of the infinite KL."""
        return 0.5 * (self.mean.square().sum(-1) + self.mean.size(-1) * math.log(2 * math.pi))

    def _variances(self, columns: Tensor) -> Tensor:
        return torch.zeros_like(self.mean) @ columns

    def _project(self, features: Tensor) -> Tensor:
        return features * torch.zeros_like(self.mean).unsqueeze(-2)

    def _trace(self) -> Tensor:
        return self.mean.new_zeros(self.mean.shape[:-1])

    def _logdet(self) -> Tensor:
        return self._trace() - math.inf

    def _signal_to_noise(self) -> Tensor:
        return self._trace() + math.inf


class PlusLowRank(Gaussian):
    """Σ = LLᵀ + UUᵀ, for a sparse L and a ``factor`` U ``(..., F, r)``."""

    factor: Tensor

    def full_rank(self) -> FullRank:
        """The same distribution with a triangular root. Without a factor, that is L."""
        return super().full_rank() if self.factor.size(-1) else FullRank(self.mean, self._root())

    def sample(self, num_samples: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw weights without an F-by-F matrix."""
        own, shared = (
            fill_normal(self.mean.new_empty(num_samples, *self.mean.shape[:-1], size), generator)
            for size in self.factor.shape[-2:]
        )
        with without_autocast(own.device):
            return self.mean + self._times_root(own) + torch.einsum("...fr,s...r->s...f", self.factor, shared)

    @abstractmethod
    def _times_root(self, draws: Tensor) -> Tensor:
        """Lz, for draws z ``(S, ..., F)``."""


@dataclass(eq=False)
class LowRankPlusDiagonal(PlusLowRank):
    """Σ = diag(s²) + UUᵀ, for s ``(..., F)`` and U ``(..., F, r)`` with r ≥ 0. Both KLs cost O(F·r²)."""

    stddev: Tensor
    factor: Tensor

    @classmethod
    def diagonal(cls, mean: Tensor, stddev: Tensor) -> "LowRankPlusDiagonal":
        """Independent weights."""
        return cls(mean, stddev, mean.new_empty(*mean.shape, 0))

    def _times_root(self, draws: Tensor) -> Tensor:
        return self.stddev * draws

    def _variances(self, columns: Tensor) -> Tensor:
        return self.stddev.square() @ columns.square() + squared_norms(self.factor, columns)

    def _project(self, features: Tensor) -> Tensor:
        return torch.cat([features * self.stddev.unsqueeze(-2), features @ self.factor], dim=-1)

    def _trace(self) -> Tensor:
        return self.stddev.square().sum(-1) + self.factor.square().sum((-2, -1))

    def _logdet(self) -> Tensor:
        diagonal = 2 * self.stddev.abs().log().sum(-1)
        return diagonal + self._ridge().logdet().to(self.mean.dtype) if self.factor.size(-1) else diagonal

    def _signal_to_noise(self) -> Tensor:
        _, loss = self._ridge().solve((self.mean.double() / self.stddev).unsqueeze(-1))
        return loss.squeeze(-1)

    def _ridge(self) -> Ridge:
        return Ridge(self.factor.double() / self.stddev.unsqueeze(-1), by_qr=True)


def squared_norms(root: Tensor, columns: Tensor) -> Tensor:
    """Return ‖Rᵀφ‖² ``(..., T, N)`` for roots ``(..., T, F, K)`` and columns φ ``(..., F, N)``, by one product."""
    projected = root.mT.flatten(-3, -2) @ columns
    return projected.unflatten(-2, (root.size(-3), root.size(-1))).square().sum(-2)


def triangular_squared_norms(root: Tensor, columns: Tensor) -> Tensor:
    """As :func:`squared_norms`, without most of the zeros above the diagonal, which would be half of the work."""
    size = root.size(-1)
    if size < 2 * _STRIPE_WIDTH:
        return squared_norms(root, columns)
    if columns.size(-1) == 1:  # For one row, the calls cost more than the zeros.
        projected = columns.mT.unsqueeze(-3) @ root
        return torch.linalg.vecdot(projected, projected)
    squares = []
    for start in range(0, size, _STRIPE_WIDTH):
        stripe = root[..., start:, start : start + _STRIPE_WIDTH]
        # A slice would put a guard on the number of rows, which torch 2.7 cannot export.
        projected = columns.narrow(-2, start, size - start).mT.unsqueeze(-3) @ stripe
        squares.append(torch.linalg.vecdot(projected, projected))
    return torch.stack(squares).sum(0)
