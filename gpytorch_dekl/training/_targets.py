"""The one way in for rows: checks of data against a model and its likelihood."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gpytorch
import torch
from gpytorch import likelihoods
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import GammaRobustVariationalELBO, MarginalLogLikelihood
from gpytorch.models import ExactGP
from gpytorch.models.deep_gps import DeepGP
from torch import Tensor

from .._data.reading import Data, open_source
from .._data.rows import Rows, check_inputs, check_rows, with_noise
from .._data.source import Source
from .._utils.checks import check_mean
from .._utils.inputs import Inputs, leaves, select_rows
from .._utils.modes import evaluating
from ..baselines import DeepEnsemble
from ..likelihoods import EachOutput, HeteroscedasticGaussianLikelihood, response_of, response_to

# A model's latent values at some rows, ``(..., N)`` or ``(..., N, T)``, and T or ``None``.
Latents = Callable[[Inputs], tuple[Tensor, int | None]]


def open_rows(
    source: Source,
    validation: Data | None,
    latents: Latents,
    likelihood: Likelihood,
    *,
    allow_nan: bool,
    has_own_noise: bool = True,
) -> tuple["TargetRules", Source | None]:
    """Check a source against a model and its likelihood. Return the rules, and the source of any validation data.

    With ``has_own_noise``, any known noise that the likelihood holds is that of the source's rows.
    """
    try:
        rules = TargetRules(likelihood, latents, source, allow_nan)
    except RuntimeError:
        if source.is_placed or source.placement.device.type == "cpu":
            raise
        source.placement = source.placement._replace(keeps_lengths=True)
        rules = TargetRules(likelihood, latents, source, allow_nan)
    source.check_with(
        partial(rules.check, collated=source.is_collated, has_own_noise=has_own_noise and not source.is_collated)
    )
    if validation is None:
        return rules, None
    try:
        held_out = open_source(validation, source.placement)
        held_out.check_with(partial(rules.check, collated=held_out.is_collated))
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the validation data: {error}") from None
    return rules, held_out


def skips_missing_targets(mll: MarginalLogLikelihood) -> bool:
    """Whether an objective leaves out a target that is NaN."""
    likelihood = mll.likelihood
    if isinstance(likelihood, HeteroscedasticGaussianLikelihood):
        return likelihood.allow_missing
    if isinstance(mll.model, DeepEnsemble) or isinstance(mll, GammaRobustVariationalELBO):
        return False
    if gpytorch.settings.observation_nan_policy.value() == "ignore":
        return isinstance(likelihood, likelihoods.GaussianLikelihoodWithMissingObs)
    return response_of(likelihood).is_gaussian


class TargetRules:
    """The rules for a model's data, found by a trial call on two rows of a source.

    Attributes:
        response: The likelihood's, to this model's outputs.
        batch_shape: The batch shape of the model's output.
        num_targets: T if the targets are ``(..., N, T)``, and ``None`` if they are ``(..., N)``.
        needs_noise: Whether each row comes with its noise variance.
    """

    def __init__(self, likelihood: Likelihood, latents: Latents, source: Source, allow_nan: bool) -> None:
        self._likelihood, self._latents, self._placement = likelihood, latents, source.placement
        x = source.example()
        values, num_outputs = latents(select_rows(x, Tensor.index_select, leaves(x)[0].new_zeros(2, dtype=torch.long)))
        check_mean(values if num_outputs is None else values.mT, 2, allow_column=False)
        self.batch_shape = values.shape[: -1 if num_outputs is None else -2]
        self.response, self.num_targets = response_to(response_of(likelihood), values.nan_to_num(), num_outputs)
        self._allow_nan = allow_nan or isinstance(self.response, EachOutput)
        self.needs_noise = self.response.has_known_noise
        if isinstance(likelihood, likelihoods.GaussianLikelihood):
            self._check_batch("The likelihood", likelihood.noise.shape[:-1])

    def check(
        self, x: Inputs, y: Tensor, noise: Tensor | None = None, *, collated: bool, has_own_noise: bool = False
    ) -> Rows:
        """Return the data as rows that suit the model and the likelihood.

        Args:
            x: The inputs.
            y: The targets.
            noise: The known noise variances.
            collated: Whether a DataLoader has put the rows first, also where the likelihood has its classes first.
            has_own_noise: Whether these are the rows whose noise the likelihood holds.
        """
        if collated and isinstance(self._likelihood, likelihoods.DirichletClassificationLikelihood):
            y, noise = y.movedim(0, -1), None if noise is None else noise.movedim(0, -1)
        if noise is None and has_own_noise and self.needs_noise:
            noise = self._likelihood.noise_covar.noise
        rows = check_rows(
            check_inputs(x, handles_nan=self._handles_nan), y, num_targets=self.num_targets, allow_nan=self._allow_nan
        )
        self._check_batch(f"y of shape {tuple(y.shape)}", rows.y.shape[: rows.row_dim])
        self.response.check(rows.y)
        name = type(self._likelihood).__name__
        if noise is None:
            if self.needs_noise:
                raise ValueError(f"{name} needs each row's noise variance. Pass (x, y, noise).")
            return rows
        if not self.needs_noise:
            raise ValueError(f"{name} takes (x, y). Known noise, (x, y, noise), needs FixedNoiseGaussianLikelihood.")
        return with_noise(rows, noise, batch_shape=self.batch_shape)

    def _handles_nan(self, x: Inputs) -> bool:
        return bool(self._latents(self._placement.inputs(x))[0].isfinite().all())

    def _check_batch(self, owner: str, shape: torch.Size) -> None:
        """Refuse a batch that would broadcast one model's loss into several."""
        wanted = (1,) * (len(shape) - len(self.batch_shape)) + tuple(self.batch_shape)
        if any(size not in (1, own) for size, own in zip(reversed(shape), reversed(wanted), strict=False)):
            raise ValueError(
                f"{owner} has batch shape {tuple(shape)}, but the model's output has batch shape "
                f"{tuple(self.batch_shape)}. Give the network the same batch_shape."
            )


@torch.no_grad()
def latents_of(model: Any, x: Any) -> tuple[Tensor, int | None]:
    """Return latent values, without any dimension of samples, and the model's number of outputs."""
    with evaluating(model):
        output = model.forward(x) if isinstance(model, ExactGP) else model(x)
        # A prior's mean does not pass through the network, so a NaN there shows only in the variance.
        gaps = (
            0 * output.variance if isinstance(model, ExactGP) and any(part.isnan().any() for part in leaves(x)) else 0
        )
    torch.clear_autocast_cache()  # Its weights have no gradient.
    if isinstance(model, DeepEnsemble):
        return output[0], model.num_outputs
    num_outputs = output.num_tasks if isinstance(output, MultitaskMultivariateNormal) else None
    return output.mean[0] if isinstance(model, DeepGP) else output.mean + gaps, num_outputs
