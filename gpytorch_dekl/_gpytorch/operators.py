"""Covariance operators that keep their finite rank through sums, scales and noise.

The stock low-rank operators solve in the working precision, and above 800 points they sample from a Lanczos root that
drops the noise. These do their algebra in float64 and sample exactly.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import to_linear_operator
from linear_operator.operators import (
    BlockDiagLinearOperator,
    BlockInterleavedLinearOperator,
    ConstantMulLinearOperator,
    DiagLinearOperator,
    KroneckerProductLinearOperator,
    LinearOperator,
    LowRankRootAddedDiagLinearOperator,
    LowRankRootLinearOperator,
    MatmulLinearOperator,
    PsdSumLinearOperator,
    RootLinearOperator,
    SumLinearOperator,
    TriangularLinearOperator,
)
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from .._utils.warning import warn
from .._weights import Ridge

# Function-space prediction loses about this product of condition number and machine epsilon, as a relative error.
_MAX_SOLVE_ERROR = 1e-2


def evaluate(covariance: LinearOperator) -> LinearOperator:
    """Run a lazy kernel. GPyTorch's own way switches a process-wide setting, which two threads leave switched."""
    if not isinstance(covariance, LazyEvaluatedKernelTensor):
        return covariance
    params = {"last_dim_is_batch": covariance.last_dim_is_batch, **covariance.params}
    return evaluate(to_linear_operator(covariance.kernel.forward(covariance.x1, covariance.x2, **params)))


def finite_root(covariance: LinearOperator) -> Tensor | None:
    """Return R ``(..., N, F)`` with RRᵀ = K(x, x), or ``None`` if the operator does not show one."""
    covariance = evaluate(covariance)
    if isinstance(covariance, DiagLinearOperator):
        return None
    if isinstance(covariance, RootLinearOperator):
        return covariance.root.to_dense()
    if isinstance(covariance, FeatureCrossCovariance):
        return covariance.left_linear_op.to_dense()
    if isinstance(covariance, ConstantMulLinearOperator):
        root, scale = finite_root(covariance.base_linear_op), covariance.expanded_constant
        return root * scale.sqrt() if root is not None and (scale >= 0).all() else None
    if isinstance(covariance, SumLinearOperator):
        roots = [root for term in covariance.linear_ops if (root := finite_root(term)) is not None]
        return join_roots(*roots) if len(roots) == len(covariance.linear_ops) else None
    return None


def add_covariances(*terms: LinearOperator) -> LinearOperator:
    """Add covariances. Roots are joined in the order of the terms, and no matrix is formed."""
    if all(isinstance(term, RootLinearOperator) and not isinstance(term, DiagLinearOperator) for term in terms):
        return FeatureCovariance(join_roots(*(term.root.to_dense() for term in terms)))
    return SumLinearOperator(*terms)


def join_roots(*roots: Tensor) -> Tensor:
    """Return a root of the sum of their covariances."""
    rows_shape = torch.broadcast_shapes(*(root.shape[:-1] for root in roots))
    return torch.cat([root.expand(*rows_shape, -1) for root in roots], dim=-1)


class _ScalesByBatch(LinearOperator):
    def mul(self, other: Any) -> LinearOperator:
        """Multiply, without going dense when a batch of scales meets an unbatched operator."""
        if isinstance(other, Tensor) and other.shape[-2:] == (1, 1) and other.numel() > 1:
            batch_shape = torch.broadcast_shapes(self.batch_shape, other.shape[:-2])
            return self._expand_batch(batch_shape)._mul_constant(other[..., 0, 0].expand(batch_shape))
        return super().mul(other)


class DeferredRoot(LinearOperator):
    """A root ``(..., N, rank)`` that is computed when it is first needed. Its rows' ``squares`` are known before."""

    def __init__(self, squares: Tensor, *, compute: Callable[[], Tensor], rank: int) -> None:
        super().__init__(squares, compute=compute, rank=rank)
        self.squares, self._compute, self._rank = squares, compute, rank

    def to_dense(self) -> Tensor:
        """Return the root."""
        return self._dense.to_dense()

    @cached_property
    def _dense(self) -> LinearOperator:
        return to_linear_operator(self._compute().to(self.squares))

    def _size(self) -> torch.Size:
        return torch.Size([*self.squares.shape, self._rank])

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self._dense._matmul(rhs)

    def _transpose_nonbatch(self) -> LinearOperator:
        return self._dense._transpose_nonbatch()

    def _getitem(self, *index: Any) -> LinearOperator:
        return self._dense._getitem(*index)

    def _get_indices(self, *index: Any) -> Tensor:
        return self._dense._get_indices(*index)

    def _expand_batch(self, batch_shape: Any) -> LinearOperator:
        return self if batch_shape == self.batch_shape else self._dense._expand_batch(batch_shape)

    def _permute_batch(self, *dims: int) -> LinearOperator:
        return self._dense._permute_batch(*dims)

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        return self._dense._unsqueeze_batch(dim)


class FeatureCrossCovariance(_ScalesByBatch, MatmulLinearOperator):
    """R₁R₂ᵀ, for the roots of one kernel at two sets of inputs."""


class FeatureCovariance(_ScalesByBatch, LowRankRootLinearOperator):
    """RRᵀ, for a root R ``(..., N, F)``."""

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):
            return NoisyFeatureCovariance(self, other)
        if isinstance(other, RootLinearOperator):
            return add_covariances(self, other)
        return super().__add__(other)

    def __radd__(self, other: Any) -> LinearOperator:
        # Python prefers this to a stock root's own __add__.
        return add_covariances(other, self) if isinstance(other, RootLinearOperator) else self + other

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        """Add noise variances."""
        return NoisyFeatureCovariance(*super().add_diagonal(diag).linear_ops)

    def inv_quad_logdet(self, *args: Any, **kwargs: Any) -> Any:
        """Return rᵀK⁻¹r and the log determinant of K."""
        self.check_has_density()
        return super().inv_quad_logdet(*args, **kwargs)

    def check_has_density(self) -> None:
        """Refuse a singular matrix, where a density would measure only the jitter."""
        num_rows, rank = self.root.shape[-2:]
        if num_rows > rank:
            raise ValueError(
                f"A latent covariance of rank {rank} has no density at {num_rows} points. "
                "Add the noise first: likelihood(model(x)).log_prob(y)."
            )

    def _diagonal(self) -> Tensor:
        return self.root.squares if isinstance(self.root, DeferredRoot) else self.root.to_dense().square().sum(-1)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        if (other > 0).all():
            return FeatureCovariance(self.root.to_dense() * other.sqrt()[..., None, None])
        return ConstantMulLinearOperator(self, other)


class NoisyFeatureCovariance(LowRankRootAddedDiagLinearOperator):
    """RRᵀ + diag(noise)."""

    def __init__(self, *linear_ops: LinearOperator, preconditioner_override: Any = None) -> None:
        # The stock class keeps its terms in their own batch shapes, and then indexes and samples them as if alike.
        batch_shape = torch.broadcast_shapes(*(term.batch_shape for term in linear_ops))
        terms = (term if term.batch_shape == batch_shape else term._expand_batch(batch_shape) for term in linear_ops)
        super().__init__(*terms, preconditioner_override=preconditioner_override)

    @property
    def features(self) -> Tensor:
        """R, ``(..., N, F)``."""
        return self._linear_op.root.to_dense()

    @property
    def noise(self) -> Tensor:
        """The diagonal, ``(..., N)``."""
        return self._diag_tensor.diagonal()

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):
            return super().__add__(other)
        if isinstance(other, NoisyFeatureCovariance):
            return self + other._linear_op + other._diag_tensor
        return self._linear_op + other + self._diag_tensor

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return rᵀK⁻¹r and the log determinant of K, in O(N·F²)."""
        ridge, row_scale = self._ridge()
        quadratic = determinant = None
        if inv_quad_rhs is not None:
            columns = inv_quad_rhs.unsqueeze(-1) if inv_quad_rhs.dim() == 1 else inv_quad_rhs
            _, minima = ridge.solve(columns * row_scale)
            quadratic = (minima.sum(-1) if reduce_inv_quad else minima).to(self.dtype)
        if logdet:
            determinant = (ridge.logdet() - 2 * row_scale.log().sum((-2, -1))).to(self.dtype)
        return quadratic, determinant

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor | None:
        """Return rᵀK⁻¹r."""
        return self.inv_quad_logdet(inv_quad_rhs, reduce_inv_quad=reduce_inv_quad)[0]

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        """Draw the function and the noise separately."""
        noise = torch.randn(num_samples, *self.shape[:-1], dtype=self.dtype, device=self.device)
        return self._linear_op.zero_mean_mvn_samples(num_samples) + noise * self.noise.sqrt()

    def _choose_root_method(self) -> str:
        return "cholesky"

    def _cholesky(self, upper: bool = False) -> TriangularLinearOperator:
        features = self.features.double()
        factor = torch.linalg.cholesky(features @ features.mT + self.noise.double().diag_embed(), upper=upper)
        return TriangularLinearOperator(factor.to(self.dtype), upper=upper)

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        if isinstance(row_index, slice) and isinstance(col_index, slice) and row_index == col_index:
            latent = self._linear_op._getitem(row_index, col_index, *batch_indices)
            return latent + DiagLinearOperator(self.noise[(*batch_indices, row_index)])
        return super()._getitem(row_index, col_index, *batch_indices)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        return self._linear_op._mul_constant(other) + self._diag_tensor._mul_constant(other)

    def _ridge(self) -> tuple[Ridge, Tensor]:
        row_scale = self.noise.double().rsqrt().unsqueeze(-1)
        return Ridge(self.features.double() * row_scale), row_scale

    def _solve(self, rhs: Tensor, preconditioner: Any = None, num_tridiag: int | None = 0) -> Tensor:
        ridge, row_scale = self._ridge()
        # The solve itself is accurate, but its caller is about to subtract two nearly equal matrices.
        if (ridge.design.square().sum((-2, -1)) * torch.finfo(rhs.dtype).eps > _MAX_SOLVE_ERROR).any():
            warn(
                f"GPyTorch's generic GP prediction is inaccurate in {rhs.dtype} at this noise level. Use float64, or "
                "pass the kernel's lazy output to MultivariateNormal unchanged, which predicts in weight space.",
                NumericalWarning,
            )
        weights, _ = ridge.solve(rhs * row_scale)
        return ((rhs * row_scale - ridge.design @ weights) * row_scale).to(rhs.dtype)


class IndependentOutputsCovariance(BlockInterleavedLinearOperator):
    """The joint covariance of T independent outputs, which stays in T low-rank blocks through sums and scales."""

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, DiagLinearOperator):
            noise = other.diagonal().unflatten(-1, (-1, self.num_blocks)).mT
            return IndependentOutputsCovariance(self.base_linear_op + DiagLinearOperator(noise))
        if isinstance(other, IndependentOutputsCovariance) and other.num_blocks == self.num_blocks:
            return IndependentOutputsCovariance(self.base_linear_op + other.base_linear_op)
        if isinstance(other, KroneckerProductLinearOperator):
            return PsdSumLinearOperator(self, other)  # Correlated task noise; this sum samples term by term.
        return super().__add__(other)

    def _mul_constant(self, other: Tensor) -> LinearOperator:
        scale = other.unsqueeze(-1).expand(self.base_linear_op.batch_shape) if other.dim() else other
        return IndependentOutputsCovariance(self.base_linear_op._mul_constant(scale))

    def _choose_root_method(self) -> str:
        return "cholesky"


class OutputsInTurnCovariance(BlockDiagLinearOperator):
    """The same covariance with one output's rows after another's. Its root, too, keeps the noise at any size."""

    def _choose_root_method(self) -> str:
        return "cholesky"
