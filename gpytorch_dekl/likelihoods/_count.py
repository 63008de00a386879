"""Counts, under a log link."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from torch import Tensor, nn
from torch.distributions import Distribution, NegativeBinomial, Poisson, constraints

from .._utils.checks import check_positive, check_shape
from ._numerics import exp_then_linear, finite_exp, normal_quadrature

# From the start that is used, Newton's method finds the mode of one row's posterior to rounding within this many steps.
_NEWTON_STEPS = 12
# The log of α moves this many times as fast as its parameter, so that it keeps up with a mean that is still improving.
_DISPERSION_SPEED = 10.0


class CountLikelihood(Likelihood):
    r"""Counts whose log mean is the latent function: negative binomial, or Poisson.

    .. math:: \mathbb{E}[y \mid f] = \mu = e^f, \qquad \mathrm{Var}[y \mid f] = \mu + \alpha \mu^2

    Pass the counts as they are, never standardised.

    Args:
        dispersion: Where the learned α starts. It starts large, because an untrained model's errors are: a small α
            would begin with gradients so steep that Adam takes thousands of steps to forget them. ``None`` is a
            Poisson distribution, which has α = 0. Real counts nearly always vary more than that allows.
        batch_shape: Holds one α per entry.

    Shape:
        - Input: a ``MultivariateNormal`` with mean ``(..., N)``, or function values of that shape.
        - Targets: ``(..., N)``.

    Example:
        >>> model, likelihood = DEKL(MLPEnsemble(8)), CountLikelihood()
        >>> likelihood(model(torch.randn(100, 8))).sample((500,)).shape
        torch.Size([500, 100])
    """

    raw_dispersion: Tensor | None

    def __init__(self, *, dispersion: float | None = 10.0, batch_shape: Sequence[int] | None = None) -> None:
        super().__init__()
        shape = (*check_shape("batch_shape", batch_shape), 1)
        self.raw_dispersion = None
        if dispersion is not None:
            start = math.log(check_positive("dispersion", dispersion, 1).item())
            self.raw_dispersion = nn.Parameter(torch.full(shape, start / _DISPERSION_SPEED))

    @property
    def _log_dispersion(self) -> Tensor | None:
        return None if self.raw_dispersion is None else _DISPERSION_SPEED * self.raw_dispersion

    @property
    def dispersion(self) -> Tensor | None:
        """α, ``(*batch_shape, 1)``, or ``None`` for a Poisson distribution."""
        return None if self._log_dispersion is None else self._log_dispersion.exp()

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Distribution:
        """Return p(y | f)."""
        if self._log_dispersion is None:
            return Poisson(finite_exp(function_samples))
        log_dispersion = self._log_dispersion.to(function_samples.dtype)
        return NegativeBinomial((-log_dispersion).exp(), logits=function_samples + log_dispersion)

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Return each row's expectation of log p(y | f): in closed form for a Poisson, and else by quadrature."""
        return expected_log_count(self, observations, function_dist.mean, function_dist.variance)

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kwargs: Any) -> Distribution:
        """Return each row's own distribution of y, with ``mean``, ``variance``, ``log_prob`` and ``sample``."""
        return _Counts(self, function_dist.mean, function_dist.variance)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Return log p(y) for each row."""
        return self.marginal(function_dist).log_prob(observations)


def expected_log_count(likelihood: CountLikelihood, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Return the expected log density of counts ``(..., N)``."""
    if likelihood._log_dispersion is None:  # The log density is linear in f and in exp f.
        return log_count_density(likelihood, y, mean + 0.5 * variance) - 0.5 * variance * y
    nodes, weights = normal_quadrature(mean)
    stddev = variance.clamp_min(torch.finfo(variance.dtype).tiny).sqrt()
    values = mean + stddev * _in_front(nodes, mean, y, likelihood._log_dispersion)
    return log_count_density(likelihood, y, values).movedim(0, -1) @ weights


def count_derivatives(likelihood: CountLikelihood, y: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slope of log p(y | f) in f, and its negative curvature."""
    rate = finite_exp(f)
    dispersion = 0.0 if likelihood.dispersion is None else likelihood.dispersion
    damping = 1 / (1 + dispersion * rate)
    return (y - rate) * damping, rate * damping * (1 + dispersion * y) * damping


def log_count_density(likelihood: CountLikelihood, y: Tensor, f: Tensor) -> Tensor:
    """Return log p(y | f), by way of float64: for large counts its terms are far larger than their sum."""
    count = y.double()
    if likelihood._log_dispersion is None:
        return (count * f - exp_then_linear(f.double()) - (count + 1).lgamma()).to(f.dtype)
    log_dispersion = likelihood._log_dispersion.double()
    size, logits = (-log_dispersion).exp(), f + log_dispersion
    normaliser = (count + size).lgamma() - size.lgamma() - (count + 1).lgamma()
    return (normaliser + count * logits + (count + size) * nn.functional.logsigmoid(-logits)).to(f.dtype)


def _in_front(nodes: Tensor, *others: Tensor | None) -> Tensor:
    return nodes.view(-1, *[1] * max(other.dim() for other in others if other is not None))


class _Counts(Distribution):
    """Independent counts whose log means are Gaussian."""

    support = constraints.nonnegative_integer

    def __init__(self, likelihood: CountLikelihood, mean: Tensor, variance: Tensor) -> None:
        self._likelihood = likelihood
        self._dispersion = torch.zeros_like(mean) if likelihood.dispersion is None else likelihood.dispersion
        self._mean, self._variance, _ = torch.broadcast_tensors(mean, variance, self._dispersion)
        super().__init__(self._mean.shape, validate_args=False)

    def __repr__(self) -> str:
        return f"Counts(mean: {self.batch_shape})"

    @property
    def mean(self) -> Tensor:
        return finite_exp(self._mean + 0.5 * self._variance)

    @property
    def variance(self) -> Tensor:
        spread = self._variance.expm1()
        return self.mean + self.mean.square() * (spread + self._dispersion * (1 + spread))

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        noise = self._mean.new_empty(*sample_shape, *self.batch_shape).normal_()
        return self._likelihood.forward(self._mean + self._variance.sqrt() * noise).sample()

    def log_prob(self, value: Tensor) -> Tensor:
        """Integrate round each row's posterior of f. A large count is far narrower in f than fixed nodes are apart."""
        mean, variance, y = self._mean.double(), self._variance.double(), value.double()
        with torch.no_grad():
            # A Gaussian stand-in for the count, at log y with the variance 1 / y + α.
            noise = 1 / (y + 0.5) + self._dispersion
            mode = mean + variance / (variance + noise) * ((y + 0.5).log() - mean)
            for _ in range(_NEWTON_STEPS):
                slope, curvature = count_derivatives(self._likelihood, y, mode)
                precision = curvature + 1 / variance
                mode = mode + ((slope - (mode - mean) / variance) / precision).clamp(-1, 1)
        nodes, weights = (_in_front(part, mode) for part in normal_quadrature(mode))
        f = mode + precision.rsqrt() * nodes
        log_ratio = 0.5 * (nodes.square() - (f - mean).square() / variance - (variance * precision).log())
        return (log_count_density(self._likelihood, y, f) + log_ratio + weights.log()).logsumexp(0).to(self._mean.dtype)
