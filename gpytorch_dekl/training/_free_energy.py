"""The paper's own objective on bare tensors.

With small learners, GPyTorch's distributions and operators cost more per step than the arithmetic does. This path
serves only the exact stock classes, so no override can be bypassed.
"""

import math

from gpytorch import settings
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from gpytorch.means import ZeroMean
from gpytorch.mlls import MarginalLogLikelihood, VariationalELBO
from torch import Tensor

from ..kernels import DEKLKernel
from ..models import DEKL
from ..variational import DEKLVariationalStrategy


def is_plain_gaussian_elbo(mll: MarginalLogLikelihood) -> bool:
    """Whether :func:`free_energy` is the negative of this objective."""
    return (
        type(mll) is VariationalELBO
        and type(mll.likelihood) is GaussianLikelihood
        and type(mll.likelihood.noise_covar) is HomoskedasticNoise
        and type(mll.model) is DEKL
        and type(mll.model.variational_strategy) is DEKLVariationalStrategy
        and type(mll.model.covar_module) is DEKLKernel
        and mll.model.covar_module.weight_root is None
        and not any("forward" in vars(module) for module in (mll, mll.model))
        and not any(
            getattr(module, "_priors", ()) or getattr(module, "_added_loss_terms", ()) for module in mll.modules()
        )
        and settings.observation_nan_policy.value() == "ignore"
    )


def free_energy(mll: VariationalELBO, x: Tensor, y: Tensor) -> Tensor:
    """Return a minibatch's estimate of Eq. 5 per row, with the expected log likelihood of Eq. 8."""
    model, noise = mll.model, mll.likelihood.noise.squeeze(-1)
    strategy = model.variational_strategy
    weights = strategy._posterior_weights()
    mean, root = weights.predict(model.covar_module.features(x))
    if type(model.mean_module) is not ZeroMean:
        mean = mean + model.mean_module(x)
    squared_error = ((mean - y).square().sum(-1) + root.square().sum((-2, -1))) / y.size(-1)
    return 0.5 * (squared_error / noise + (2 * math.pi * noise).log()) + strategy._kl(weights) * (
        mll.beta / mll.num_data
    )
