"""The exact evidence under a Gaussian likelihood (section 2.1)."""

from typing import Any

import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, Likelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import ApproximateGP
from gpytorch.variational import CholeskyVariationalDistribution
from torch import Tensor

from .._data.reading import Data
from .._gpytorch.priors import log_priors
from .._utils import collectives
from .._utils.collectives import Group
from .._utils.memory import CHUNK_SIZE
from .._utils.modes import evaluating
from ..likelihoods import constant_noise
from ..variational import (
    BlockVariationalDistribution,
    DEKLVariationalStrategy,
    Stream,
    as_family,
    family_of,
    layout_of,
    posterior_weights,
    prior_weights,
    strategy_with,
    streamed_evidence,
)


def log_evidence(
    model: ApproximateGP, data: Data, *, noise: Tensor | float, chunk_size: int | None = None, group: Group = None
) -> Tensor:
    """Return the exact log marginal likelihood of the data, summed over rows and outputs (section 2.1).

    It is differentiable in the network, the mean, the data and the noise, and it costs O(N·F²). The prior is that of
    ``model(x, prior=True)``. The network runs in its present mode.

    With ``chunk_size``, a DataLoader, memory-mapped arrays or a ``group``, memory does not grow with the rows: the
    backward pass reads them again. It replays dropout, refuses training-mode BatchNorm, and has no second derivative.

    Args:
        model: A :class:`DEKL`, or another model with a :class:`DEKLVariationalStrategy`.
        data: ``(x, y)`` as tensors or arrays, or a DataLoader of such pairs.
        noise: The noise variance: as for :meth:`DEKL.condition`. With a DataLoader it cannot vary by row.
        chunk_size: The most rows that the network sees at once. For memory-mapped arrays the default is 4,096.
        group: The ranks that each hold some of the rows, and the same model. Every rank gets the evidence of all the
            rows, and its whole gradient in the model's parameters and in the noise.

    Returns:
        A float64 tensor with the model's batch shape.

    Example:
        >>> model = DEKL(nn.Identity(), num_features=1)
        >>> x, y = torch.ones(1, 1), torch.zeros(1)
        >>> round(log_evidence(model, (x, y), noise=1.0).item(), 4)  # log N(0 | 0, 2)
        -1.2655
    """
    _strategy(model)
    return _evidence(Stream(model, data, noise, chunk_size, group))


class ExactLogEvidence(MarginalLogLikelihood):
    """:func:`log_evidence` per row, as an objective for :func:`fit`.

    Log priors and added loss terms are added to the evidence, as in GPyTorch's ``ExactMarginalLogLikelihood``.
    An epoch is then one exact gradient step on all the rows, after which ``fit`` sets q to the exact posterior.

    Args:
        likelihood: A ``GaussianLikelihood``, or a ``MultitaskGaussianLikelihood`` of rank 0.
        model: A model with the identity prior and the default, full-rank family. A merged model is given that family.
        chunk_size: The most rows that the network sees at once. The default is 4,096.

    Example:
        >>> x, y = torch.randn(100, 8), torch.randn(100)
        >>> mll = ExactLogEvidence(gpytorch.likelihoods.GaussianLikelihood(), DEKL(MLPEnsemble(8)))
        >>> len(fit(mll, (x, y), epochs=3, lr=0.01))
        3
    """

    def __init__(self, likelihood: Likelihood, model: ApproximateGP, *, chunk_size: int | None = CHUNK_SIZE) -> None:
        strategy = _strategy(model)
        family = type(family_of(model))
        if strategy.weight_prior != "identity" or family not in (
            CholeskyVariationalDistribution,
            BlockVariationalDistribution,
        ):
            raise ValueError(
                "ExactLogEvidence needs weight_prior='identity' and CholeskyVariationalDistribution, got "
                f"{strategy.weight_prior!r} and {family.__name__}."
            )
        if isinstance(likelihood, FixedNoiseGaussianLikelihood):
            raise TypeError(
                "ExactLogEvidence takes one noise level. For known noise, use log_evidence in your own loop."
            )
        constant_noise(likelihood, getattr(model, "num_outputs", None) or 1)
        if family is BlockVariationalDistribution:  # The exact posterior has no blocks.
            model.variational_strategy = strategy_with(model, as_family(posterior_weights(model).full_rank()))
        super().__init__(likelihood, model)
        self.chunk_size = chunk_size

    def forward(self, data: Data, *, group: Group = None) -> Tensor:
        """Return the objective, with the model's batch shape. The arguments are as for :func:`log_evidence`."""
        stream = self._stream(data, group)
        earlier_terms = list(self.model.added_loss_terms())
        value = _evidence(stream)
        terms = list(self.model.added_loss_terms())
        if stream.in_pieces and terms != earlier_terms:
            raise ValueError(
                "The model renews an added loss term in each call, so that term would see only the last chunk. Use "
                "chunk_size=None with tensors."
            )
        value = value + sum(term.loss() for term in terms) + log_priors(self, value.numel())
        return value / sum(collectives.gather(stream.num_rows, group))

    @torch.no_grad()
    def _set_posterior(self, data: Data, group: Group) -> None:
        with evaluating(self.model):
            weights = self._stream(data, group).posterior(prior_weights(self.model))
        family_of(self.model).variational_mean.copy_(weights.mean)
        family_of(self.model).chol_variational_covar.copy_(weights.scale_tril)

    def _stream(self, data: Data, group: Group) -> Stream:
        num_outputs = layout_of(self.model)[1]
        noise = constant_noise(self.likelihood, num_outputs or 1)
        noise = noise.squeeze(-1) if num_outputs is None else noise
        return Stream(self.model, data, noise, self.chunk_size, group)


def _evidence(stream: Stream) -> Tensor:
    if stream.in_pieces:
        evidence = streamed_evidence(stream)
    else:
        _, evidence = stream.summarize(prior_weights(stream.model)).solve()
    return evidence if layout_of(stream.model)[1] is None else evidence.sum(-1)


def _strategy(model: Any) -> DEKLVariationalStrategy:
    strategy = getattr(model, "variational_strategy", None)
    if not isinstance(strategy, DEKLVariationalStrategy):
        raise TypeError(
            f"The exact evidence needs a model with a DEKLVariationalStrategy, got {type(model).__name__}. "
            "For an ExactGP, use ExactMarginalLogLikelihood."
        )
    return strategy
