"""The models that join a cross-fit's members: a linear one, and one on the kernel block, which knows distance.

Both are f = center + unit·Φ(x)ᵀa under the likelihood, where Φ is the standardised columns or the kernel's features.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._data.folds import Folds
from .._data.groups import MIN_ROWS, few_of_each
from .._utils.random import fill_normal, permutation
from .._weights import Gaussian
from ..learners import Affine
from ..likelihoods import LikelihoodParameters
from ..models import Design, Posterior, Prior
from ._hyperparameters import Sample, fit_posterior
from ._kernel_block import fit_kernel_block
from ._members import Problem

# More columns than this are blended at random, as the weights' covariance grows with their square.
_MAX_LINEAR_FEATURES = 128
# Twice the landmarks double the cost of a prediction. Beside the members, they must halve the kernel block's error.
_MIN_GAIN = 2.0


class Component(NamedTuple):
    """One model of a pool, in standard units: its weights ``(L, F)``, and its moments ``(M, L)`` at held-out rows."""

    weights: Gaussian
    mean: Tensor
    variance: Tensor


def linear_features(x: Tensor, num_variables: int, generator: torch.Generator) -> Affine:
    """Return a map from standardised columns ``(N, D)`` to features of total variance 1, and a constant.

    The indicators of a category are one variable, as their variances add up to about 1.
    """
    width = x.size(-1)
    blend = torch.eye(width).to(x)
    if width > _MAX_LINEAR_FEATURES:
        blend = torch.linalg.qr(fill_normal(x.new_empty(width, _MAX_LINEAR_FEATURES), generator)).Q
    weight = blend / min(num_variables, blend.size(-1)) ** 0.5
    return Affine.of(pad(weight, (0, 1)), pad(x.new_ones(1), (weight.size(-1), 0)))


@torch.no_grad()
def fit_references(
    problem: Problem, folds: Folds, likelihood: LikelihoodParameters, y: Tensor, center: Tensor, weight: Tensor
) -> tuple[nn.Module, list[Component]]:
    """Fit the packed targets of the folds' rows, of weights ``(N,)``. Inputs without columns give no model.

    Return the features of the members and of these, and leave the likelihood with the θ of the kernel block's model.
    """
    if problem.columns is None:
        return problem.joined_with([]), []
    x, generator, weight = problem.columns_at(folds.origin), problem.generator, (weight / weight.mean())[:, None]
    design = Design(x, torch.zeros_like(weight), center.expand(len(y), -1), y, weight)
    rows = few_of_each(permutation(len(y), y.device, generator), folds.groups)
    is_held_out = torch.isin(rows, folds.parts()[0])
    sample = Sample.of(rows[is_held_out], rows[~is_held_out])
    block, on_kernel = fit_kernel_block(
        design, likelihood, sample, rows, generator, min_gain=_MIN_GAIN, origins=problem.origins
    )

    num_variables = len(set(problem.origins or range(x.size(-1))))
    linear = linear_features(x, num_variables, generator)
    first = Prior.of(
        likelihood, design.y, [linear.out_features], x.new_ones(1), likelihood.start(x.new_full((1,), 0.5))
    )
    on_linear = fit_posterior(design._replace(features=linear(x)), first, sample)
    linear_part, of_linear = _component(linear, on_linear, folds, 0)
    kernel_part, of_kernel = _component(block, on_kernel, folds, block.spread.out_features)
    if likelihood.response.is_gaussian:  # Akaike's correction of the residuals, as the length scales have seen them.
        optimism = 1 + 2 * num_variables / max(folds.effective_rows(), min(len(x), MIN_ROWS))
        residuals = (likelihood.response.targets(y)[folds.held_out] - center) / likelihood.unit - of_kernel.mean
        of_kernel = of_kernel._replace(mean=of_kernel.mean - (optimism**0.5 - 1) * residuals.nan_to_num())
    return problem.joined_with([linear_part, kernel_part]), [of_linear, of_kernel]


def _component(network: nn.Module, posterior: Posterior, folds: Folds, num_spread: int) -> tuple[nn.Module, Component]:
    mean, variance = map(torch.cat, zip(*map(posterior.leave_out, folds.parts()), strict=True))
    rotation, weights = posterior.as_gaussian(posterior.mode, num_spread, is_scaled=False)
    network = nn.Sequential(network, Affine.of(rotation)) if rotation.dim() == 2 else network
    return network, Component(weights, mean / posterior.unit, variance / posterior.unit.square())
