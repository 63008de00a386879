"""The five methods of the paper's tables."""

import torch
from gpytorch.constraints import Positive
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from gpytorch.mlls import MarginalLogLikelihood, VariationalELBO
from torch import Tensor

from gpytorch_dekl import DEKL, DeepEnsemble, EnsembleLogLikelihood, MLPEnsemble

METHODS = ("DE", "DKL-I", "DKL-O", "DEKL-I", "DEKL-O")


class SoftplusVarianceLikelihood(Likelihood):
    """The output layer of Lakshminarayanan et al. (2017): a mean, and a variance through softplus."""

    def forward(self, function_samples: Tensor) -> torch.distributions.Normal:
        variance = torch.nn.functional.softplus(function_samples[..., 1]) + 1e-6
        return torch.distributions.Normal(function_samples[..., 0], variance.sqrt(), validate_args=False)


def build(
    method: str,
    x: Tensor,
    *,
    noise: Tensor | None,
    batch_shape: tuple[int, ...] = (),
    num_learners: int = 5,
    width: int = 50,
) -> MarginalLogLikelihood:
    """Return a method's objective for the training inputs ``x``. A ``noise`` of ``None`` is learned; DE ignores it."""
    options = {"batch_shape": batch_shape, "device": x.device}
    if method == "DE":
        learners = MLPEnsemble(x.size(-1), (width,), num_learners=num_learners, features_per_learner=2, **options)
        return EnsembleLogLikelihood(SoftplusVarianceLikelihood(), DeepEnsemble(learners))
    if method.startswith("DKL"):
        hidden_sizes = (width * num_learners,)
        network = MLPEnsemble(x.size(-1), hidden_sizes, num_learners=1, features_per_learner=num_learners, **options)
    else:
        network = MLPEnsemble(x.size(-1), (width,), num_learners=num_learners, **options)
    model = DEKL(network, weight_prior="optimal" if method.endswith("-O") else "identity")
    # The stock floor of 1e-4 is above Naval's noise.
    likelihood = GaussianLikelihood(batch_shape=batch_shape, noise_constraint=Positive()).to(x.device)
    if noise is not None:
        likelihood.noise = noise.to(x).unsqueeze(-1)
        likelihood.requires_grad_(False)
    return VariationalELBO(likelihood, model, num_data=x.size(-2))


@torch.no_grad()
def predict(mll: MarginalLogLikelihood, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the predictive mean, and the variance with the noise."""
    model, likelihood = mll.model, mll.likelihood
    prediction = model.predict(x, likelihood) if isinstance(model, DeepEnsemble) else likelihood(model(x))
    return prediction.mean, prediction.variance
