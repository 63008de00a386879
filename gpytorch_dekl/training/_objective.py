"""One face for every kind of objective: its training loss and its validation score."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from gpytorch import likelihoods
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.mlls import DeepApproximateMLL, DeepPredictiveLogLikelihood, MarginalLogLikelihood
from gpytorch.models import ExactGP
from gpytorch.models.deep_gps import DeepGP
from torch import Tensor

from .._data.rows import Rows
from .._utils.inputs import Inputs, Placement
from ..baselines import DeepEnsemble
from ..likelihoods import EachOutput, Response, SummedOverOutputs, response_of
from ..models import ExactLogEvidence
from ._free_energy import free_energy, has_free_energy

# Their Gaussian densities are not those of the rows' own targets alone.
_STAND_INS = (likelihoods.DirichletClassificationLikelihood, likelihoods.HadamardGaussianLikelihood)


class Objective:
    """Wraps a marginal log likelihood, and refuses one that cannot be trained."""

    def __init__(self, mll: MarginalLogLikelihood) -> None:
        _check_trainable(mll)
        self.mll, self.model, self.likelihood = mll, mll.model, mll.likelihood
        self.is_exact = isinstance(self.model, ExactGP)
        self.is_evidence = isinstance(mll, ExactLogEvidence)
        self.response, self.device = response_of(self.likelihood), Placement.of(self.model).device
        self.is_plain = has_free_energy(mll)
        self._by_row = self.likelihood  # It gives one density for each row.

    def apply_to_each_output(self, response: EachOutput) -> None:
        """Let a one-dimensional likelihood serve each of the model's outputs."""
        if isinstance(self.model, DeepEnsemble | ExactGP):
            raise TypeError(
                f"{type(self.likelihood).__name__} can serve several outputs only under a variational objective. Use "
                f"VariationalELBO with DEKL(..., num_outputs={response.num_outputs})."
            )
        self.response, self.is_plain, self._by_row = response, False, SummedOverOutputs(self.likelihood)

    @property
    def can_calibrate(self) -> bool:
        """Whether each output is one Gaussian, under a density that is known to need nothing but its own row's."""
        likelihood = self.likelihood
        is_mixture = isinstance(self.model, DeepGP | DeepEnsemble)
        mixes_outputs = hasattr(likelihood, "num_features") or getattr(likelihood, "rank", 0) > 0
        is_unknown = type(response_of(likelihood)) is Response or isinstance(likelihood, _STAND_INS)
        return not (is_mixture or mixes_outputs or is_unknown)

    def loss(self, rows: Rows) -> Tensor:
        """Return the negative objective, with the batch shape."""
        if self.is_plain:
            return free_energy(self.mll, rows.x, rows.y)
        rows = self._not_square(rows)
        output = self.model(rows.x)
        with self._noise_of(rows), self._densities_by_row():
            return -self.mll(output, rows.y, *self._likelihood_inputs(rows))

    def score(self, rows: Rows) -> Tensor:
        """Return the negative log predictive density per row, with the batch shape."""
        rows = self._not_square(rows)
        return -self._log_density(rows).sum(-1) / rows.num_rows

    def moments(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Return the latent mean and variance, ``(..., N, L)``."""
        latent = self.model(rows.x)
        if isinstance(latent, MultitaskMultivariateNormal):
            return latent.mean, latent.variance
        return latent.mean.unsqueeze(-1), latent.variance.unsqueeze(-1)

    def squared_errors(self, rows: Rows) -> Tensor:
        """Return the share of each output's targets that are known, and its squared error per row: ``(2, ..., T)``."""
        errors = (rows.y - self.model(rows.x).mean).double()
        errors = errors.unsqueeze(-1) if rows.row_dim == -1 else errors
        is_known = ~rows.y.isnan().view(*rows.y.shape[: rows.row_dim], *errors.shape[-2:]).expand_as(errors)
        return torch.stack([is_known, errors.square().where(is_known, 0)]).mean(-2)

    def check_num_data(self, num_rows: int) -> None:
        """Refuse more rows than the objective was built for."""
        num_data = getattr(self.mll, "num_data", None)
        if num_data is not None and (torch.as_tensor(num_data) < num_rows).any():
            raise ValueError(
                f"The objective has num_data={num_data} but the data has {num_rows} rows, which would overweight the "
                f"KL term. Build it with num_data={num_rows}."
            )

    def _log_density(self, rows: Rows) -> Tensor:
        if isinstance(self.model, DeepEnsemble):
            with self._noise_of(rows):
                return self.model.predict(rows.x, self.likelihood).log_prob(rows.y)
        # The model runs first, because an ExactGP needs its training rows' noise.
        arguments = (rows.y, self.model(rows.x), *self._likelihood_inputs(rows))
        with self._noise_of(rows):
            density = self._by_row.log_marginal(*arguments)
            if density.isneginf().any():
                # GPyTorch's quadrature underflows on outliers. The expected log density is a finite lower bound.
                density = torch.where(density.isneginf(), self._by_row.expected_log_prob(*arguments), density)
        if not isinstance(self.model, DeepGP):
            return density
        # A deep sigma point process has weights for its samples.
        log_weights = getattr(self.model, "quad_weights", -math.log(len(density)))
        return (density.movedim(0, -1) + log_weights).logsumexp(-1)

    def _likelihood_inputs(self, rows: Rows) -> tuple[Inputs, ...]:
        return (rows.x,) if self.is_exact else ()

    def _not_square(self, rows: Rows) -> Rows:
        """Softmax transposes a square input. Taking every row twice avoids that, and leaves their mean as it is."""
        if isinstance(self.likelihood, likelihoods.SoftmaxLikelihood) and rows.num_rows == self.likelihood.num_features:
            return rows.take(torch.arange(rows.num_rows, device=rows.y.device).repeat(2))
        return rows

    @contextmanager
    def _densities_by_row(self) -> Iterator[None]:
        owner = getattr(self.mll, "base_mll", self.mll)
        own, owner.likelihood = owner.likelihood, self._by_row
        try:
            yield
        finally:
            owner.likelihood = own

    @contextmanager
    def _noise_of(self, rows: Rows) -> Iterator[None]:
        """Lend the likelihood these rows' known noise. Passing ``noise=`` would replace its learned noise as well."""
        if rows.noise is None:
            yield
            return
        noise_model = self.likelihood.noise_covar
        noise = rows.noise.to(rows.y.dtype).expand(rows.noise.shape[: rows.row_dim] + rows.y.shape[rows.row_dim :])
        whole, noise_model.noise = noise_model.noise, noise
        try:
            yield
        finally:
            noise_model.noise = whole


def _check_trainable(mll: MarginalLogLikelihood) -> None:
    if not isinstance(mll, MarginalLogLikelihood):
        raise TypeError(
            f"fit takes the objective, such as VariationalELBO(likelihood, model, num_data); got {type(mll).__name__}."
        )
    if not getattr(mll, "combine_terms", True):
        raise ValueError("fit needs one value from the objective. Build it with combine_terms=True.")
    if getattr(mll, "beta", 1) <= 0:
        raise ValueError(f"GPyTorch divides by the objective's beta, so it must be positive; got {mll.beta}.")
    if isinstance(mll.model, DeepGP) and not isinstance(mll, DeepApproximateMLL | DeepPredictiveLogLikelihood):
        raise TypeError(f"A deep GP's samples must be averaged. Pass DeepApproximateMLL({type(mll).__name__}(...)).")
    if isinstance(mll.likelihood, likelihoods.HadamardGaussianLikelihood) and not isinstance(mll.model, ExactGP):
        raise TypeError(
            "GPyTorch's variational objectives cannot pass task indices to HadamardGaussianLikelihood. "
            "Use an ExactGP, or num_outputs= with MultitaskGaussianLikelihood and NaN for the unobserved tasks."
        )
