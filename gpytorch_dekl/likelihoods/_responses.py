"""What inference needs of a likelihood: its density p(y | f), and what follows from that.

:class:`Response` serves any likelihood through its own ``forward``. Its subclasses are closed forms, for the
likelihoods whose ``forward`` is a stock one.

Latent values f are ``(..., N, L)``. Targets are ``(N, P)``, as :meth:`Response.pack` gives them. Densities are
``(..., N, K)``: one for each latent function if each has a target of its own, and else one for the row.
"""

import math
from functools import cache, partial

import torch
from gpytorch import likelihoods
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid, one_hot, pad

from .._data.rows import Rows
from .._gpytorch.parameters import FreeParameters
from .._utils.minimize import minimize
from .._utils.random import seeded
from .._utils.scales import moments, normal_scores
from ._categorical import PROBIT_SLOPE, CategoricalLikelihood, expected_log_softmax, moderated_logits
from ._count import CountLikelihood, count_derivatives, expected_log_count, log_count_density
from ._heteroscedastic import HeteroscedasticGaussianLikelihood
from ._logistic import LogisticLikelihood, moderated_logit
from ._noise import constant_noise
from ._numerics import finite_exp

# Targets that are drawn for the Fisher information. It is then within a third for each row, and the errors cancel.
_NUM_DRAWS = 16
# Quantiles of a Gaussian f that a density is averaged over. They resolve a noise of a twentieth of f's deviation.
_NUM_NODES = 48
# A prior deviation that allows any logit or log count, and keeps that of a class without rows finite.
_WIDEST_LATENT = 10.0


class Response:
    """How targets depend on the latent functions.

    Attributes:
        is_real: Whether the targets are measurements, which may have any units.
        is_discrete: Whether they are labels or counts.
        is_gaussian: Whether they are the latent values plus Gaussian noise that does not depend on those.
        has_temperature: Whether they are labels, whose latent values it makes sense to scale.
        is_categorical: Whether they are one label a row.
        is_elementwise: Whether each latent function has a target of its own, which may be missing.
        has_exact_marginal: Whether the likelihood's ``marginal`` is a closed form of the distribution of y.
        has_stock_units: Whether logits or log rates are the latent values, which are of one size in any data.
        first_parameters: Where a fit of the likelihood's parameters starts, if their own values could trap it.
        parameter_unit: The change in one of them that is about as large as a factor of e in a variance.
        bias_stddev: The prior deviation of a calibration's shift of each latent function.
        bare_class: The class, without subclasses, that has :meth:`expected_log_density`.
    """

    is_real = is_discrete = is_gaussian = has_temperature = has_stock_units = False
    is_categorical = is_elementwise = has_exact_marginal = False
    first_parameters: float | None = None
    parameter_unit = 1.0
    bias_stddev: tuple[float, ...] = (0.0,)
    bare_class: type | None = None

    def __init__(self, likelihood: likelihoods.Likelihood) -> None:
        self.likelihood = likelihood
        self.has_known_noise = isinstance(likelihood, likelihoods.FixedNoiseGaussianLikelihood)

    @property
    def has_constant_noise(self) -> bool:
        """Whether the noise is Gaussian, and the same in every row."""
        return False

    @property
    def num_outputs(self) -> int | None:
        """The model's ``num_outputs``."""
        return None

    def check(self, y: Tensor) -> None:
        """Refuse targets that have no density."""

    def pack(self, rows: Rows) -> Tensor:
        """Return all that the density of a row needs: its targets, followed by any known noise variances."""
        parts = [rows.y] if rows.noise is None else [rows.y, rows.noise.to(rows.y).expand_as(rows.y)]
        y = torch.cat([part.movedim(rows.row_dim, 0).reshape(rows.num_rows, -1) for part in parts], dim=-1)
        is_missing = self.targets(y).isnan()
        if not self.is_elementwise and (is_missing.any(-1) != is_missing.all(-1)).any():
            raise ValueError(
                f"{type(self.likelihood).__name__} gives one density for all of a row's targets, but some rows have "
                "NaN for only some of them. Drop those rows."
            )
        return y

    def targets(self, y: Tensor) -> Tensor:
        """Return the targets ``(N, T)`` without the noise that they are packed with."""
        return y.chunk(2, dim=-1)[0] if self.has_known_noise else y

    def as_numbers(self, y: Tensor, offset: Tensor) -> Tensor:
        """Return values ``(N, T)`` that are about as smooth in x as the latent function less its known offset is.

        Ranks serve under any rising link, and are not led by outliers.
        """
        return torch.stack([normal_scores(column) for column in self.targets(y).mT], dim=-1)

    def units(self, y: Tensor, offset: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centre and the spread ``(L,)`` of the latent functions less the offset. Weights are ``(N, 1)``.

        The centre is the best constant. Round it, a Newton step would take each row to f + slope / curvature, and the
        spread is that of those values. For Gaussian noise they are the targets themselves.
        """
        parameters, center, targets = (
            FreeParameters(self.likelihood),
            offset.new_zeros(offset.size(-1)),
            self.targets(y),
        )
        values = parameters.read(like=offset)
        widest = _WIDEST_LATENT if self.has_stock_units else _WIDEST_LATENT * targets.abs().max().clamp_min(1)

        def loss(center: Tensor, values: Tensor) -> Tensor:
            with parameters.replaced_by(values):
                return 0.5 * (center / widest).square().sum() - (weight * self.log_density(y, offset + center)).sum()

        center = minimize(partial(loss, values=values), center)
        if self.has_stock_units:
            return center, torch.ones_like(center)
        if len(values):  # One after the other, as a wide noise would otherwise stand in for a far centre.
            values = minimize(partial(loss, center), values)
            center = minimize(partial(loss, values=values), center)
        with parameters.replaced_by(values):
            _, spread = moments(center + self.slope(y, offset + center) / self.curvature(y, offset + center).mean(0))
        # For rare events that spread is all noise. No usual link stretches the latent values beyond 1 and the targets.
        return center, spread.minimum(moments(targets)[1].max().clamp_min(1))

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        """Return log p(y | f)."""
        return self._given(y, f).log_prob(self.targets(y).squeeze(-1)).unsqueeze(-1)

    def log_densities(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return log p(y | f) at equally probable values of independent Gaussian f, in a new first dimension."""
        return self.log_density(y, _equally_probable(mean, variance))

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return log p(y), for independent Gaussian f."""
        return self.log_densities(y, mean, variance).logsumexp(0) - math.log(_NUM_NODES)

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """Return the likelihood's ``expected_log_prob`` for bare tensors, which are laid out as the model's are."""
        raise NotImplementedError

    def sample(self, y: Tensor, f: Tensor) -> Tensor:
        """Draw targets in place of these."""
        try:
            drawn = self._given(y, f).sample().to(y).view(*f.shape[:-1], -1)
        except NotImplementedError:
            raise TypeError(
                f"The distribution that {type(self.likelihood).__name__}.forward returns must have a sample method, "
                "from which its Fisher information is found."
            ) from None
        return torch.cat([drawn, y[:, drawn.size(-1) :].expand(*f.shape[:-1], -1)], dim=-1)

    @torch.enable_grad()
    def slope(self, y: Tensor, f: Tensor) -> Tensor:
        """Return the derivative of log p(y | f) in f."""
        f = f.detach().requires_grad_()
        return torch.autograd.grad(self.log_density(y, f).sum(), f)[0]

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        """Return the Fisher information in each latent value: the mean square of the slope, over drawn targets.

        Unlike a second derivative, it is positive at an outlier, and for a density that has a corner.
        """
        y, f = y.repeat(_NUM_DRAWS, 1), f.repeat(_NUM_DRAWS, 1)
        with seeded(0, f.device):
            drawn = self.sample(y, f)
        return self.slope(drawn, f).square().unflatten(0, (_NUM_DRAWS, -1)).mean(0)

    @torch.enable_grad()
    def mean_less_mode(self, y: Tensor, f: Tensor, variance: Tensor) -> Tensor:
        """Return the constant ``(L,)`` that takes a posterior's mode f to its mean, where rare events skew it.

        It makes the expected counts add up to those at the mode. For a log link, this one Newton step is exact.
        """
        f, no_shift = f.detach().requires_grad_(), f.new_zeros(f.size(-1))
        if self.is_real or self.has_temperature or not len(f):  # Labels have a bias from their calibration.
            return no_shift
        try:
            given = self._given(y, f)
            if not getattr(given.support, "is_discrete", False):
                return no_shift
            at_mode = given.mean.sum()
        except NotImplementedError:  # A user's distribution need not state its support or its mean.
            return no_shift
        if not at_mode.requires_grad:  # Categories have no mean.
            return no_shift
        expected = self._given(y, _equally_probable(f, variance)).mean.sum() / _NUM_NODES
        (slopes,) = torch.autograd.grad(at_mode.log(), f)
        direction = slopes.sum(0)
        # Under a link flatter than exp, other rows are skewed than hold the counts, so the step is kept short.
        step = (at_mode / expected).log() * direction / direction.square().sum().clamp_min(1)
        return step.detach().nan_to_num(0, 0, 0)

    def remote_weight(self, labels: Tensor) -> Tensor:
        """Return the mean ``(L, 1)`` of a weight of deviation 1 that leads to the base rates if its feature is big."""
        raise NotImplementedError

    def _given(self, y: Tensor, f: Tensor) -> Distribution:
        known = {"noise": y[:, -1].expand(f.shape[:-1])} if self.has_known_noise else {}
        return self.likelihood.forward(f.squeeze(-1), **known)

    def _require(self, valid: Tensor, wanted: str, y: Tensor) -> None:
        if not (valid := valid | y.isnan()).all():
            value, row = y[~valid][0].item(), (~valid).nonzero()[0, -1].item()
            raise ValueError(f"{type(self.likelihood).__name__} takes {wanted}, but y holds {value:g} at row {row}.")


def _equally_probable(mean: Tensor, variance: Tensor) -> Tensor:
    """Return values of independent Gaussian latent functions, in a new first dimension."""
    nodes = normal_nodes(_NUM_NODES, mean.size(-1)).to(mean).view(_NUM_NODES, *[1] * (mean.dim() - 1), -1)
    return mean + variance.sqrt() * nodes


@cache
def normal_nodes(count: int, num_latents: int) -> Tensor:
    """Return evenly spaced quantiles of N(0, 1), in another order for each latent function."""
    draws = torch.rand(count, num_latents, generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.special.ndtri((draws.argsort(0).double() + 0.5) / count)


class _Real(Response):
    is_real = True

    def units(self, y: Tensor, offset: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        numbers = self.as_numbers(y, offset)
        center, spread = moments(numbers, weight[:, 0])
        # One value does not show a constant. Its size is the only guess at a spread.
        return center, spread.where((~numbers.isnan()).sum(0) > 1, center.abs().masked_fill(center == 0, 1))

    def as_numbers(self, y: Tensor, offset: Tensor) -> Tensor:
        return self.targets(y) - offset[:, : self.targets(y).size(-1)]


class _HeavyTailed(_Real):
    def as_numbers(self, y: Tensor, offset: Tensor) -> Tensor:
        """Outliers are drawn in to Tukey's fences."""
        values = y - offset
        low, high = values.quantile(values.new_tensor([0.25, 0.75]))
        return values.clamp(low - 1.5 * (high - low), high + 1.5 * (high - low)).where(high > low, values)


class _NoiseByTask(_Real):
    """Its densities need each row's task, so only the likelihood itself can give them."""

    is_gaussian = True


class GaussianResponse(_Real):
    """Independent Gaussian noise, which is constant or known for each row. A missing target has no density."""

    is_gaussian = is_elementwise = has_exact_marginal = True
    bare_class: type | None = likelihoods.GaussianLikelihood

    @property
    def has_constant_noise(self) -> bool:
        """See :class:`Response`."""
        return not self.has_known_noise

    @property
    def num_outputs(self) -> int | None:
        """See :class:`Response`."""
        return getattr(self.likelihood, "num_tasks", None)

    def noise(self, y: Tensor) -> Tensor:
        """Return the variances, which broadcast to the targets."""
        if self.has_known_noise:
            return y.chunk(2, dim=-1)[1] + torch.as_tensor(self.likelihood.second_noise).squeeze()
        return constant_noise(self.likelihood, self.num_outputs or 1)

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        """See :class:`Response`."""
        return self.log_marginal(y, f, f.new_zeros(()))

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """See :class:`Response`."""
        targets = self.targets(y)
        return _log_normal((targets.nan_to_num() - mean).square(), self.noise(y) + variance) * ~targets.isnan()

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """See :class:`Response`."""
        return _log_normal((y - mean).square() + variance, self.likelihood.noise)

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        """See :class:`Response`."""
        return ~self.targets(y).isnan() / self.noise(y)

    def _given(self, y: Tensor, f: Tensor) -> Distribution:
        stays_missing = 0 * self.targets(y)
        return torch.distributions.Normal(f + stays_missing, self.noise(y).sqrt(), validate_args=False)


def _log_normal(squared_error: Tensor, variance: Tensor) -> Tensor:
    return -0.5 * (squared_error / variance + (2 * math.pi * variance).log())


class _Heteroscedastic(_Real):
    bare_class = HeteroscedasticGaussianLikelihood
    num_outputs = 2
    bias_stddev = (0.0, 1.0)  # At the mode, the noise is that of rows which the mean has fitted.

    def units(self, y: Tensor, offset: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        center, scale = super().units(y, offset, weight)
        return torch.cat([center, 2 * scale.log()]), pad(scale, (0, 1), value=1)

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        return _log_normal((y - f[..., :1]).square(), finite_exp(f[..., 1:]))

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.likelihood._expected_log_prob(y, *mean.mT.unbind(-2), *variance.mT.unbind(-2), 0.0)

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        return pad(finite_exp(-f[..., 1:]), (0, 1), value=0.5)


class _Proportions(Response):
    has_stock_units = True
    first_parameters = math.log(30)  # Under a low concentration, the best latent values are infinite.

    def check(self, y: Tensor) -> None:
        self._require((y > 0) & (y < 1), "values strictly between 0 and 1", y)


class _Counts(Response):
    is_discrete = True

    def check(self, y: Tensor) -> None:
        self._require(y == y.round().clamp_min(0), "counts, which must not be standardised", y)


class _SoftplusCounts(_Counts):
    def units(self, y: Tensor, offset: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        center, scale = moments(y - offset)
        return center, scale.clamp_min(1)

    def _given(self, y: Tensor, f: Tensor) -> Distribution:
        return super()._given(y, f.clamp_min(-50))  # Far below that, the rate would round to 0.


class _LogLinkCounts(_Counts):
    has_stock_units = has_exact_marginal = True
    bare_class = CountLikelihood
    first_parameters = 0.0  # A dispersion that has reached 0 would stay there.
    parameter_unit = 0.1  # Its logarithm is ten times the parameter.

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        return log_count_density(self.likelihood, y, f)

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return expected_log_count(self.likelihood, y, mean, variance)

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        return count_derivatives(self.likelihood, finite_exp(f), f)[1]


class _Labels(Response):
    is_discrete = is_categorical = has_stock_units = has_temperature = has_exact_marginal = True
    bias_stddev = (0.2,)


class _Probit(_Labels):
    """In logarithms, where ``BernoulliLikelihood``'s own probabilities would round to 1."""

    def check(self, y: Tensor) -> None:
        self._require((y == 0) | (y == 1), "the labels 0 and 1", y)

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        return torch.special.log_ndtr((2 * y - 1) * f)

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.log_density(y, mean * (1 + variance).rsqrt())

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        return (-f.square() - torch.special.log_ndtr(f) - torch.special.log_ndtr(-f)).exp() / (2 * math.pi)

    def remote_weight(self, labels: Tensor) -> Tensor:
        return torch.special.ndtri(_base_rates(labels))


class _Logistic(_Probit):
    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        return logsigmoid((2 * y - 1) * f)

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.log_density(y, moderated_logit(mean, variance))

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        return f.sigmoid() * (-f).sigmoid()

    def remote_weight(self, labels: Tensor) -> Tensor:
        return PROBIT_SLOPE**0.5 * _base_rates(labels).logit()


def _base_rates(labels: Tensor) -> Tensor:
    """Return the frequency ``(T, 1)`` of yes among labels ``(N, T)``, with half a row more of each answer."""
    return ((labels.nansum(0) + 0.5) / ((~labels.isnan()).sum(0) + 1))[:, None]


class _Softmax(_Labels):
    """Its densities take the logits, which come after a ``SoftmaxLikelihood``'s mixing weights."""

    bare_class = CategoricalLikelihood

    @property
    def num_outputs(self) -> int:
        return getattr(self.likelihood, "num_features", self.likelihood.num_classes)

    def check(self, y: Tensor) -> None:
        last = self.likelihood.num_classes - 1
        self._require(y == y.round().clamp(0, last), f"the labels 0 to {last}", y)

    def as_numbers(self, y: Tensor, offset: Tensor) -> Tensor:
        indicators = one_hot(y[:, 0].long(), self.likelihood.num_classes).to(y.dtype)
        return indicators[:, 1:] if self.likelihood.num_classes == 2 else indicators  # Of two, one says it all.

    def log_density(self, y: Tensor, f: Tensor) -> Tensor:
        return f.log_softmax(-1).gather(-1, y.long().expand(*f.shape[:-1], 1))

    def expected_log_density(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return expected_log_softmax(y, mean.mT, variance.mT)

    def log_marginal(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.log_density(y, moderated_logits(mean, variance, self.likelihood.log_base))

    def curvature(self, y: Tensor, f: Tensor) -> Tensor:
        """C logits have C - 1 differences. With that factor, independent logits give each difference its variance."""
        probabilities, num_classes = f.softmax(-1), f.size(-1)
        return probabilities * (1 - probabilities) * num_classes / (num_classes - 1)

    def remote_weight(self, labels: Tensor) -> Tensor:
        """The likelihood holds the base rates itself."""
        return labels.new_zeros(self.likelihood.num_classes, 1)


class DirichletLabels(_Softmax):
    """The labels behind a Dirichlet likelihood's targets, for a :class:`CategoricalLikelihood`.

    Those targets are a Gaussian stand-in for a softmax, and the class probabilities that they give are far too sure.
    """

    num_outputs = None  # type: ignore[assignment]

    def pack(self, rows: Rows) -> Tensor:
        """See :class:`Response`."""
        stays_missing = 0 * rows.y.sum(0)
        return (rows.y.argmax(0) + stays_missing)[:, None]


_RESPONSES: dict[type[likelihoods.Likelihood], type[Response]] = {
    likelihoods.GaussianLikelihood: GaussianResponse,
    likelihoods.MultitaskGaussianLikelihood: GaussianResponse,
    likelihoods.FixedNoiseGaussianLikelihood: GaussianResponse,
    HeteroscedasticGaussianLikelihood: _Heteroscedastic,
    CategoricalLikelihood: _Softmax,
    likelihoods.SoftmaxLikelihood: _Softmax,
    likelihoods.BernoulliLikelihood: _Probit,
    LogisticLikelihood: _Logistic,
    CountLikelihood: _LogLinkCounts,
    likelihoods.PoissonLikelihood: _SoftplusCounts,
    likelihoods.NegativeBinomialLikelihood: _SoftplusCounts,
    likelihoods.HadamardGaussianLikelihood: _NoiseByTask,
    likelihoods.LaplaceLikelihood: _HeavyTailed,
    likelihoods.StudentTLikelihood: _HeavyTailed,
    likelihoods.BetaLikelihood: _Proportions,
}
# A subclass that overrides one of these has a density of its own.
_DENSITY_METHODS = ("forward", "_shaped_noise_covar")


def response_of(likelihood: likelihoods.Likelihood) -> Response:
    """Return a likelihood's response, which reads its present parameters. One with its own density has no short cut."""
    for kind, response in _RESPONSES.items():
        is_stock = all(getattr(type(likelihood), name, None) is getattr(kind, name, None) for name in _DENSITY_METHODS)
        if isinstance(likelihood, kind) and is_stock:
            return response(likelihood)
    return Response(likelihood)
