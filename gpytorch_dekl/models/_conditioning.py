"""Conditioning on rows under any likelihood, by a Laplace approximation.

Each output's present q = N(μ, LLᵀ) is the prior. With a = μ + Lu, the rows see f = m + Φμ + ΦLu for u ~ N(0, I), which
is a :class:`Posterior` on the features ΦL. Classes share one L, as they do in a refinement, so their number adds
little to the cost.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from gpytorch.likelihoods import Likelihood, SoftmaxLikelihood
from gpytorch.models import ApproximateGP
from torch import Tensor

from .._data.reading import Data
from .._data.rows import Rows, check_rows
from .._utils import collectives
from .._utils.checks import check_computed
from .._utils.collectives import Group
from .._utils.inputs import Inputs, rows_shape
from .._utils.modes import independent_copy
from .._weights import FullRank, Gaussian, unwhiten, with_shared_covariance
from ..learners import Remoteness
from ..likelihoods import LikelihoodParameters, Response, response_of, response_to
from ..variational import Stream, family_of, layout_of, offset_and_features
from ._design import Design, store
from ._posterior import Posterior, Prior
from ._prediction import is_stock

# The entries of all of a model's covariances: a gigabyte in float32. Adam and the gradient would make it four.
MAX_COVARIANCE = 2**28
# Of a row's variance. It gives a root to the covariance of rows that repeat.
_JITTER = 1e-9
# Under heavy tails, rows that lie far from their prediction pull only weakly at first.
_MAX_STEPS = 200


def stream_under(
    likelihood: Likelihood, model: ApproximateGP, data: Data, chunk_size: int | None, group: Group
) -> tuple[Stream, Response]:
    """Return the rows, checked against a float64 copy of the likelihood, and its response."""
    (batch_shape, num_outputs), like = layout_of(model), next(family_of(model).parameters())
    if batch_shape:
        raise ValueError(f"{type(likelihood).__name__} conditions one model, but this is a batch. Call merge first.")
    if isinstance(likelihood, SoftmaxLikelihood):
        raise TypeError("condition needs outputs that are logits, and a CategoricalLikelihood. refine returns both.")
    response = response_of(independent_copy(likelihood).to(like.device, torch.float64))
    response, num_targets = response_to(response, like.new_zeros(1, num_outputs or 1).double(), num_outputs)

    def check(x: Inputs, y: Tensor) -> Rows:
        rows = check_rows(x, y, num_targets=num_targets, allow_nan=True)
        if len(rows_shape(x)) > 1 or rows.y.shape[: rows.row_dim]:
            raise ValueError(
                f"{type(likelihood).__name__} conditions on one data set, but y has shape {tuple(y.shape)}."
            )
        response.check(rows.y)
        return rows

    return Stream(model, data, 1.0, chunk_size, group, check), response  # Its noise is not used.


def laplace_update(prior: Gaussian, stream: Stream, response: Response) -> FullRank:
    """Return the weights after they have seen the rows. The stream's model must be a copy, as its range may grow."""
    prior, (*outputs, num_features) = prior.map(Tensor.double), prior.mean.shape
    is_shared = response.is_categorical and bool(outputs) and is_stock(stream.model)
    if (size := (1 if is_shared else math.prod(outputs)) * num_features**2) > MAX_COVARIANCE:
        raise ValueError(
            f"Conditioning needs full covariances of {num_features} weights, which would take {8 * size / 1e9:.1f} GB "
            "for these outputs. Call refine on the original model with all the rows."
        )
    weights = with_shared_covariance(prior) if is_shared else prior.full_rank()
    tables = _tables(weights, stream, response, is_shared)
    with _extending_the_range(stream):
        if stream.group is not None:
            own = [[part.cpu() for part in chunk] for chunk in tables]
            tables = chain(*collectives.gather(own, stream.group))
        features, offset, y = store(tables)
    offset, y = offset.to(weights.mean.device), y.to(weights.mean.device)
    has_target = (~y.isnan()).any(-1, keepdim=True).to(y)
    if not has_target.any():
        return weights
    y = y.where(has_target > 0, y[has_target.argmax()])  # A row with no target counts for nothing.
    features = features.unflatten(-1, (-1, num_features)).squeeze(1)
    design = Design(features, torch.zeros_like(has_target), offset, y, has_target)
    # The curvature must be that at the mode, so a first search finds the mode.
    start = _mode_of_few_rows(design, response) if len(y) < num_features else _posterior(design, response).mode
    posterior = _posterior(design, response, start)
    root = posterior.basis if outputs else posterior.basis[0]
    return unwhiten(weights, FullRank(posterior.mode.view_as(weights.mean), root))


@contextmanager
def _extending_the_range(stream: Stream) -> Iterator[None]:
    """The rows that a classifier meanwhile sees are no longer remote, so they say nothing of other remote ones."""
    layers = [layer for layer in stream.model.modules() if isinstance(layer, Remoteness)]
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda own, inputs: own.extend(inputs[0].flatten(0, -2)))
            )
        yield
    for layer in layers:
        layer.extend(torch.stack(collectives.gather(layer.reach.cpu(), stream.group)).to(layer.reach))


def _tables(weights: FullRank, stream: Stream, response: Response, is_shared: bool) -> Iterator[list[Tensor]]:
    """Yield each chunk's ΦL for one L after another ``(n, B·F)``, its m + Φμ ``(n, T)``, and its packed targets."""
    for rows in stream.chunks():
        offset, features = map(check_computed, offset_and_features(stream.model, rows.x))
        if is_shared:  # Labels have no units, so the classes' features are the same.
            features = features.double()[0]
            mean, root = weights.mean @ features.mT, features @ weights.scale_tril
        else:
            mean, root = weights.predict(features.double())
        y = response.pack(rows._replace(noise=None)).double()
        yield [root.movedim(-2, 0).flatten(1), torch.atleast_2d(offset + mean).mT, y]


def _posterior(design: Design, response: Response, start: Tensor | None = None) -> Posterior:
    """Return that of weights with the prior N(0, I)."""
    features, ones = design.features, design.offset.new_ones
    likelihood = LikelihoodParameters(response, ones(design.offset.size(-1)))
    variances = ones(features.size(1) if features.dim() == 3 else 1, 1, 1)
    prior = Prior(likelihood, ones(1, features.size(-1)), variances, ones(()), likelihood.read(like=variances))
    return Posterior(design, prior, start, is_rough=True, max_steps=_MAX_STEPS)


def _mode_of_few_rows(design: Design, response: Response) -> Tensor:
    """The mode lies in the span of the rows' features, so it can be sought in as many dimensions as there are rows."""
    features = design.take(slice(None)).features.movedim(0, -2)  # ([B], N, F)
    covariance = features @ features.mT
    variances = covariance.diagonal(dim1=-2, dim2=-1)
    root = torch.linalg.cholesky(covariance + (_JITTER * variances + torch.finfo(features.dtype).tiny).diag_embed())
    mode = _posterior(design._replace(features=root.movedim(-2, 0)), response).mode
    return torch.linalg.solve_triangular(root, mode, upper=False, left=False) @ features
