"""GPyTorch's normal distributions, for covariances that come as a root."""

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch import Tensor

from ._operators import FeatureCovariance, IndependentOutputsCovariance


class FeatureNormal(MultivariateNormal):
    """A ``MultivariateNormal`` that reports small variances as they are.

    GPyTorch raises float32 variances to 1e-6 in case cancellation made them negative. A sum of squares cannot cancel,
    and the latent variance of a large data set does lie below that floor.
    """

    @property
    def variance(self) -> Tensor:
        """The marginal variances, kept above zero so that their square root has a gradient."""
        variance = self.lazy_covariance_matrix.diagonal()
        return variance.clamp_min(torch.finfo(variance.dtype).eps ** 2).expand(self.batch_shape + self.loc.shape[-1:])


class MultitaskFeatureNormal(MultitaskMultivariateNormal, FeatureNormal):
    """The multitask form of :class:`FeatureNormal`."""


def normal_from_root(mean: Tensor, root: Tensor) -> MultivariateNormal:
    """N(mean, RRᵀ), with both parts in one batch shape, which sampling needs."""
    if mean.shape != root.shape[:-1]:
        shape = torch.broadcast_shapes(mean.shape, root.shape[:-1])
        mean, root = mean.expand(shape), root.expand(*shape, -1)
    return FeatureNormal(mean, FeatureCovariance(root))


def join_outputs(outputs: MultivariateNormal) -> MultitaskMultivariateNormal:
    """Turn the last batch dimension into the output dimension."""
    return MultitaskFeatureNormal(outputs.mean.mT, IndependentOutputsCovariance(outputs.lazy_covariance_matrix))
