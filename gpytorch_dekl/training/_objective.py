"""One face for every kind of objective: the targets it takes, its loss, and its validation score."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import gpytorch
import torch
from gpytorch import likelihoods
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import ExactGP
from gpytorch.models.deep_gps import DeepGP
from torch import Tensor

from .._data import Rows, check_inputs, check_rows, with_noise
from .._modes import evaluating
from ..baselines import DeepEnsemble
from ._free_energy import free_energy, is_plain_gaussian_elbo

_GAUSSIAN = (
    likelihoods.GaussianLikelihood,
    likelihoods.FixedNoiseGaussianLikelihood,
    likelihoods.HadamardGaussianLikelihood,
    likelihoods.MultitaskGaussianLikelihood,
)


class Objective:
    """Wraps a marginal log likelihood, after a trial call of its model on two rows of ``x``.

    Attributes:
        batch_shape: The batch shape of the model's output.
        num_targets: T if the targets are ``(..., N, T)``, and ``None`` if they are ``(..., N)``.
    """

    def __init__(self, mll: MarginalLogLikelihood, x: Tensor) -> None:
        self.mll, self.model, self.likelihood = mll, mll.model, mll.likelihood
        self.is_exact = isinstance(self.model, ExactGP)
        self.has_known_noise = isinstance(self.likelihood, likelihoods.FixedNoiseGaussianLikelihood)
        if isinstance(self.likelihood, likelihoods.HadamardGaussianLikelihood) and not self.is_exact:
            raise TypeError(
                "GPyTorch's variational objectives cannot pass task indices to HadamardGaussianLikelihood. "
                "Use an ExactGP, or num_outputs= with MultitaskGaussianLikelihood and NaN for the unobserved tasks."
            )
        self.batch_shape, self.num_targets = self._output_layout(x)
        self._is_plain = is_plain_gaussian_elbo(mll)

    def check(self, x: Tensor, y: Tensor, noise: Tensor | None = None) -> Rows:
        """Return rows that suit the model and the likelihood."""
        masks_nan = isinstance(self.likelihood, likelihoods.GaussianLikelihoodWithMissingObs) or (
            isinstance(self.likelihood, _GAUSSIAN)
            and gpytorch.settings.observation_nan_policy.value() != "ignore"
            and not isinstance(self.model, DeepEnsemble)
            and not isinstance(self.mll, gpytorch.mlls.GammaRobustVariationalELBO)
        )
        rows = check_rows(check_inputs(x), y, num_targets=self.num_targets, allow_nan=masks_nan)
        target_batch = rows.y.shape[: rows.row_dim]
        sizes = zip(reversed(target_batch), reversed(self.batch_shape), strict=False)
        if len(target_batch) > len(self.batch_shape) or any(size not in (1, wanted) for size, wanted in sizes):
            raise ValueError(
                f"y has shape {tuple(y.shape)}, with batch shape {tuple(target_batch)}, but the model's output has "
                f"batch shape {tuple(self.batch_shape)}. Give the network a batch_shape, or the model num_outputs."
            )
        if isinstance(self.likelihood, likelihoods.BernoulliLikelihood) and not (rows.y * (1 - rows.y) == 0).all():
            raise ValueError(f"BernoulliLikelihood takes the labels 0 and 1, got {rows.y.unique()[:10].tolist()}.")
        if self.has_known_noise != (noise is not None):
            raise ValueError(
                f"{type(self.likelihood).__name__} needs each row's noise variance. Pass (x, y, noise)."
                if self.has_known_noise
                else f"{type(self.likelihood).__name__} takes (x, y); (x, y, noise) needs FixedNoiseGaussianLikelihood."
            )
        return rows if noise is None else with_noise(rows, noise, batch_shape=self.batch_shape)

    def loss(self, rows: Rows) -> Tensor:
        """Return the negative objective, with the batch shape."""
        if self._is_plain:
            return free_energy(self.mll, rows.x, rows.y)
        with self._prepared(rows) as rows:
            return -self.mll(self.model(rows.x), rows.y, *self._likelihood_inputs(rows))

    def score(self, rows: Rows) -> Tensor:
        """Return the negative log predictive density per row, with the batch shape."""
        with self._prepared(rows) as rows:
            return -self._log_density(rows).sum(-1) / rows.num_rows

    def _log_density(self, rows: Rows) -> Tensor:
        if isinstance(self.model, DeepEnsemble):
            return self.model.predict(rows.x, self.likelihood).log_prob(rows.y)
        arguments = (rows.y, self.model(rows.x), *self._likelihood_inputs(rows))
        density = self.likelihood.log_marginal(*arguments)
        if density.isneginf().any():
            # GPyTorch's quadrature underflows on outliers. The expected log density is a finite lower bound.
            density = torch.where(density.isneginf(), self.likelihood.expected_log_prob(*arguments), density)
        if not isinstance(self.model, DeepGP):
            return density
        log_weights = getattr(self.model, "quad_weights", None)  # A deep sigma point process weights its samples.
        return (density.movedim(0, -1) + (-math.log(len(density)) if log_weights is None else log_weights)).logsumexp(
            -1
        )

    def _likelihood_inputs(self, rows: Rows) -> tuple[Tensor, ...]:
        return (rows.x,) if self.is_exact else ()

    @contextmanager
    def _prepared(self, rows: Rows) -> Iterator[Rows]:
        """Work around the likelihoods that misread a minibatch."""
        if isinstance(self.likelihood, likelihoods.SoftmaxLikelihood) and rows.num_rows == self.likelihood.num_features:
            # Softmax transposes a square input. Taking every row twice leaves their mean as it is.
            rows = rows.take(torch.arange(rows.num_rows, device=rows.x.device).repeat(2))
        if rows.noise is None:
            yield rows
            return
        # Passing noise= instead would also replace the learned additional noise.
        noise_model = self.likelihood.noise_covar
        whole, noise_model.noise = noise_model.noise, rows.noise.to(rows.y.dtype)
        try:
            yield rows
        finally:
            noise_model.noise = whole

    @torch.no_grad()
    def _output_layout(self, x: Tensor) -> tuple[torch.Size, int | None]:
        with evaluating(self.mll), gpytorch.settings.prior_mode(self.is_exact):
            output = self.model(x[..., [0, 0], :])
        if isinstance(self.model, DeepEnsemble):
            several = self.model.num_outputs is not None
            latents = output[0]
        else:
            several = isinstance(output, MultitaskMultivariateNormal)
            latents = output.mean[0] if isinstance(self.model, DeepGP) else output.mean

        wanted = getattr(self.likelihood, "num_tasks", None)
        if isinstance(self.likelihood, likelihoods.MultitaskGaussianLikelihood):
            if several and latents.size(-1) == wanted:
                return latents.shape[:-2], wanted
        elif isinstance(self.likelihood, likelihoods.SoftmaxLikelihood):
            wanted = self.likelihood.num_features
            if several and latents.size(-1) == wanted:
                return latents.shape[:-2], None
        elif not several:
            return latents.shape[:-1], None
        elif not isinstance(self.likelihood, _GAUSSIAN):
            # A likelihood of several latents must give one density per row.
            conditional = self.likelihood(latents[..., :1, :])
            if len(conditional.batch_shape) == latents.dim() - 1:
                return latents.shape[:-2], conditional.event_shape[0] if conditional.event_shape else None
        raise ValueError(
            f"{type(self.likelihood).__name__} takes num_outputs={wanted}, but the model has "
            f"num_outputs={latents.size(-1) if several else None}. Several targets need MultitaskGaussianLikelihood."
        )
