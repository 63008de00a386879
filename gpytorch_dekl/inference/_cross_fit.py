"""The estimators' method, for a user's own networks."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from .._utils.copies import check_groups, label_copies
from .._utils.inputs import Inputs, Placement, leaves, rows_shape, select_rows
from .._utils.modes import without_autocast
from .._utils.sources import Data
from .._weights import KNOWN
from ..learners import Concatenated, FourierFeatures, Remoteness, Scale
from ..likelihoods import (
    CategoricalLikelihood,
    HeteroscedasticGaussianLikelihood,
    PowerNoise,
    Response,
    gaussian_likelihood,
    in_units,
    likelihood_of_labels,
    response_of,
)
from ..models import DEKL, constant_mean, from_weights, merge
from ..training import Folds
from ._features import remote_weight
from ._members import Problem, Schedule
from ._pooling import RealFit, fit_latent, fit_real
from ._rows import check_likelihood, class_batch, open_rows
from ._users import check_own_model, columns_of, network_of


@torch.inference_mode(False)
def cross_fit(
    models: DEKL | Sequence[DEKL],
    likelihood: Likelihood,
    data: Data,
    *,
    groups: Any = None,
    generator: torch.Generator | None = None,
    num_steps: int | None = None,
    lr: float = 0.02,
    progress: bool | None = None,
) -> tuple[DEKL, Likelihood]:
    """Train each member on its own fold, and return one calibrated model of them all.

    A linear regression and a Fourier block, whose variance grows away from the data, join the members. Rows that each
    has not seen set their shares, and the noise or the temperature. The arguments stay as they are.

    Args:
        models: Two or more untrained members: one :class:`DEKL` in batch mode, or a sequence. Six are a good number.
            Only their networks are used. One that starts with a learner of this library gets standardised columns.
        likelihood: Any that :func:`refine` takes but ``SoftmaxLikelihood``, with no batch shape.
        data: ``(x, y)`` or a DataLoader, as for :func:`fit`. All rows are held in memory. y is in its own units,
            and NaN is a missing target.
        groups: Each row's subject, ``(N,)``. The error bars are then those for new subjects. By default, copies of a
            row are held out together.
        generator: The source of the folds and of the random features. The default is a fixed seed.
        num_steps: Training steps. The default follows the number of rows.
        lr: The peak learning rate.
        progress: Whether to show a bar. By default there is one on a terminal and in a notebook.

    Returns:
        A :class:`DEKL` with frozen features, and its likelihood, both in eval mode.

    Example:
        >>> x = torch.randn(200, 3)
        >>> members = DEKL(MLPEnsemble(3, batch_shape=[6]))
        >>> likelihood = gpytorch.likelihoods.GaussianLikelihood()
        >>> model, likelihood = cross_fit(members, likelihood, (x, 500 + 20 * x[:, 0]), num_steps=50)
        >>> round(likelihood(model(torch.tensor([[1.0, 0, 0]]))).mean.item())
        520
    """
    models = _check_members(models)
    response = response_of(copy.deepcopy(_check_likelihood(likelihood)))
    generator = torch.Generator().manual_seed(0) if generator is None else generator
    placement = Placement.of(models[0])
    x, y, units = _all_rows(models, response, data, placement, groups)
    networks = [network_of(model, x) for model in models]
    num_members, weight = sum(network.num_members for network in networks), y.new_ones(len(y), dtype=torch.float64)
    folds = Folds.draw(
        weight, num_members, generator, groups=units, strata=y.long() if response.has_temperature else None
    )
    schedule = Schedule.for_rows(len(y), num_steps, lr, progress)
    problem = Problem(networks, x, columns_of(x, models[0]), folds, schedule, generator, may_shrink=False)

    with without_autocast(placement.device):
        if response.has_constant_noise or isinstance(likelihood, HeteroscedasticGaussianLikelihood):
            model, likelihood = _of_real_targets(problem, response, y)
        else:
            model, likelihood = (_of_labels_or_counts if response.has_stock_units else _in_units)(problem, response, y)
    if problem.columns is not None:
        for part in model.modules():
            if problem.columns in part.children():
                part.to(problem.dtype)
    model.feature_network.requires_grad_(False)
    likelihood.zero_grad()
    return model.eval(), likelihood.to(placement.device, problem.dtype).eval()


def _of_real_targets(problem: Problem, response: Response, y: Tensor) -> tuple[DEKL, Likelihood]:
    found = fit_real(problem, y.double().view(len(y), -1), noise_varies=not response.has_constant_noise)
    noise = found.noise.times(found.scale.square())
    if not response.has_constant_noise:
        return _heteroscedastic(found, PowerNoise.of(found.log_noise, noise), problem.dtype), response.likelihood
    largest = found.scale.max()
    network = nn.Sequential(found.network, Scale(largest).to(problem.dtype))
    model = _model(
        network, found.weights.times(found.scale / largest), found.center, response.num_outputs, problem.dtype
    )
    return model, gaussian_likelihood(noise.variance(noise.center), response.num_outputs)


def _heteroscedastic(found: RealFit, noise: PowerNoise, dtype: torch.dtype) -> DEKL:
    """The calibrated log noise is one more feature, which the second output takes with a known weight of 1."""
    factors = torch.cat([found.scale, found.scale.new_full((1,), KNOWN)])
    weights = found.weights.map(lambda part: part.expand(2, *part.shape[1:])).times(factors)
    weights = weights.followed_by(factors.new_tensor([[0], [1]]), factors[:, None].clamp_max(1) * KNOWN)
    return _model(_WithLogNoise(found.network, noise), weights, nn.functional.pad(found.center, (0, 1)), 2, dtype)


def _of_labels_or_counts(problem: Problem, response: Response, y: Tensor) -> tuple[DEKL, Likelihood]:
    likelihood = response.likelihood
    if isinstance(likelihood, CategoricalLikelihood):
        likelihood = likelihood_of_labels(y, likelihood.num_classes)
    found = fit_latent(problem, response_of(likelihood), y)
    network, weights = found.network, found.weights
    if response.has_temperature and problem.columns is not None:
        fourier = [part for part in network.modules() if isinstance(part, FourierFeatures)][-1]  # After any member's.
        remoteness = Remoteness.of(problem.columns(problem.x), fourier)
        network = Concatenated([network, nn.Sequential(problem.columns, remoteness)])
        mean = remote_weight(y, response.num_outputs)
        weights = weights.followed_by(mean, torch.ones_like(mean))
    return _model(network, weights, found.offset, response.num_outputs, problem.dtype), likelihood


def _in_units(problem: Problem, response: Response, y: Tensor) -> tuple[DEKL, Likelihood]:
    """Fit the latent functions of any other likelihood in standard units, and return them in their own."""
    center, unit = response.units(response.as_numbers(y := y.double()))
    with in_units(response, center, unit) as standard:
        found = fit_latent(problem, standard, y)
    network = nn.Sequential(found.network, Scale(unit.max()).to(problem.dtype))
    weights, offset = found.weights.times(unit / unit.max()), center + unit * found.offset
    return _model(network, weights, offset, response.num_outputs, problem.dtype), response.likelihood


def _model(network: nn.Module, weights: Any, offset: Tensor, num_outputs: int | None, dtype: torch.dtype) -> DEKL:
    if num_outputs is None and len(offset) == 1:  # Several are then the classes of a Dirichlet likelihood.
        weights, offset = weights.unbind(0)[0], offset[0]
    return from_weights(network, weights, num_outputs=num_outputs, mean_module=constant_mean(offset.to(dtype)))


class _WithLogNoise(nn.Module):
    def __init__(self, network: nn.Module, noise: PowerNoise) -> None:
        super().__init__()
        self.network, self.noise = network, noise

    def forward(self, x: Inputs) -> Tensor:
        features = self.network(x)
        log_noise = self.noise(features.to(self.noise.weight.dtype)).log()
        return torch.cat([features, log_noise.to(features.dtype)], dim=-1)


def _check_members(models: DEKL | Sequence[DEKL]) -> list[DEKL]:
    models = [models] if isinstance(models, nn.Module) else list(models)
    for model in models:
        check_own_model(model, "cross_fit")
        if len(shape := model.covar_module.batch_shape) > 1:
            raise ValueError(f"The members may have one batch dimension, but have {tuple(shape)}.")
    if (count := sum(model.covar_module.batch_shape.numel() for model in models)) < 2:
        raise ValueError(f"cross_fit needs 2 or more members, got {count}. Give the network batch_shape=[6].")
    return models


def _check_likelihood(likelihood: Likelihood) -> Likelihood:
    check_likelihood(likelihood)
    if hasattr(likelihood, "num_features"):
        raise TypeError("cross_fit has no use for a SoftmaxLikelihood's mixing weights. Pass a CategoricalLikelihood.")
    if any(parameter.dim() > 1 for parameter in likelihood.parameters()) and not class_batch(likelihood):
        raise ValueError("The members become one model, so build the likelihood with no batch_shape.")
    return likelihood


def _all_rows(
    models: list[DEKL], response: Response, data: Data, placement: Placement, groups: Any
) -> tuple[Inputs, Tensor, Tensor]:
    """Return the rows that have a target: their inputs, their packed targets, and their groups or copies."""
    merged, batch_shape = merge(models), class_batch(response.likelihood)

    def by_class(x: Inputs) -> Tensor:
        """A Dirichlet's classes are a batch, which the members do not have. Only the shape counts here."""
        return merged(x).mean.reshape(-1, rows_shape(x)[0])[:1].expand(*batch_shape, -1)

    [source] = open_rows(by_class if batch_shape else merged, response.likelihood, data, None, placement)
    if source.whole is None and groups is not None:
        raise ValueError("groups= needs the rows in a known order. Pass (x, y) rather than a DataLoader.")
    pieces = [(rows.x, response.pack(rows)) for rows in source.chunks(None)]
    x, y = tree_map(lambda *parts: torch.cat(parts).detach(), *pieces)
    units = None if groups is None else torch.as_tensor(check_groups(groups, len(y)), device=y.device)
    is_missing = y.isnan()[:, : y.size(-1) // 2 if response.has_known_noise else None]
    if (counts := (~is_missing).sum(0)).min() < 2:
        raise ValueError(f"Each target needs 2 or more values that are not NaN, but they have {counts.tolist()}.")
    known = ~is_missing.all(-1)
    x, y = select_rows(x, Tensor.index_select, known.nonzero()[:, 0]), y[known]
    if units is None:
        units = label_copies(torch.cat([part.reshape(len(y), -1).double() for part in leaves(x)], dim=-1), y)
    else:
        units = units[known].unique(return_inverse=True)[1]
    if not units.any():
        raise ValueError("cross_fit needs 2 or more distinct rows or groups, so that one can be held out; got 1.")
    return x, y.squeeze(-1), units
