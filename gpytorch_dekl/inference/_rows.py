"""The checked rows of a refinement or a cross-fit."""

from collections.abc import Callable
from functools import partial

import torch
from gpytorch.likelihoods import DirichletClassificationLikelihood, HadamardGaussianLikelihood, Likelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import GP
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._data.sources import Data, Source, open_source, open_validation
from .._utils.inputs import Inputs, Placement
from .._weights import LowRankPlusDiagonal
from ..likelihoods import CategoricalLikelihood, DirichletLabels, Response, constant_noise, response_of
from ..models import DEKL, from_weights
from ..training import TargetRules


def check_likelihood(likelihood: Likelihood) -> None:
    """Refuse one whose density needs more than a row's own targets and latent values."""
    if not isinstance(likelihood, Likelihood) or isinstance(likelihood, HadamardGaussianLikelihood):
        raise TypeError(
            f"The likelihood must be one of GPyTorch's that needs no task indices; got {type(likelihood).__name__}. "
            "For tasks that each row observes one of, use MultitaskGaussianLikelihood with NaN for the others."
        )
    if (response := response_of(likelihood)).has_constant_noise:
        constant_noise(likelihood, response.num_outputs or 1)


def class_batch(likelihood: Likelihood) -> tuple[int, ...]:
    """Return the batch shape of the one model that a likelihood takes: a Dirichlet's classes, or none."""
    return (likelihood.num_classes,) if isinstance(likelihood, DirichletClassificationLikelihood) else ()


def response_to_fit(likelihood: Likelihood, device: torch.device) -> Response:
    """Move a likelihood to the device and to float64, and return the response under which its model is inferred."""
    likelihood.to(device, torch.float64)
    return (
        DirichletLabels(CategoricalLikelihood(*shape))
        if (shape := class_batch(likelihood))
        else response_of(likelihood)
    )


def stand_in(function: Callable[[Inputs], Tensor], example: Inputs, likelihood: Likelihood) -> DEKL:
    """Return a GP that has as many outputs as a function to ``(T, N)``, and is finite where that is."""
    outputs, batch_shape = function(example), class_batch(likelihood)
    if batch_shape not in ((), outputs.shape[:1]):
        raise ValueError(f"The likelihood has {batch_shape[0]} classes, but the network has {len(outputs)} outputs.")
    has_outputs = (len(outputs) > 1 or response_of(likelihood).num_outputs) and not batch_shape
    num_outputs = len(outputs) if has_outputs else None
    ones = outputs.new_ones((len(outputs), 1) if has_outputs or batch_shape else (1,))
    weights = LowRankPlusDiagonal.diagonal(ones, ones)
    return from_weights(_SumOfOutputs(function), weights, num_outputs=num_outputs)


def open_rows(
    model: GP | Callable[[Inputs], Tensor],
    likelihood: Likelihood,
    data: Data,
    validation: Data | None,
    placement: Placement,
) -> list[Source]:
    """Return the checked data, and any validation data. The model may be a function for :func:`stand_in`."""
    source = open_source(data, placement)
    rules = rules_for(model, likelihood, source)
    is_loader = isinstance(data, DataLoader)
    source.check_with(partial(rules.check, collated=is_loader, has_own_noise=not is_loader))
    if validation is None:
        return [source]
    check = partial(rules.check, collated=isinstance(validation, DataLoader))
    return [source, open_validation(validation, placement, check)]


def rules_for(model: GP | Callable[[Inputs], Tensor], likelihood: Likelihood, source: Source) -> TargetRules:
    """Return the rules for the targets of one model, which may be missing."""
    model = model if isinstance(model, GP) else stand_in(model, source.example(), likelihood)
    rules = TargetRules(MarginalLogLikelihood(likelihood, model), source.example(), takes_gaps=True)
    if rules.batch_shape != class_batch(likelihood):
        raise ValueError(
            f"One model and one data set are needed, but the output has batch shape {tuple(rules.batch_shape)}. "
            "Join a batch of models with merge first."
        )
    return rules


class _SumOfOutputs(nn.Module):
    def __init__(self, function: Callable[[Inputs], Tensor]) -> None:
        super().__init__()
        self.call = function

    def forward(self, x: Inputs) -> Tensor:
        return self.call(x).sum(-2).unsqueeze(-1)
