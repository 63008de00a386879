"""A model's scores on some rows."""

from functools import partial
from typing import Any, cast

import torch
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.likelihoods import Likelihood, SoftmaxLikelihood
from gpytorch.models.deep_gps import DeepGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Normal

from .._data.folds import resample
from .._data.reading import Data, open_source
from .._data.rows import Rows
from .._gpytorch.distributions import FeatureNormal, MultitaskFeatureNormal
from .._utils.inputs import Inputs, Placement
from .._utils.layouts import placement_for
from .._utils.memory import CHUNK_NUMEL, CHUNK_ROWS
from .._utils.modes import evaluating, independent_copy
from .._utils.random import seeded
from ..baselines import DeepEnsemble
from ..likelihoods import CategoricalLikelihood, GaussianResponse, Response, normal_nodes
from ._functions import NetworkMean
from ._link_check import check_link
from ._rows import check_data, class_batch
from ._scores import NUM_DRAWS, Scores, Tally
from ._trained import is_network


@torch.no_grad()
def evaluate(model: nn.Module, likelihood: Likelihood, data: Data) -> Scores:
    """Return the scores of a model's predictions. Pass rows that it has not learned from.

    The model runs in eval mode, on 1,024 rows at a time, and is not changed. Each target is scored by its own
    predictive distribution. Where that has no closed form, it is an average over 512 latent values, which span ±3
    standard deviations. For a target beyond those, under noise that is far narrower, the NLL is therefore too high.

    Args:
        model: A GPyTorch model of one argument x, with or without a DEKL kernel; a :class:`DeepEnsemble`; or a network
            as :func:`refine` takes it, whose outputs then count as certain. Batch mode is refused.
        likelihood: Any that needs no task indices.
        data: ``(x, y)`` or a DataLoader, as for :func:`fit`. NaN is a missing target. Known noise comes as
            ``(x, y, noise)``. Under a Dirichlet likelihood, y holds the labels themselves.

    Example:
        >>> x, y = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([2.1, 3.9, 6.1])
        >>> likelihood = gpytorch.likelihoods.GaussianLikelihood()
        >>> model = DEKL(nn.Identity(), num_features=1).condition(x[:1], y[:1], noise=1e-6, from_prior=True)
        >>> round(evaluate(model, likelihood, (x[1:], y[1:])).rmse, 2)
        0.25
    """
    if not isinstance(model, nn.Module) or not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"evaluate takes a model and its likelihood, got {type(model).__name__} and {type(likelihood).__name__}."
        )
    if hasattr(model, "outcome_transform"):
        raise TypeError(
            "This model predicts transformed outcomes. For one outcome, call "
            "Scores.of(model.posterior(x, observation_noise=True).distribution, y.flatten())."
        )
    source, tally, classes = open_source(data, Placement.of(model)), Tally(), class_batch(likelihood)
    likelihood = CategoricalLikelihood(*classes) if classes else independent_copy(likelihood).eval()
    with evaluating(model), seeded(0, source.placement.device):
        predictor, checked_by = model, cast(Any, model)
        if is_network(model):
            predictor = NetworkMean(model, None)
            source.placement = placement_for(predictor, source.head()[0], source.placement)
            checked_by = predictor.for_likelihood(likelihood, source.example())
        elif classes:
            checked_by = partial(_batch_of_means, model)
        response, _ = check_data(source, None, checked_by, likelihood, has_own_noise=False)
        likelihood.to(source.placement.device, torch.float64)
        # A softmax in closed form needs no draws.
        width = 1 if isinstance(likelihood, CategoricalLikelihood) else response.num_outputs or 1
        for rows in source.once(min(CHUNK_ROWS, 1 + CHUNK_NUMEL // (NUM_DRAWS * width))):
            mean, variance = _moments(predictor, rows.x, has_class_batch=bool(classes))
            if is_network(model) and not classes and tally.is_empty:
                check_link(response, [rows], [mean[0].mT], keep_mean=False)
            tally.add(_prediction(response, rows, mean, variance), rows.y.double())
    return tally.scores()


def _batch_of_means(model: nn.Module, x: Inputs) -> Tensor:
    return model(x).mean


def _moments(model: Any, x: Inputs, *, has_class_batch: bool) -> tuple[Tensor, Tensor]:
    """Return the latent means and variances ``(S, N, L)`` of an even mixture. Most models have one component."""
    if isinstance(model, NetworkMean | DeepEnsemble):
        mean = model(x).mT[None] if isinstance(model, NetworkMean) else torch.atleast_3d(model(x))
        return mean.double(), torch.finfo(torch.float64).eps * mean.double().square()  # They vary only by rounding.
    latent = model(x)
    moments = torch.stack([latent.mean, latent.variance]).double()
    if has_class_batch:
        moments = moments.mT
    elif not isinstance(latent, MultitaskMultivariateNormal):
        moments = moments.unsqueeze(-1)
    if not isinstance(model, DeepGP):
        moments = moments.unsqueeze(1)
    elif hasattr(model, "quad_weights"):  # A deep sigma point process has weights for its components.
        weights = model.quad_weights.exp().double()
        moments = moments[:, resample(torch.arange(len(weights), device=weights.device), weights, NUM_DRAWS)]
    return moments[0], moments[1]


def _prediction(response: Response, rows: Rows, mean: Tensor, variance: Tensor) -> Distribution:
    """Return the distribution of each target, as a mixture over its first dimension."""
    likelihood, has_outputs = response.likelihood, mean.size(-1) > 1 or response.num_outputs is not None
    if response.has_exact_marginal and not isinstance(likelihood, SoftmaxLikelihood):
        if response.has_known_noise:
            noise = cast(GaussianResponse, response).noise(response.pack(rows).double())
            return Normal(mean[..., 0], (variance + noise)[..., 0].sqrt())
        covariance = DiagLinearOperator(variance.flatten(-2))
        return likelihood(
            MultitaskFeatureNormal(mean, covariance) if has_outputs else FeatureNormal(mean[..., 0], covariance)
        )
    component = torch.arange(NUM_DRAWS, device=mean.device) % len(mean)
    f = mean[component] + variance[component].sqrt() * normal_nodes(NUM_DRAWS, mean.size(-1)).to(mean)[:, None]
    if isinstance(likelihood, SoftmaxLikelihood):  # It would transpose as many rows as features, but never one.
        return Categorical(logits=likelihood(f.unsqueeze(-2)).logits.squeeze(-2))
    known = {"noise": rows.noise} if response.has_known_noise else {}
    return likelihood.forward(f if has_outputs else f.squeeze(-1), **known)
