"""A prior for a new task, from related ones."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from torch import Tensor, nn

from .._data.reading import open_source
from .._files import StoredNetwork
from .._utils.inputs import Placement
from .._utils.modes import without_autocast
from .._utils.scales import moments
from ..learners import Affine, Concatenated, Scale
from ..models import DEKL, constant_mean, from_weights
from ._own_networks import check_own_model, columns_of, network_of
from ._rows import check_data, check_precision
from ._tasks import learn_prior


@torch.inference_mode(False)
def fit_prior(
    model: DEKL,
    likelihood: Likelihood,
    tasks: Sequence[tuple[Any, Any]],
    *,
    generator: torch.Generator | None = None,
    progress: bool | None = None,
) -> tuple[DEKL, Likelihood]:
    """Learn what related tasks have in common, and return a model whose q is the prior of a new one.

    Each task is one draw of the weights. Their mean and covariance, and the features, maximise the tasks' evidence.
    Random Fourier features model the rest of a task. Held-out tasks stop the training, and set the variances and the
    noise. :meth:`DEKL.condition` then adapts the result to a new task. Your model is not changed.

    Args:
        model: An untrained :class:`DEKL` of one output. Only its network is used, in five copies. If that starts with
            a learner of this library, it gets standardised columns.
        likelihood: A ``GaussianLikelihood``.
        tasks: Two or more pairs ``(x, y)`` of tensors or arrays, ``(N, D)`` and ``(N,)``, of any sizes. All are in the
            same units, which may be any. NaN in y is a missing target.
        generator: The source of the folds and of the random features. The default is a fixed seed.
        progress: Whether to show a bar. By default there is one on a terminal and in a notebook.

    Returns:
        A :class:`DEKL` with frozen features, and its likelihood, both in eval mode.

    Example:
        >>> x = torch.rand(20, 30, 1)
        >>> tasks = [(points, slope * points[:, 0]) for points, slope in zip(x, torch.randn(20))]
        >>> prior, likelihood = fit_prior(DEKL(MLPEnsemble(1)), gpytorch.likelihoods.GaussianLikelihood(), tasks)
        >>> adapted = prior.condition(torch.tensor([[0.4], [0.9]]), torch.tensor([0.8, 1.8]), noise=likelihood.noise)
        >>> round(adapted(torch.tensor([[0.7]])).mean.item(), 1)
        1.4
    """
    check_own_model(model, "fit_prior")
    if model.num_outputs is not None or model.covar_module.batch_shape:
        raise ValueError("fit_prior takes a DEKL of one output, with no batch_shape.")
    if not isinstance(likelihood, GaussianLikelihood):
        raise TypeError(f"fit_prior takes a GaussianLikelihood, got {type(likelihood).__name__}.")
    generator = torch.Generator().manual_seed(0) if generator is None else generator
    x, y, task = _all_rows(model, likelihood, tasks)
    network, columns = network_of(model, x), columns_of(x, model, with_codes=True)
    if columns is None:
        raise TypeError(f"fit_prior measures distances in x, which must be floating-point; got {x.dtype}.")
    center, scale = (part[0] for part in moments(y.double()[:, None]))
    with without_autocast(x.device):
        found = learn_prior(network, x, columns(x).double(), (y - center) / scale, task, generator, progress)

    one = Affine.of(y.new_zeros(found.fourier.in_features, 1), y.new_ones(1))
    own = nn.Sequential(columns, Concatenated([found.fourier, one])).to(network.dtype)
    stddev = torch.cat([found.own.expand(found.fourier.out_features), found.level[None]]).sqrt()
    features = nn.Sequential(Concatenated([found.network, own]), Scale(scale).to(network.dtype)).requires_grad_(False)
    weights = found.weights.followed_by(torch.zeros_like(stddev), stddev)
    stored = StoredNetwork(features, None, weights.mean.size(-1), [*found.network.parts, columns]).to(x.device)
    prior = from_weights(stored, weights, mean_module=constant_mean(center.to(network.dtype)))
    fitted = GaussianLikelihood(noise_constraint=Positive()).to(
        scale
    )  # The stock floor would be in the targets' units.
    fitted.noise = found.noise * scale.square()
    return prior.eval(), fitted.to(network.dtype).eval()


def _all_rows(model: DEKL, likelihood: Likelihood, tasks: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the inputs and targets of all the rows that have a target, and each one's task."""
    found: list[Any] = []
    for number, task in enumerate(tasks):
        try:
            if not isinstance(task, tuple | list) or len(task) != 2:
                raise TypeError(f"A task is a pair (x, y), got {type(task).__name__}.")
            if len(task[0]) == 0 == len(task[1]):
                continue
            source = open_source(tuple(task), Placement.of(model))
            check_data(source, None, model, likelihood)
            check_precision(source)
            rows: Any = next(source.chunks(None))
            if not isinstance(rows.x, Tensor) or rows.x.shape[1:] != (found[0].x if found else rows.x).shape[-1:]:
                raise ValueError("x must be one tensor (N, D), with the same D in every task.")
        except (TypeError, ValueError) as error:
            raise type(error)(f"In task {number}: {error}") from None
        if rows.has_target.any():
            found.append(rows.where(rows.has_target))
    if len(found) < 2:
        raise ValueError(
            f"fit_prior needs 2 or more tasks that have rows, so that one can be held out; got {len(found)}."
        )
    x, y = torch.cat([rows.x for rows in found]).detach(), torch.cat([rows.y for rows in found]).detach()
    return x, y, torch.repeat_interleave(torch.tensor([rows.num_rows for rows in found], device=y.device))
