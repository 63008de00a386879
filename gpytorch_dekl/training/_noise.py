"""Gaussian noise from held-out errors. The trained noise follows the training residuals, which flatter a network."""

import math

import torch
from gpytorch.models.deep_gps import DeepGP
from torch import Tensor

from .._data.rows import Rows
from ..baselines import DeepEnsemble
from ..likelihoods import least_to_shape, response_of, tail_margin
from ._objective import Objective
from ._units import noise_parameters


def has_free_noise(objective: Objective) -> bool:
    """Whether the prediction is one Gaussian, and all its likelihood's parameters are variances that may be set."""
    likelihood = objective.likelihood
    are_variances = len(noise_parameters(likelihood)) == len(list(likelihood.parameters()))
    is_mixture = isinstance(objective.model, DeepGP | DeepEnsemble)
    return response_of(likelihood).has_constant_noise and are_variances and not is_mixture


def error_moments(objective: Objective, rows: Rows) -> Tensor:
    """Return the means of each output's errors to the powers 0, 2 and 4, ``(3, ..., T)``. A missing target gives 0."""
    errors = (rows.y - objective.model(rows.x).mean).double()
    errors = errors.unsqueeze(-1) if rows.row_dim == -1 else errors
    is_known = ~rows.y.isnan().view(*rows.y.shape[: rows.row_dim], *errors.shape[-2:]).expand_as(errors)
    squares = errors.square().where(is_known, 0)
    return torch.stack([is_known, squares, squares.square()]).mean(-2)


def upper_mean_square(moments: Tensor, num_rows: int) -> Tensor:
    """Return the mean squared error with its margin, from :func:`error_moments`."""
    _, mean, fourth = moments / moments[0]
    return mean * tail_margin(mean, fourth, num_rows)


def best_nll(moments: Tensor) -> Tensor:
    """Return the negative log density per row under the best noise, from :func:`error_moments`."""
    mean_square = moments[1] / moments[0]
    return 0.5 * (2 * math.pi * math.e * mean_square).clamp_min(torch.finfo(mean_square.dtype).tiny).log().nansum(-1)


@torch.no_grad()
def set_noise(objective: Objective, variance: Tensor) -> None:
    """Give the outputs the noise ``(..., T)``, within its constraints. NaN leaves the trained one."""
    # A noise that the tasks share comes first, and takes half of the least.
    parts = sorted(noise_parameters(objective.likelihood), key=lambda part: part[1] != "raw_noise")
    for place, (owner, name, constraint) in enumerate(parts, 1):
        raw = getattr(owner, name)
        value = (
            -least_to_shape(-variance, raw.shape) if place == len(parts) else least_to_shape(variance / 2, raw.shape)
        )
        wanted = constraint.inverse_transform(value.maximum(2 * constraint.lower_bound).to(raw))
        raw.copy_(wanted.where(wanted.isfinite() & (value < constraint.upper_bound), raw))
        variance = variance - constraint.transform(raw)
