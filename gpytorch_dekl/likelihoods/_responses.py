"""All that the library knows of each likelihood, in one table.

Latent values are laid out as a model's mean is: ``(..., N)``, or with several outputs ``(..., N, T)``. A density is one
number for each row.
"""

import math

import torch
from gpytorch import likelihoods
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from .._gpytorch.distributions import join_outputs
from ._categorical import CategoricalLikelihood, expected_log_softmax, moderated_logits
from ._count import CountLikelihood, expected_log_count
from ._heteroscedastic import HeteroscedasticGaussianLikelihood
from ._noise import constant_noise
from ._numerics import finite_exp


class Response:
    """How targets depend on the latent function. This base serves any likelihood, through its own methods.

    Attributes:
        is_real: Whether the targets are measurements, which may have any units.
        is_discrete: Whether they are labels or counts.
        is_gaussian: Whether they are the latent values plus Gaussian noise that does not depend on those.
        has_constant_noise: Whether that noise is also the same in every row.
        has_temperature: Whether it makes sense to scale the latent values.
        bare_class: The class, without subclasses, whose :meth:`expected_log_density` builds no distribution.
    """

    is_real = is_discrete = is_gaussian = has_constant_noise = has_temperature = False
    bare_class: type | None = None

    def __init__(self, likelihood: likelihoods.Likelihood) -> None:
        self.likelihood = likelihood

    @property
    def num_outputs(self) -> int | None:
        """The model's ``num_outputs``."""
        return None

    @property
    def num_targets(self) -> int | None:
        """T if the targets are ``(..., N, T)``, and ``None`` if they are ``(..., N)``."""
        return None

    def check(self, y: Tensor) -> None:
        """Refuse targets that have no density."""

    def as_numbers(self, y: Tensor) -> Tensor:
        """Turn N rows of targets into ``(N, K)`` values that are about as smooth in x as the latent function is."""
        return y.reshape(len(y), -1)

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        """Return log p(y | f)."""
        return self.likelihood.forward(f.double()).log_prob(y.double())

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the expectation of log p(y | f), for independent Gaussian f."""
        return self.likelihood.expected_log_prob(y, self._latent(mean, variance))

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return log p(y) as the likelihood predicts it, for independent Gaussian f."""
        by_quadrature = self.likelihood.log_marginal(y, self._latent(mean, variance))
        # GPyTorch's quadrature underflows on outliers. The expected log density is a finite lower bound.
        return torch.maximum(by_quadrature, self.expected_log_density(y, mean, variance))

    @torch.enable_grad()
    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        """Return the negative second derivative of log p(y | f) in each latent value, or 0 if that is more."""
        f = f.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.log_density(y, f).sum(), f, create_graph=True)
        return torch.autograd.grad(-slope.sum(), f)[0].clamp_min(0)

    def _latent(self, mean: Tensor, variance: Tensor) -> MultivariateNormal:
        if self.num_outputs is None:
            return MultivariateNormal(mean, DiagLinearOperator(variance))
        return join_outputs(MultivariateNormal(mean.mT, DiagLinearOperator(variance.mT)))

    def _require(self, valid: Tensor, wanted: str, y: Tensor) -> None:
        if not valid.all():
            value, row = y[~valid][0].item(), (~valid).nonzero()[0, -1].item()
            raise ValueError(f"{type(self.likelihood).__name__} takes {wanted}, but y holds {value:g} at row {row}.")


class _Real(Response):
    is_real = True


class _NoiseByRow(_Real):
    """Its densities need each row's noise or task, so only the likelihood itself can give them."""

    is_gaussian = True


class _Gaussian(_Real):
    is_gaussian = has_constant_noise = True
    bare_class: type | None = likelihoods.GaussianLikelihood

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        return self._log_normal((y - f).square(), self._noise())

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._log_normal((y - mean).square() + variance, self._noise())

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._log_normal((y - mean).square(), self._noise() + variance)

    def _noise(self) -> Tensor:
        return self.likelihood.noise

    def _log_normal(self, squared_error: Tensor, noise: Tensor) -> Tensor:
        return -0.5 * (squared_error / noise + (2 * math.pi * noise).log())


class _MultitaskGaussian(_Gaussian):
    bare_class = None

    @property
    def num_outputs(self) -> int:
        return self.likelihood.num_tasks

    num_targets = num_outputs

    def _noise(self) -> Tensor:
        return constant_noise(self.likelihood, self.num_outputs)

    def _log_normal(self, squared_error: Tensor, noise: Tensor) -> Tensor:
        return super()._log_normal(squared_error, noise).sum(-1)


class _Heteroscedastic(_Real):
    bare_class = HeteroscedasticGaussianLikelihood
    num_outputs = 2

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.likelihood._expected_log_prob(y, *mean.mT.unbind(-2), *variance.mT.unbind(-2), 0.0)

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.likelihood.log_marginal(y, self._latent(mean, variance))

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        """Its expectation over y: the curvature at one y is not definite."""
        precision = finite_exp(-f[..., 1])
        return torch.stack([precision, torch.full_like(precision, 0.5)], dim=-1)


class _Proportions(Response):
    def check(self, y: Tensor) -> None:
        self._require((y > 0) & (y < 1), "values strictly between 0 and 1", y)


class _Counts(Response):
    is_discrete = True

    def check(self, y: Tensor) -> None:
        self._require(y == y.round().clamp_min(0), "counts, which must not be standardised", y)

    def as_numbers(self, y: Tensor) -> Tensor:
        return y.log1p().unsqueeze(-1)


class _LogLinkCounts(_Counts):
    bare_class = CountLikelihood

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return expected_log_count(self.likelihood, y, mean, variance)


class _Probit(Response):
    """In logarithms, where ``BernoulliLikelihood``'s own probabilities would round to 1."""

    is_discrete = has_temperature = True

    def check(self, y: Tensor) -> None:
        self._require((y == 0) | (y == 1), "the labels 0 and 1", y)

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        return torch.special.log_ndtr((2 * y - 1) * f.double())

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.log_density(y, mean * (1 + variance).rsqrt())


class _Softmax(Response):
    """Its densities take the logits, which come after a ``SoftmaxLikelihood``'s mixing weights."""

    is_discrete = has_temperature = True
    bare_class = CategoricalLikelihood

    @property
    def num_outputs(self) -> int:
        return getattr(self.likelihood, "num_features", self.likelihood.num_classes)

    def check(self, y: Tensor) -> None:
        last = self.likelihood.num_classes - 1
        self._require(y == y.round().clamp(0, last), f"the labels 0 to {last}", y)

    def as_numbers(self, y: Tensor) -> Tensor:
        return one_hot(y.long(), self.likelihood.num_classes).to(y.dtype)

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        labels = y.long().expand(f.shape[:-1])
        return -cross_entropy(f.flatten(0, -2), labels.flatten(), reduction="none").view(labels.shape)

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return expected_log_softmax(y, mean.mT, variance.mT)

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.log_density(y, moderated_logits(mean, variance, getattr(self.likelihood, "log_base", None)))

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        probabilities = f.softmax(-1)
        return probabilities * (1 - probabilities)


_RESPONSES: dict[type, type[Response]] = {
    likelihoods.GaussianLikelihood: _Gaussian,
    likelihoods.MultitaskGaussianLikelihood: _MultitaskGaussian,
    HeteroscedasticGaussianLikelihood: _Heteroscedastic,
    CategoricalLikelihood: _Softmax,
    likelihoods.SoftmaxLikelihood: _Softmax,
    likelihoods.BernoulliLikelihood: _Probit,
    CountLikelihood: _LogLinkCounts,
    likelihoods.PoissonLikelihood: _Counts,
    likelihoods.NegativeBinomialLikelihood: _Counts,
    likelihoods.FixedNoiseGaussianLikelihood: _NoiseByRow,
    likelihoods.HadamardGaussianLikelihood: _NoiseByRow,
    likelihoods.LaplaceLikelihood: _Real,
    likelihoods.StudentTLikelihood: _Real,
    likelihoods.BetaLikelihood: _Proportions,
}


def response_of(likelihood: likelihoods.Likelihood) -> Response:
    """Return a likelihood's row of the table. It reads the likelihood's present parameters."""
    for kind, response in _RESPONSES.items():
        if isinstance(likelihood, kind):
            return response(likelihood)
    return Response(likelihood)
