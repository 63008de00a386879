"""A likelihood whose latent function and parameters are seen in standard units, whatever those of the targets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.likelihoods import Likelihood
from torch import Tensor
from torch.distributions import Normal

from ._noise import NOISE_PARAMETERS, least_to_shape
from ._responses import Response

# Of the targets' variance. From less, the first fit of a heavy-tailed likelihood would take most rows for outliers.
_FIRST_NOISE = 0.25


class InUnits(Response):
    """The response of ``center + unit·f``, which are float64 and ``(T,)``."""

    def __init__(self, inner: Response, center: Tensor, unit: Tensor) -> None:
        super().__init__(inner.likelihood)
        self.inner, self.center, self.unit = inner, center, unit
        self.is_discrete, self.bias_stddev = inner.is_discrete, inner.bias_stddev

    def as_numbers(self, y: Tensor) -> Tensor:
        """Return them in standard units."""
        numbers = self.inner.as_numbers(y)
        return (numbers - self.center[: numbers.size(-1)]) / self.unit[: numbers.size(-1)]

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        """See :class:`Response`."""
        return self.inner.log_density(y, self._own(f))

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """See :class:`Response`."""
        return self.inner.expected_log_density(y, self._own(mean), self.unit.square() * variance)

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """See :class:`Response`."""
        return self.inner.log_marginal(y, self._own(mean), self.unit.square() * variance)

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        """See :class:`Response`."""
        return self.unit.square() * self.inner.curvature(y, self._own(f))

    def sample(self, y: Tensor, f: Tensor) -> Tensor:
        """See :class:`Response`."""
        return self.inner.sample(y, self._own(f))

    def _own(self, f: Tensor) -> Tensor:
        return self.center + self.unit * f


class OfNumberedRows(Likelihood):
    """Lets a variational objective train under any response. Its observations are row numbers in the targets ``y``."""

    def __init__(self, response: Response, y: Tensor) -> None:
        super().__init__()
        self.response, self.y, self.inner = response, y, response.likelihood

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Normal:
        """Return a distribution that shows only the shape: one density for all of a row's latent values."""
        return Normal(function_samples[..., 0], 1)

    def expected_log_prob(self, observations: Tensor, function_dist: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Return the response's expected log density."""
        return self.response.expected_log_density(
            self.y[observations.long()], function_dist.mean, function_dist.variance
        )


@contextmanager
def in_units(response: Response, center: Tensor, unit: Tensor) -> Iterator[InUnits]:
    """Meanwhile the likelihood is in float64, and each scale among its parameters moves by ratios."""
    scales = []
    for owner in list(response.likelihood.double().modules()):
        for name, raw in owner.named_parameters(recurse=False):
            own = getattr(owner, f"{name}_constraint", None)
            if raw.requires_grad and own is not None and own.upper_bound.isinf().all():
                start = own.transform(raw.detach()) - own.lower_bound
                if name in NOISE_PARAMETERS and response.is_real:  # A stock floor would be in the targets' own units.
                    start, own = _FIRST_NOISE * least_to_shape(unit.square(), raw.shape), Positive().to(raw)
                start = torch.full_like(start, response.first_scale) if response.first_scale else start
                scales.append((owner, name, own))
                _constrain(owner, name, _Ratio(own.lower_bound, start), torch.zeros_like(raw))
    yield InUnits(response, center, unit)
    for owner, name, own in scales:
        value = getattr(owner, f"{name}_constraint").transform(getattr(owner, name).detach())
        _constrain(owner, name, own, own.inverse_transform(value))


class _Ratio(Positive):
    def __init__(self, floor: Tensor, start: Tensor) -> None:
        super().__init__()
        self.floor, self.start = floor, start

    def transform(self, tensor: Tensor) -> Tensor:
        return self.floor + self.start * (2 * tensor).exp()


def _constrain(owner: Any, name: str, constraint: Interval, raw: Tensor) -> None:
    getattr(owner, name).data.copy_(raw)
    owner.register_constraint(name, constraint)
