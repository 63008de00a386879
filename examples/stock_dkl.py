"""Deep kernel learning as stock GPyTorch does it, for comparison."""

import gpytorch
from gpytorch import variational
from torch import Tensor, nn


class SparseGP(gpytorch.models.ApproximateGP):
    """SVGP with learned inducing points, on the outputs of a network.

    Args:
        network: The feature extractor, or ``nn.Identity()`` for a plain sparse GP.
        inducing_points: Their start, in feature space.
        kernel: The base kernel. The default is a scaled RBF.
    """

    def __init__(
        self, network: nn.Module, inducing_points: Tensor, kernel: gpytorch.kernels.Kernel | None = None
    ) -> None:
        q = variational.CholeskyVariationalDistribution(len(inducing_points))
        super().__init__(variational.VariationalStrategy(self, inducing_points.detach(), q))
        self.network = network
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = kernel or gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, features: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(features), self.covar_module(features))

    def __call__(self, x: Tensor, **kwargs: object) -> gpytorch.distributions.MultivariateNormal:
        return super().__call__(self.network(x), **kwargs)
