"""Likelihoods that hold one noise variance for each outcome."""

import torch
from gpytorch.constraints import Positive
from gpytorch.likelihoods import GaussianLikelihood, Likelihood, MultitaskGaussianLikelihood
from torch import Tensor


def likelihood_of(noise: Tensor) -> Likelihood:
    """Return a frozen likelihood with the variances ``(..., m)``."""
    # The stock floor of 1e-4 would be in the outcome's own units. Released state dicts hold the noise's logarithm.
    options = {
        "noise_constraint": Positive(transform=torch.exp, inv_transform=torch.log),
        "batch_shape": noise.shape[:-1],
    }
    if noise.size(-1) == 1:
        likelihood = GaussianLikelihood(**options).to(noise)
        likelihood.noise = noise
    else:
        likelihood = MultitaskGaussianLikelihood(noise.size(-1), has_global_noise=False, **options).to(noise)
        likelihood.task_noises = noise
    return likelihood.requires_grad_(False).eval()
