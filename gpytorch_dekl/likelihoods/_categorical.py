"""Class labels, under a softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.likelihoods import Likelihood
from torch import Tensor
from torch.distributions import Categorical

from .._utils.checks import check_count, check_positive

# A probit with this squared slope is closest to the logistic function (MacKay, 1992).
PROBIT_SLOPE = math.pi / 8


class CategoricalLikelihood(Likelihood):
    r"""One of C classes, whose logits are the model's C outputs.

    .. math:: p(y = c \mid f) = \mathrm{softmax}(f)_c

    The classes are always the last dimension, whatever the number of rows, and nothing is sampled. Only the marginal
    variance of each logit is used. It has no parameters.

    Args:
        num_classes: C.
        base_rates: How frequent each class is, ``(C,)``. Uncertain logits fall back on these.
            By default they fall back on even odds.

    Shape:
        - Input: a ``MultitaskMultivariateNormal`` with mean ``(..., N, C)``, or logits of that shape.
        - Targets: ``(..., N)``, from 0 to C - 1.

    Example:
        >>> model, likelihood = DEKL(MLPEnsemble(8), num_outputs=3), CategoricalLikelihood(3)
        >>> likelihood(model(torch.randn(100, 8))).probs.shape
        torch.Size([100, 3])
    """

    log_base: Tensor | None
    _like: Tensor

    def __init__(self, num_classes: int, *, base_rates: Sequence[float] | Tensor | None = None) -> None:
        super().__init__()
        check_count("num_classes", num_classes, minimum=2)
        self.num_classes = num_classes
        log_base = None if base_rates is None else check_positive("base_rates", base_rates, num_classes).log()
        self.register_buffer("log_base", None if log_base is None else log_base.expand(num_classes).log_softmax(0))
        # It follows `to`, so that base rates which are loaded later land on the device.
        self.register_buffer("_like", torch.empty(0), persistent=False)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Categorical:
        """Return p(y | f)."""
        self._check_classes(function_samples.shape)
        return Categorical(logits=function_samples)

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultitaskMultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Return a lower bound on each row's expected log p(y | f), which is exact to first order in the variance.

        It is the tilted bound of Knowles and Minka (2011), for independent logits.
        """
        self._check_classes(function_dist.event_shape)
        if observations.dim() > 1 and observations.size(-1) != function_dist.event_shape[0]:
            raise ValueError(f"The labels must have shape (..., N), got {tuple(observations.shape)}. Squeeze them.")
        return expected_log_softmax(observations, function_dist.mean.mT, function_dist.variance.mT)

    def marginal(self, function_dist: MultitaskMultivariateNormal, *args: Any, **kwargs: Any) -> Categorical:
        """Return the class probabilities ``(..., N, C)``, averaged over the logits by a probit approximation."""
        self._check_classes(function_dist.event_shape)
        return Categorical(logits=moderated_logits(function_dist.mean, function_dist.variance, self.log_base))

    def log_marginal(
        self, observations: Tensor, function_dist: MultitaskMultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Return each label's log probability under :meth:`marginal`."""
        return self.marginal(function_dist).log_prob(observations)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Take the saved base rates, or their absence."""
        saved = state.get(f"{prefix}log_base")
        self.log_base = None if saved is None else self._like.new_empty(self.num_classes, dtype=saved.dtype)
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    def _check_classes(self, shape: torch.Size) -> None:
        if shape[-1:] != (self.num_classes,):
            raise ValueError(
                f"CategoricalLikelihood needs logits of shape (..., N, {self.num_classes}), but got {tuple(shape)}. "
                f"Build the model with num_outputs={self.num_classes}."
            )


def expected_log_softmax(labels: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Return the bound for logits ``(..., C, N)``."""
    tilt = mean.softmax(-2)
    normaliser = 0.5 * (tilt.square() * variance).sum(-2) + (mean + (0.5 - tilt) * variance).logsumexp(-2)
    index = labels.long().unsqueeze(-2).expand(*mean.shape[:-2], 1, -1)
    return mean.gather(-2, index).squeeze(-2) - normaliser


def moderated_logits(mean: Tensor, variance: Tensor, log_base: Tensor | None = None) -> Tensor:
    """Return logits ``(..., C)`` whose softmax is close to the mean softmax of independent Gaussian ones.

    Each is measured from the likely classes' logit, so a shift of them all changes nothing. With few classes the
    variance of that reference counts too: for two of equal variance, this is MacKay's formula. With the
    log base rates ``(C,)``, only what the logits add to those is in doubt.
    """
    if log_base is not None:
        log_base = log_base.to(mean.dtype)
        return log_base + moderated_logits(mean - log_base, variance)
    likely = mean.softmax(-1)
    reference = (likely * mean).sum(-1, keepdim=True)
    reference_variance = (likely * variance).sum(-1, keepdim=True) / (mean.size(-1) - 1)
    return (mean - reference) * (1 + PROBIT_SLOPE * (variance + reference_variance)).rsqrt()


def adopt_base_rates(likelihood: Likelihood, labels: Tensor, weight: Tensor | None = None) -> None:
    """Give a :class:`CategoricalLikelihood` that has none those of labels ``(N,)``, with half a row more of each."""
    if isinstance(likelihood, CategoricalLikelihood) and likelihood.log_base is None:
        weight = torch.ones_like(labels, dtype=torch.float64) if weight is None else weight / weight.mean()
        counts = weight.new_full((likelihood.num_classes,), 0.5).index_add(0, labels.long(), weight)
        likelihood.log_base = (counts / counts.sum()).log()
