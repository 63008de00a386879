"""The paper's deep-ensemble baseline (Lakshminarayanan et al., 2017)."""

from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import GP
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, Normal

__all__ = ["DeepEnsemble", "EnsembleLogLikelihood"]


class DeepEnsemble(GP):
    """H learners that each predict on their own, for comparison with :class:`DEKL`.

    Each learner's M outputs are the latent values of a likelihood: a mean and a log variance for
    :class:`HeteroscedasticGaussianLikelihood`, or logits for ``SoftmaxLikelihood(mixing_weights=False)``.

    Args:
        feature_network: An :class:`MLPEnsemble`, an :class:`Ensemble`, or another module with ``num_learners``
            and ``out_features``.

    Shape:
        - Input: ``(..., N, D)``.
        - Output: ``(H, ..., N, M)``, or ``(H, ..., N)`` if M is 1. A likelihood reads it as H function samples.

    Example:
        >>> x, y = torch.randn(100, 8), torch.randn(100)
        >>> model = DeepEnsemble(MLPEnsemble(8, features_per_learner=2))
        >>> likelihood = HeteroscedasticGaussianLikelihood()
        >>> history = fit(EnsembleLogLikelihood(likelihood, model), (x, y), epochs=2)
        >>> model.predict(x, likelihood).variance.shape
        torch.Size([100])
    """

    def __init__(self, feature_network: nn.Module) -> None:
        super().__init__()
        num_learners = getattr(feature_network, "num_learners", None)
        out_features = getattr(feature_network, "out_features", None)
        if num_learners is None or out_features is None:
            raise TypeError(
                f"{type(feature_network).__name__} has no num_learners or out_features. Use MLPEnsemble or Ensemble."
            )
        self.feature_network = feature_network
        self.num_learners = num_learners
        self.num_outputs = out_features // num_learners if out_features > num_learners else None

    def forward(self, x: Tensor) -> Tensor:
        """Return each learner's outputs."""
        features = self.feature_network(x.unsqueeze(-1) if x.dim() == 1 else x)
        return features.unflatten(-1, (self.num_learners, -1)).movedim(-2, 0).squeeze(-1)

    def predict(self, x: Tensor, likelihood: Likelihood) -> Distribution:
        """Average the learners' predictions: class probabilities, or the Gaussian with their moments (Appendix D)."""
        return pool(likelihood(self(x)))


class EnsembleLogLikelihood(MarginalLogLikelihood):
    """The objective of a :class:`DeepEnsemble`: the log likelihood, averaged over rows and learners.

    No term joins two learners, so with Adam each one trains as it would alone on the same minibatches.

    Args:
        likelihood: p(y | one learner's outputs).
        model: The ensemble.
    """

    def forward(self, output: Tensor, target: Tensor, **kwargs: Any) -> Tensor:
        """Return the objective, with the model's batch shape."""
        return self.likelihood(output, **kwargs).log_prob(target).mean((0, -1))


def pool(members: Distribution) -> Distribution:
    """Mix the distributions along the first batch dimension, with equal weights."""
    if isinstance(members, Independent):
        return Independent(pool(members.base_dist), members.reinterpreted_batch_ndims)
    if isinstance(members, Categorical):
        return Categorical(logits=members.logits.logsumexp(0))
    if isinstance(members, Bernoulli):
        return Bernoulli(members.probs.mean(0))
    if isinstance(members, Normal):
        variance, mean = torch.var_mean(members.mean, dim=0, correction=0)
        return Normal(mean, (variance + members.variance.mean(0)).sqrt())
    raise TypeError(
        f"A deep ensemble pools Normal, Bernoulli and Categorical predictions, got {type(members).__name__}. "
        "likelihood(model(x)) gives each learner's own."
    )
