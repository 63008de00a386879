"""The paper's own objective on bare tensors.

With small learners, GPyTorch's distributions and operators cost more per step than the arithmetic does. This path
serves only the exact stock classes, so no override can be bypassed.
"""

from gpytorch import settings
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from gpytorch.mlls import MarginalLogLikelihood, VariationalELBO
from torch import Tensor

from .._utils.inputs import Inputs
from ..kernels import DEKLKernel
from ..likelihoods import response_of
from ..models import DEKL, basis_of, in_target_units
from ..variational import DEKLVariationalStrategy, MultiOutputStrategy, posterior_and_kl


def has_free_energy(mll: MarginalLogLikelihood) -> bool:
    """Whether :func:`free_energy` is the negative of this objective."""
    model, likelihood = mll.model, mll.likelihood
    is_bare = type(likelihood) is response_of(likelihood).bare_class
    if type(mll) is not VariationalELBO or type(model) is not DEKL or not is_bare:
        return False
    noise = getattr(likelihood, "noise_covar", None)
    has_stock_parts = (
        type(model.variational_strategy) in (DEKLVariationalStrategy, MultiOutputStrategy)
        and type(model.covar_module) is DEKLKernel
        and (noise is None or type(noise) is HomoskedasticNoise)
        and not any("forward" in vars(module) for module in (mll, model))
    )
    has_other_terms = any(
        getattr(module, "_priors", ()) or getattr(module, "_added_loss_terms", ()) for module in mll.modules()
    )
    return has_stock_parts and not has_other_terms and settings.observation_nan_policy.value() == "ignore"


def free_energy(mll: VariationalELBO, x: Inputs, y: Tensor) -> Tensor:
    """Return a minibatch's estimate of Eq. 5 per row, with the expected log likelihood of Eq. 8."""
    model, likelihood = mll.model, mll.likelihood
    weights, kl = posterior_and_kl(model)
    weights = in_target_units(model, weights)
    basis = basis_of(model.covar_module, model.mean_module, model.num_outputs, x)
    if model.num_outputs is None:
        mean, root = weights.predict(basis.features)
        mean = mean if basis.offset is None else mean + basis.offset.squeeze(-2)
        variance = root.square().sum(-1)
    else:
        mean, variance = (part.mT for part in basis.marginals(weights))
        kl = kl.sum(-1)
    log_density = response_of(likelihood).expected_log_density(y, mean, variance)
    return kl * (mll.beta / mll.num_data) - log_density.mean(-1)
