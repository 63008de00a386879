"""Gaussian noise: that of GPyTorch's likelihoods, and that of a missing target."""

import torch
from gpytorch import likelihoods
from torch import Tensor

NOISE_PARAMETERS = ("raw_noise", "raw_task_noises")
# GPyTorch's least noise variance, which is meant for standardised targets.
STOCK_FLOOR = 1e-4
# The float64 variance of a target that must not count, in any units.
ENDLESS_NOISE = 1e300


def constant_noise(likelihood: likelihoods.Likelihood, num_outputs: int) -> Tensor:
    """Return the likelihood's noise at a new point, as ``(..., 1, m)`` or ``(..., 1, 1)``."""
    if isinstance(likelihood, likelihoods.GaussianLikelihood):
        noise = likelihood.noise
    elif isinstance(likelihood, likelihoods.FixedNoiseGaussianLikelihood) and num_outputs == 1:
        noise = likelihood.noise.mean(-1, keepdim=True)
    elif isinstance(likelihood, likelihoods.MultitaskGaussianLikelihood) and not likelihood.rank:
        if likelihood.num_tasks != num_outputs:
            raise ValueError(f"The likelihood has {likelihood.num_tasks} tasks but the model has {num_outputs}.")
        noise = (likelihood.noise if likelihood.has_global_noise else 0) + (
            likelihood.task_noises if likelihood.has_task_noise else 0
        )
    else:
        raise TypeError(
            f"Independent Gaussian noise is needed here, got {type(likelihood).__name__}. Use GaussianLikelihood, "
            "FixedNoiseGaussianLikelihood for one output, or MultitaskGaussianLikelihood with rank=0."
        )
    return noise.unsqueeze(-2)


def least_to_shape(values: Tensor, shape: torch.Size) -> Tensor:
    """Broadcast to a shape. Where that has one entry for several values, it gets the least."""
    values = values.expand(torch.broadcast_shapes(values.shape, shape))
    for dim, size in enumerate((1,) * (values.dim() - len(shape)) + shape):
        values = values.amin(dim, keepdim=True) if size == 1 else values
    return values.reshape(shape).clone()


def without_gaps(y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Turn each missing target into one that says nothing. Without any, the float64 noise keeps its batch shape."""
    return (y.nan_to_num(), noise.masked_fill(y.isnan(), ENDLESS_NOISE)) if y.isnan().any() else (y, noise)
