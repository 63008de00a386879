"""The estimators' method, for a user's own networks."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Generator, Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_map

from .._data.folds import Folds, strata_of
from .._data.groups import check_groups, groups_of_table
from .._data.reading import Data, open_source
from .._data.source import Source
from .._files import StoredNetwork
from .._utils.inputs import Inputs, Placement, leaves, rows_shape, select_rows
from .._utils.layouts import RowsFirst
from .._utils.modes import without_autocast
from .._weights import KNOWN
from ..learners import Concatenated, Remoteness, Scale
from ..likelihoods import (
    HeteroscedasticGaussianLikelihood,
    Response,
    WithLogNoise,
    adopt_base_rates,
)
from ..models import DEKL, KernelFeatures, constant_mean, from_weights, merge
from ._members import Problem, Schedule
from ._own_networks import check_own_model, columns_of, network_of
from ._pooling import LatentFit, RealFit, fit_latent, fit_real
from ._rows import check_data, check_likelihood, check_precision, class_batch, response_to_fit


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
    """Train each member on all the rows but its held-out fold, and return one calibrated model of them all.

    A linear regression and a kernel block, whose variance grows away from the data, join the members. The held-out rows
    set the weights of that mixture, and the noise or the temperature. Your models and likelihood are not changed.

    Args:
        models: Two or more untrained members: one :class:`DEKL` in batch mode, or a sequence. Six are a good number.
            Only their networks are used. One that starts with a learner of this library gets standardised columns.
        likelihood: Any that :func:`refine` takes but ``SoftmaxLikelihood``, with no batch shape. Its free parameters
            are fitted, in a copy.
        data: ``(x, y)`` or a DataLoader, as for :func:`fit`. All rows are held in memory. y is in its own units,
            and NaN is a missing target.
        groups: Each row's subject, ``(N,)``. The error bars are then those for new subjects. By default, copies of a
            row are held out together, and so are runs of overlapping windows.
        generator: The source of all draws. The default is a fixed seed.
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
    generator = torch.Generator().manual_seed(0) if generator is None else generator
    placement = Placement.of(models[0])
    likelihood = copy.deepcopy(_check_likelihood(likelihood))
    source = open_source(data, placement)
    response = response_to_fit(likelihood, _check_rows(models, likelihood, source), placement.device)
    x, y, groups = _all_rows(source, response, groups)
    networks = [network_of(model, x) for model in models]
    num_members = sum(network.num_members for network in networks)
    folds = _folds(x, y, groups, response.is_categorical, num_members, generator)
    schedule = Schedule.for_rows(len(y), num_steps, lr, progress)
    problem = Problem(networks, x, columns_of(x, models[0]), folds, schedule, generator)

    num_outputs = None if class_batch(likelihood) else response.num_outputs or models[0].num_outputs
    adopt_base_rates(response.likelihood, y[:, 0])
    with without_autocast(placement.device):
        if response.bare_class is HeteroscedasticGaussianLikelihood:
            found = _with_log_noise(fit_real(problem, y), problem.dtype)
        else:
            found = fit_latent(problem, response, y, num_outputs or math.prod(class_batch(likelihood)))
    if response.has_temperature and problem.columns is not None:
        found = _with_remoteness(found, problem, response.remote_weight(y))
    model = _model(found, problem, num_outputs, is_single=num_outputs is None and not class_batch(likelihood))
    likelihood.zero_grad()
    return model.eval(), likelihood.to(problem.dtype).eval()


def _with_log_noise(found: RealFit, dtype: torch.dtype) -> LatentFit:
    """Make the calibrated log noise one more feature, which a second output takes with a known weight of 1.

    Members that maximise the plain likelihood would explain a poor mean away as noise, as those of this fit do not.
    """
    log_noise = WithLogNoise(found.log_noise.size(-1)).to(found.scale.device)
    log_noise.load_state_dict({"weight": found.log_noise, **found.noise.times(found.scale.square())._asdict()})
    # The first output has the mean's weights, and the second only the new feature's.
    twice = found.weights.map(lambda part: part.expand(2, *part.shape[1:]))
    of_feature = found.scale.new_tensor([[0], [1]])
    weights = twice.times(found.scale.new_tensor([1, KNOWN])).followed_by(
        of_feature, torch.full_like(of_feature, KNOWN)
    )
    network = nn.Sequential(found.network, log_noise.to(dtype))
    return LatentFit(network, weights, pad(found.center, (0, 1)), pad(found.scale, (0, 1), value=1), None)


def _with_remoteness(found: LatentFit, problem: Problem, mean: Tensor) -> LatentFit:
    """Add the feature that takes a classifier back to its base rates outside the data's range, with this weight."""
    assert problem.columns is not None
    kernel: Any = next(part.kernel for part in found.network.modules() if isinstance(part, KernelFeatures))
    remoteness = nn.Sequential(problem.columns, Remoteness.of(problem.columns(problem.x), kernel.lengthscale[0]))
    weights = found.weights.followed_by(mean, torch.ones_like(mean))
    return found._replace(network=Concatenated([found.network, remoteness]), weights=weights)


def _model(found: LatentFit, problem: Problem, num_outputs: int | None, *, is_single: bool) -> DEKL:
    """Return it in the targets' units. The latent functions share the features, which carry the largest unit."""
    largest, given = found.unit.max(), [member.module for member in problem.networks]
    network = nn.Sequential(found.network, Scale(largest).to(problem.dtype))
    weights, offset = found.weights.times(found.unit / largest), found.offset.to(problem.dtype)
    if problem.columns is not None:
        given.append(problem.columns)
        for part in network.modules():  # What reads the columns takes the members' precision. They stay as they are.
            if problem.columns in part.children():
                part.to(problem.dtype)
    if is_single:
        weights, offset = weights.unbind(0)[0], offset[0]
    stored = StoredNetwork(network, None, weights.mean.size(-1), given).to(offset.device).requires_grad_(False)
    stored.input_layout = "rows" if isinstance(problem.x, RowsFirst) else "columns"
    return from_weights(stored, weights, num_outputs=num_outputs, mean_module=constant_mean(offset))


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
        raise TypeError("cross_fit does not take a SoftmaxLikelihood. Pass a CategoricalLikelihood.")
    if any(parameter.dim() > 1 for parameter in likelihood.parameters()) and not class_batch(likelihood):
        raise ValueError("The members become one model, so build the likelihood with no batch_shape.")
    return likelihood


def _check_rows(models: list[DEKL], likelihood: Likelihood, source: Source) -> Response:
    merged, classes = merge(models), class_batch(likelihood)

    def by_class(x: Inputs) -> Tensor:
        """A Dirichlet's classes are a batch, which the members do not have. Only the shape counts here."""
        return merged(x).mean.reshape(-1, rows_shape(x)[0])[:1].expand(*classes, -1)

    response, _ = check_data(source, None, by_class if classes else merged, likelihood)
    check_precision(source)
    return response


def _all_rows(source: Source, response: Response, groups: Any) -> tuple[Inputs, Tensor, Tensor | None]:
    """Return the rows that have a target: their inputs, their packed targets, and any groups."""
    groups = None if groups is None else check_groups(groups, source.num_places)
    pieces = [(rows.x, response.pack(rows)) for rows in (source.once(None) if groups is None else source.by_place())]
    if len({tuple(part.shape[1:] for part in leaves(x)) for x, _ in pieces}) > 1:
        raise ValueError("cross_fit holds all rows at once, but their shapes differ. Pad them to one length.")
    x, y = tree_map(lambda *parts: torch.cat(parts).detach(), *pieces)
    is_known = ~response.targets(y).isnan()
    if (counts := is_known.sum(0)).min() < 2:
        raise ValueError(f"Each target needs 2 or more values that are not NaN, but they have {counts.tolist()}.")
    known = is_known.any(-1).nonzero()[:, 0]
    groups = None if groups is None else groups.to(y.device)[known]
    return select_rows(x, Tensor.index_select, known), y[known].double(), groups


def _folds(x: Inputs, y: Tensor, groups: Tensor | None, are_labels: bool, size: int, generator: Generator) -> Folds:
    """Return the folds of this many members. Copies are one observation, and runs in a series lie in one fold."""
    groups, blocks = groups_of_table(x, y, are_labels=are_labels) if groups is None else (groups, groups)
    if (groups == groups[0]).all():
        raise ValueError("cross_fit needs 2 or more distinct rows or groups, so that one can be held out; got 1.")
    strata = strata_of(y[:, 0], are_labels=are_labels)
    return Folds.draw(torch.ones_like(y[:, 0]), size, generator, groups=groups, blocks=blocks, strata=strata)
