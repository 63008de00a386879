"""A one-dimensional likelihood that applies to each of T outputs, such as several yes/no labels a row.

    p(y | f) = Π p(yₜ | fₜ),    over the targets that are not NaN

The outputs share the likelihood's parameters.
"""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from ._responses import Response


def response_to(response: Response, latents: Tensor, num_outputs: int | None) -> tuple[Response, int | None]:
    """Match a likelihood to a model's latent values ``(..., N, [L])``. Also return T, if the targets are ``(N, T)``."""
    likelihood, wanted = response.likelihood, response.num_outputs
    if num_outputs == wanted:
        return response, wanted if response.is_gaussian else None
    if wanted is None and not response.is_gaussian:
        # It either makes one density of each row of latent values, or one of each value.
        conditional = likelihood(latents[..., :1, :])
        if len(conditional.batch_shape) == latents.dim() - 1:
            return response, next(iter(conditional.event_shape), None)
        is_batched = any(parameter.dim() > 1 for parameter in likelihood.parameters())
        if conditional.batch_shape == latents[..., :1, :].shape and not is_batched:
            return EachOutput(response, latents.size(-1)), num_outputs
    remedy = (
        "Several outputs with Gaussian noise need MultitaskGaussianLikelihood, and other likelihoods no batch_shape."
        if wanted is None
        else f"Build the model with num_outputs={wanted}."
    )
    raise ValueError(
        f"This {type(likelihood).__name__} takes num_outputs={wanted}, but the model has num_outputs={num_outputs}. "
        f"{remedy}"
    )


def without_nan(y: Tensor) -> Tensor:
    """Put the largest target in place of the missing ones, as a distribution refuses any outside its support."""
    return y.where(~y.isnan(), y.nan_to_num(-torch.inf).max().nan_to_num(neginf=0))


class EachOutput(Response):
    """The response of a ``single`` output, for T. Targets, latent values and densities are all ``(N, T)``."""

    is_elementwise = True

    def __init__(self, single: Response, num_outputs: int) -> None:
        super().__init__(single.likelihood)
        self.single, self._num_outputs = single, num_outputs
        self.is_real, self.is_discrete = single.is_real, single.is_discrete
        self.has_temperature, self.has_stock_units = single.has_temperature, single.has_stock_units
        self.first_parameters, self.parameter_unit = single.first_parameters, single.parameter_unit
        self.bias_stddev, self.has_exact_marginal = single.bias_stddev, single.has_exact_marginal

    @property
    def num_outputs(self) -> int:
        """T."""
        return self._num_outputs

    def check(self, y: Tensor) -> None:
        """See :class:`Response`."""
        for column in y.unbind(-1):
            self.single.check(column)

    def as_numbers(self, y: Tensor, offset: Tensor) -> Tensor:
        """See :class:`Response`."""
        numbers = y.clone()
        for output, is_known in enumerate(~y.isnan().mT):
            if is_known.any():
                own = (part[is_known, output, None] for part in (y, offset))
                numbers[is_known, output] = self.single.as_numbers(*own)[:, 0]
        return numbers

    def units(self, y: Tensor, offset: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """See :class:`Response`."""
        center, spread = map(torch.cat, zip(*_by_output(self.single.units, y, offset, weight), strict=True))
        return center, spread

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        """See :class:`Response`."""
        return _by_target(self.single.log_density, y, f)

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """See :class:`Response`."""
        return _by_target(self.single.log_marginal, y, mean, variance)

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        """See :class:`Response`."""
        return _by_target(self.single.curvature, y, f)

    def sample(self, y: Tensor, f: Tensor) -> Tensor:
        """See :class:`Response`."""
        return _by_target(self.single.sample, y, f).masked_fill(y.isnan(), torch.nan)

    def mean_less_mode(self, y: Tensor, f: Tensor, variance: Tensor) -> Tensor:
        """See :class:`Response`."""
        return torch.cat(_by_output(self.single.mean_less_mode, y, f, variance))

    def remote_weight(self, labels: Tensor) -> Tensor:
        """See :class:`Response`."""
        return self.single.remote_weight(labels)


def _by_target(method: Callable[..., Tensor], y: Tensor, *latents: Tensor) -> Tensor:
    """Call a single output's method as if each target were a row. A missing one gives 0."""
    latents = torch.broadcast_tensors(*latents)
    values = method(without_nan(y).reshape(-1, 1), *(part.flatten(-2).unsqueeze(-1) for part in latents))
    return values.reshape(latents[0].shape).masked_fill(y.isnan(), 0)


def _by_output(method: Callable[..., Any], y: Tensor, *others: Tensor) -> list[Any]:
    """Call a single output's method for each output, on the rows that have its target."""
    return [
        method(*(part.expand_as(y)[is_known, output, None] for part in (y, *others)))
        for output, is_known in enumerate(~y.isnan().mT)
    ]


class SummedOverOutputs(Likelihood):
    """Gives one density for each row, as GPyTorch's objectives expect of a likelihood of several outputs."""

    def __init__(self, likelihood: Likelihood) -> None:
        super().__init__()
        self.likelihood = likelihood

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Return p(y | f) of each target."""
        return self.likelihood.forward(function_samples, *args, **kwargs)

    def expected_log_prob(self, observations: Tensor, latent: MultivariateNormal, *args: Any, **kwargs: Any) -> Tensor:
        """Sum the likelihood's own over the known targets."""
        terms = self.likelihood.expected_log_prob(without_nan(observations), latent, *args, **kwargs)
        return terms.masked_fill(observations.isnan(), 0).sum(-1)

    def log_marginal(self, observations: Tensor, latent: MultivariateNormal, *args: Any, **kwargs: Any) -> Tensor:
        """Sum the likelihood's own over the known targets."""
        terms = self.likelihood.log_marginal(without_nan(observations), latent, *args, **kwargs)
        return terms.masked_fill(observations.isnan(), 0).sum(-1)
