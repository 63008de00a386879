"""Posterior families, and the bridge from GPyTorch's families to the weight algebra."""

from collections.abc import Mapping, Sequence

import torch
from gpytorch.distributions import Delta, MultivariateNormal
from gpytorch.variational import (
    CholeskyVariationalDistribution,
    MeanFieldVariationalDistribution,
    _VariationalDistribution,
)
from linear_operator.operators import CholLinearOperator, DiagLinearOperator, TriangularLinearOperator
from torch import Tensor, nn

from .._gpytorch.operators import FeatureCovariance, NoisyFeatureCovariance
from .._utils.checks import check_count, check_shape
from .._weights import BlocksPlusLowRank, FullRank, Gaussian, LowRankPlusDiagonal, PointMass


class LowRankVariationalDistribution(_VariationalDistribution):
    r"""A posterior with covariance :math:`\Sigma = \mathrm{diag}(s^2) + UU^\top`, for many features (section 4).

    It has O(F·r) parameters, and both KL terms cost O(F·r²). For a diagonal Σ, use GPyTorch's
    ``MeanFieldVariationalDistribution``.

    Args:
        num_features: The number of features F.
        batch_shape: Holds one independent posterior per entry.
        mean_init_std: The standard deviation of the noise that is added to the initial mean.
        rank: r, the number of columns of U.

    Example:
        >>> from functools import partial
        >>> family = partial(LowRankVariationalDistribution, rank=2)
        >>> model = DEKL(MLPEnsemble(8, num_learners=100), variational_family=family)
        >>> sum(parameter.numel() for parameter in model.variational_parameters())
        400
    """

    def __init__(
        self, num_features: int, batch_shape: Sequence[int] = (), mean_init_std: float = 1e-3, *, rank: int = 4
    ) -> None:
        check_count("num_features", num_features)
        check_count("rank", rank)
        super().__init__(num_features, check_shape("batch_shape", batch_shape), mean_init_std)
        self.variational_mean = nn.Parameter(torch.zeros(self.shape()))
        # Log scale: as U takes over, an additive step could carry s through zero, where Σ is singular.
        self.log_stddev = nn.Parameter(torch.zeros(self.shape()))
        self.covar_factor = nn.Parameter(torch.zeros(*self.shape(), rank))

    def forward(self) -> MultivariateNormal:
        """Return q."""
        diagonal = DiagLinearOperator((2 * self.log_stddev).exp())
        return MultivariateNormal(self.variational_mean, FeatureCovariance(self.covar_factor) + diagonal)

    @torch.no_grad()
    def initialize_variational_distribution(self, prior_dist: MultivariateNormal) -> None:
        """Start from the mean and marginal variances of ``prior_dist``."""
        stddev = prior_dist.stddev
        self.variational_mean.normal_(std=self.mean_init_std).add_(prior_dist.mean)
        self.log_stddev.copy_(stddev.log())
        # U = 0 is a saddle point.
        self.covar_factor.normal_(std=1e-2).mul_(stddev.unsqueeze(-1))


class BlockVariationalDistribution(_VariationalDistribution):
    """A merged model's posterior: triangular blocks plus a low rank. It starts as N(0, I).

    Args:
        blocks: For each run of equal blocks, their number and their size. Blocks of size 1 are a diagonal.
        batch_shape: Holds one independent posterior per entry.
        rank: The number of columns of the factor.
    """

    def __init__(self, blocks: Sequence[Sequence[int]], batch_shape: Sequence[int] = (), *, rank: int) -> None:
        super().__init__(sum(count * size for count, size in blocks), torch.Size(batch_shape))
        self.blocks, self.is_given = [list(run) for run in blocks], True
        self.variational_mean = nn.Parameter(torch.zeros(self.shape()))
        self.covar_factor = nn.Parameter(torch.zeros(*self.shape(), rank))
        for place, (count, size) in enumerate(blocks):
            self.register_parameter(
                f"block_root_{place}", nn.Parameter(torch.eye(size).repeat(*batch_shape, count, 1, 1))
            )

    def forward(self) -> MultivariateNormal:
        """Return q."""
        return as_distribution(self.weights().full_rank())

    def weights(self) -> BlocksPlusLowRank:
        """Return q in its own structure."""
        roots = (getattr(self, f"block_root_{place}").tril() for place in range(len(self.blocks)))
        return BlocksPlusLowRank(self.variational_mean, self.covar_factor, *roots)

    def initialize_variational_distribution(self, prior_dist: MultivariateNormal) -> None:
        """Keep q, which comes from the members."""


def read_weights(family: _VariationalDistribution) -> Gaussian:
    """Return a family's present q, without GPyTorch's generic root, which is approximate above 800 weights."""
    # Building distribution objects would cost as much as a small network does.
    if type(family) is CholeskyVariationalDistribution:
        return FullRank(family.variational_mean, family.chol_variational_covar.tril())
    if type(family) is MeanFieldVariationalDistribution:
        return LowRankPlusDiagonal.diagonal(family.variational_mean, family.variational_stddev)
    if type(family) is LowRankVariationalDistribution:
        return LowRankPlusDiagonal(family.variational_mean, family.log_stddev.exp(), family.covar_factor)
    if type(family) is BlockVariationalDistribution:
        return family.weights()

    q = family()
    if isinstance(q, Delta):
        return PointMass(q.mean)
    covariance = q.lazy_covariance_matrix
    if isinstance(covariance, NoisyFeatureCovariance):
        return LowRankPlusDiagonal(q.mean, covariance.noise.sqrt(), covariance.features)
    if isinstance(covariance, DiagLinearOperator):
        return LowRankPlusDiagonal.diagonal(q.mean, covariance.diagonal().sqrt())
    return FullRank(q.mean, covariance.cholesky().to_dense())


def as_distribution(weights: FullRank) -> MultivariateNormal:
    """Return weights as GPyTorch's distribution."""
    return MultivariateNormal(weights.mean, CholLinearOperator(TriangularLinearOperator(weights.scale_tril)))


def as_family(weights: Gaussian) -> _VariationalDistribution:
    """Return weights as a trainable family of their own dtype, which a strategy will not initialise again."""
    if isinstance(weights, BlocksPlusLowRank):
        roots = {f"block_root_{place}": root for place, root in enumerate(weights.roots)}
        state = {"covar_factor": weights.factor, **roots}
    elif isinstance(weights, LowRankPlusDiagonal) and weights.factor.size(-1):
        state = {"log_stddev": weights.stddev.abs().log(), "covar_factor": weights.factor}
    elif isinstance(weights, LowRankPlusDiagonal):
        state = {"_variational_stddev": weights.stddev}
    else:
        root = weights.full_rank().scale_tril
        is_shared = root.dim() == 3 == weights.mean.dim() + 1 and len(root) == 1
        state = {"chol_variational_covar": root if is_shared else root.expand(*weights.mean.shape, -1)}
    state["variational_mean"] = weights.mean
    family = family_for(state)
    with torch.no_grad():
        for name, value in state.items():
            getattr(family, name).copy_(value)
    return family


def family_for(state: Mapping[str, Tensor]) -> _VariationalDistribution:
    """Return a family that can load a state, in the dtype and on the device of its mean."""
    mean = state["variational_mean"]
    batch_shape, num_features = mean.shape[:-1], mean.size(-1)
    if num_runs := sum(name.startswith("block_root_") for name in state):
        blocks = [state[f"block_root_{place}"].shape[-3:-1] for place in range(num_runs)]
        family = BlockVariationalDistribution(blocks, batch_shape, rank=state["covar_factor"].size(-1))
    elif "covar_factor" in state:
        family = LowRankVariationalDistribution(num_features, batch_shape, rank=state["covar_factor"].size(-1))
    elif "_variational_stddev" in state:
        family = MeanFieldVariationalDistribution(num_features, batch_shape=batch_shape)
    else:  # Outputs may share their root, where the constructor would make one for each.
        family = CholeskyVariationalDistribution(num_features)
        family.batch_shape, family.variational_mean = batch_shape, nn.Parameter(torch.zeros_like(mean))
        root = state.get("chol_variational_covar", mean.unsqueeze(-1))
        family.chol_variational_covar = nn.Parameter(mean.new_zeros(*root.shape[:-1], num_features))
    family.to(mean).is_given = True
    return family
