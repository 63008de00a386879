"""The checked rows of a refinement, a cross-fit or related tasks, whose targets may be missing."""

from collections.abc import Callable
from functools import partial

import torch
from gpytorch.likelihoods import DirichletClassificationLikelihood, HadamardGaussianLikelihood, Likelihood
from gpytorch.models import GP
from torch import Tensor

from .._data.reading import Data
from .._data.source import Source
from .._utils.inputs import Inputs
from ..likelihoods import CategoricalLikelihood, DirichletLabels, Response, constant_noise, response_of
from ..training import latents_of, open_rows


def check_likelihood(likelihood: Likelihood) -> None:
    """Refuse one whose density needs more than a row's own targets and latent values."""
    if not isinstance(likelihood, Likelihood) or isinstance(likelihood, HadamardGaussianLikelihood):
        raise TypeError(
            f"The likelihood must be one of GPyTorch's that needs no task indices; got {type(likelihood).__name__}. "
            "If each row observes one of several tasks, use MultitaskGaussianLikelihood with NaN for the others."
        )
    if (response := response_of(likelihood)).has_constant_noise:
        constant_noise(likelihood, response.num_outputs or 1)


def class_batch(likelihood: Likelihood) -> tuple[int, ...]:
    """Return the batch shape of the one model that a likelihood takes: a Dirichlet's classes, or none."""
    return (likelihood.num_classes,) if isinstance(likelihood, DirichletClassificationLikelihood) else ()


def response_to_fit(likelihood: Likelihood, checked: Response, device: torch.device) -> Response:
    """Move a likelihood to the device and to float64, and return the response under which its model is inferred."""
    likelihood.to(device, torch.float64)
    if shape := class_batch(likelihood):
        return DirichletLabels(CategoricalLikelihood(*shape))
    return checked if checked.likelihood is likelihood else response_of(likelihood)


def check_data(
    source: Source,
    validation: Data | None,
    model: GP | Callable[[Inputs], Tensor],
    likelihood: Likelihood,
    *,
    has_own_noise: bool = True,
) -> tuple[Response, Source | None]:
    """Check a source against one model, or a function to its outputs ``(T, N)``.

    Return the likelihood's response to those outputs, and the source of any validation data.
    """
    latents = partial(latents_of, model) if isinstance(model, GP) else partial(_as_latents, model, likelihood)
    rules, held_out = open_rows(source, validation, latents, likelihood, allow_nan=True, has_own_noise=has_own_noise)
    if rules.batch_shape != class_batch(likelihood):
        raise ValueError(
            f"One model and one data set are needed, but the output has batch shape {tuple(rules.batch_shape)}. "
            "Join a batch of models with merge first."
        )
    return rules.response, held_out


def check_precision(source: Source) -> None:
    """Refuse data whose variation would be lost before it is standardised."""
    if (name := source.rounded_part()) is not None:
        raise ValueError(
            f"{name} varies too little for its size to be held in {source.placement.dtype}. Call .double() on the "
            "model, or subtract the offset."
        )


def _as_latents(function: Callable[[Inputs], Tensor], likelihood: Likelihood, x: Inputs) -> tuple[Tensor, int | None]:
    outputs = function(x)
    if classes := class_batch(likelihood):
        if classes != outputs.shape[:1]:
            raise ValueError(f"The likelihood has {classes[0]} classes, but the network has {len(outputs)} outputs.")
        return outputs, None
    return (outputs.mT, len(outputs)) if len(outputs) > 1 or response_of(likelihood).num_outputs else (outputs[0], None)
