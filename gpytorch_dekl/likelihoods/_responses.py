"""All that the library knows of each likelihood, in one table.

Latent values are laid out as a model's mean is: ``(..., N)``, or with several outputs ``(..., N, T)``. A density is one
number for each row. Targets are ``(N,)``, or ``(N, K)`` as :meth:`Response.pack` gives them.
"""

import math

import torch
from gpytorch import likelihoods
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot, pad

from .._gpytorch.distributions import FeatureNormal, join_outputs
from .._utils.random import seeded
from .._utils.rows import Rows
from .._utils.scales import moments
from ._categorical import CategoricalLikelihood, expected_log_softmax, moderated_logits
from ._count import CountLikelihood, expected_log_count
from ._heteroscedastic import HeteroscedasticGaussianLikelihood
from ._noise import constant_noise
from ._numerics import finite_exp

# Their mean square is within a third for each row, and the rows' errors cancel.
_NUM_DRAWS = 16
# This part at each end is drawn in, where targets only stand in for the latent function.
_TAIL = 0.02


class Response:
    """How targets depend on the latent function. This base serves any likelihood, through its own methods.

    Attributes:
        is_real: Whether the targets are measurements, which may have any units.
        is_discrete: Whether they are labels or counts.
        is_gaussian: Whether they are the latent values plus Gaussian noise that does not depend on those.
        has_constant_noise: Whether that noise is also the same in every row.
        has_known_noise: Whether each target comes with its noise variance.
        has_temperature: Whether it makes sense to scale the latent values.
        has_stock_units: Whether logits or log rates are the latent values, which are of one size in any data.
        bias_stddev: The prior deviation of a calibration's shift of each latent function, in standard units.
        first_scale: Where a fit of its positive parameters starts, if their own start would trap it.
        bare_class: The class, without subclasses, whose :meth:`expected_log_density` builds no distribution.
    """

    is_real = is_discrete = is_gaussian = False
    has_constant_noise = has_known_noise = has_temperature = has_stock_units = False
    bias_stddev: tuple[float, ...] = (0.2,)
    first_scale: float | None = None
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

    def pack(self, rows: Rows) -> Tensor:
        """Return all that the density of a row needs, ``(N, K)``."""
        return rows.y.movedim(rows.row_dim, 0).reshape(rows.num_rows, -1)

    def as_numbers(self, y: Tensor) -> Tensor:
        """Turn N rows of targets into ``(N, K)`` values that are about as smooth in x as the latent function is."""
        return y.reshape(len(y), -1)

    def units(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centre and the unit ``(T,)`` of the latent functions. Those of an unknown link are 0 and 1."""
        zeros = numbers.new_zeros(self.num_outputs or 1, dtype=torch.float64)
        return zeros, zeros + 1

    def sample(self, y: Tensor, f: Tensor) -> Tensor:
        """Draw targets in place of these."""
        return self.likelihood.forward(f.double()).sample().to(y)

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
        """Return the Fisher information in each latent value: the mean square of the slope, over drawn targets.

        Unlike a second derivative, it is positive at an outlier, and for a density that has a corner.
        """
        f = f.detach().expand(_NUM_DRAWS, *f.shape).clone().requires_grad_()
        with seeded(0, f.device):
            drawn = self.sample(y, f.detach())
        return torch.autograd.grad(self.log_density(drawn, f).sum(), f)[0].square().mean(0)

    def _latent(self, mean: Tensor, variance: Tensor) -> MultivariateNormal:
        if self.num_outputs is None:
            return FeatureNormal(mean, DiagLinearOperator(variance))
        return join_outputs(FeatureNormal(mean.mT, DiagLinearOperator(variance.mT)))

    def _require(self, valid: Tensor, wanted: str, y: Tensor) -> None:
        if not (valid := valid | y.isnan()).all():
            value, row = y[~valid][0].item(), (~valid).nonzero()[0, -1].item()
            raise ValueError(f"{type(self.likelihood).__name__} takes {wanted}, but y holds {value:g} at row {row}.")


class _Located(Response):
    """Its ``as_numbers`` are on the scale of the latent function."""

    def units(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        return moments(numbers.double())


class _Canonical(Response):
    """Its log density is concave, so the curvature needs no draws."""

    is_discrete = has_stock_units = True

    @torch.enable_grad()
    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        f = f.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.log_density(y, f).sum(), f, create_graph=True)
        return torch.autograd.grad(-slope.sum(), f)[0].clamp_min(0)


class _Real(_Located):
    is_real = True


class _HeavyTailed(_Real):
    def as_numbers(self, y: Tensor) -> Tensor:
        return y.clamp(*y.quantile(y.new_tensor([_TAIL, 1 - _TAIL]))).reshape(len(y), -1)


class _NoiseByTask(_Real):
    """Its densities need each row's task, so only the likelihood itself can give them."""

    is_gaussian = True


class _Normal(_Real):
    """Independent Gaussian noise. A missing target has no density."""

    is_gaussian = True

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        return self.log_marginal(y, f, 0 * f.detach())

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        values, noise = self._values_and_noise(y)
        return self._total(values, ((values.nan_to_num() - mean).square() + variance) / noise, noise)

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        values, noise = self._values_and_noise(y)
        return self._total(values, (values.nan_to_num() - mean).square() / (noise + variance), noise + variance)

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        values, noise = self._values_and_noise(y)
        return ~values.isnan() / noise.detach()

    def sample(self, y: Tensor, f: Tensor) -> Tensor:
        values, noise = self._values_and_noise(y)
        drawn = (0 * values + torch.normal(f, noise.detach().sqrt().expand_as(f))).reshape(len(y), -1)
        return torch.cat([drawn.to(y), y[:, drawn.size(-1) :]], dim=-1)

    def _values_and_noise(self, y: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _total(self, values: Tensor, squares: Tensor, variance: Tensor) -> Tensor:
        terms = -0.5 * (squares + (2 * math.pi * variance).log()) * ~values.isnan()
        return terms.sum(-1) if self._has_several else terms

    @property
    def _has_several(self) -> bool:
        return True


class _KnownNoise(_Normal):
    """Its targets are packed with their noise variances. Those of a Dirichlet likelihood are one for each class."""

    has_known_noise = True

    def pack(self, rows: Rows) -> Tensor:
        assert rows.noise is not None
        parts = rows.y, rows.noise.to(rows.y).expand_as(rows.y)
        return torch.cat([part.reshape(-1, rows.num_rows).mT for part in parts], dim=-1)

    def as_numbers(self, y: Tensor) -> Tensor:
        return y.chunk(2, dim=-1)[0]

    def _values_and_noise(self, y: Tensor) -> tuple[Tensor, Tensor]:
        values, noise = (part.squeeze(-1) for part in y.chunk(2, dim=-1))
        return values, noise + torch.as_tensor(self.likelihood.second_noise).squeeze()

    @property
    def _has_several(self) -> bool:
        return isinstance(self.likelihood, likelihoods.DirichletClassificationLikelihood)


class _Gaussian(_Real):
    is_gaussian = has_constant_noise = True
    bare_class: type | None = likelihoods.GaussianLikelihood

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        return self._log_normal((y - f).square(), self.likelihood.noise)

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._log_normal((y - mean).square() + variance, self.likelihood.noise)

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._log_normal((y - mean).square(), self.likelihood.noise + variance)

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        return self.likelihood.noise.detach().reciprocal().expand_as(f)

    def _log_normal(self, squared_error: Tensor, noise: Tensor) -> Tensor:
        return -0.5 * (squared_error / noise + (2 * math.pi * noise).log())


class _MultitaskGaussian(_Normal):
    has_constant_noise = True

    @property
    def num_outputs(self) -> int:
        return self.likelihood.num_tasks

    num_targets = num_outputs

    def _values_and_noise(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return y, constant_noise(self.likelihood, self.num_outputs)


class _Heteroscedastic(_Real):
    bare_class = HeteroscedasticGaussianLikelihood
    num_outputs = 2
    bias_stddev = (0.2, 2.0)  # A network that has overfitted understates its noise by a large factor.

    def units(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        center, scale = super().units(numbers)
        return torch.cat([center, 2 * scale.log()]), pad(scale, (0, 1), value=1)

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.likelihood._expected_log_prob(y, *mean.mT.unbind(-2), *variance.mT.unbind(-2), 0.0)

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.likelihood.log_marginal(y, self._latent(mean, variance))

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        """Its expectation over y: the curvature at one y is not definite."""
        precision = finite_exp(-f[..., 1])
        return torch.stack([precision, torch.full_like(precision, 0.5)], dim=-1)


class _Proportions(_Located):
    first_scale = 30.0  # Under a low concentration, the best latent values are infinite.

    def as_numbers(self, y: Tensor) -> Tensor:
        return y.logit(_TAIL).unsqueeze(-1)

    def check(self, y: Tensor) -> None:
        self._require((y > 0) & (y < 1), "values strictly between 0 and 1", y)


class _Counts(Response):
    is_discrete = True

    def check(self, y: Tensor) -> None:
        self._require(y == y.round().clamp_min(0), "counts, which must not be standardised", y)


class _SoftplusCounts(_Counts):
    def units(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        center, scale = moments(numbers.double())
        return center, scale.clamp_min(1)


class _LogLinkCounts(_Counts, _Canonical):
    bare_class = CountLikelihood

    def as_numbers(self, y: Tensor) -> Tensor:
        return y.log1p().unsqueeze(-1)

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return expected_log_count(self.likelihood, y, mean, variance)


class _Probit(_Canonical):
    """In logarithms, where ``BernoulliLikelihood``'s own probabilities would round to 1."""

    has_temperature = True

    def check(self, y: Tensor) -> None:
        self._require((y == 0) | (y == 1), "the labels 0 and 1", y)

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        return torch.special.log_ndtr((2 * y - 1) * f.double())

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.log_density(y, mean * (1 + variance).rsqrt())


class _Softmax(_Canonical):
    """Its densities take the logits, which come after a ``SoftmaxLikelihood``'s mixing weights."""

    has_temperature = True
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
    likelihoods.PoissonLikelihood: _SoftplusCounts,
    likelihoods.NegativeBinomialLikelihood: _SoftplusCounts,
    likelihoods.FixedNoiseGaussianLikelihood: _KnownNoise,
    likelihoods.HadamardGaussianLikelihood: _NoiseByTask,
    likelihoods.LaplaceLikelihood: _HeavyTailed,
    likelihoods.StudentTLikelihood: _HeavyTailed,
    likelihoods.BetaLikelihood: _Proportions,
}


def response_of(likelihood: likelihoods.Likelihood) -> Response:
    """Return a likelihood's row of the table. It reads the likelihood's present parameters."""
    for kind, response in _RESPONSES.items():
        if isinstance(likelihood, kind):
            return response(likelihood)
    return Response(likelihood)
