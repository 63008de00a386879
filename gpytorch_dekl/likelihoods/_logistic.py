"""Yes/no labels, under a sigmoid."""

from typing import Any

from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import _OneDimensionalLikelihood
from torch import Tensor
from torch.distributions import Bernoulli

from ._categorical import PROBIT_SLOPE


class LogisticLikelihood(_OneDimensionalLikelihood):
    r"""Yes/no labels whose logits are the latent values, as under ``nn.BCEWithLogitsLoss``.

    .. math:: p(y = 1 \mid f) = \mathrm{sigmoid}(f)

    GPyTorch's ``BernoulliLikelihood`` reads the latent values as probits. Neither has parameters.

    Shape:
        - Input: a distribution with mean ``(..., N)``, or ``(..., N, T)`` for T labels a row.
        - Targets: 0 or 1, in the same shape.

    Example:
        >>> model, likelihood = DEKL(MLPEnsemble(8), num_outputs=3), LogisticLikelihood()
        >>> likelihood(model(torch.randn(100, 8))).probs.shape
        torch.Size([100, 3])
    """

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Bernoulli:
        """Return p(y | f)."""
        return Bernoulli(logits=function_samples)

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kwargs: Any) -> Bernoulli:
        """Return the probabilities, averaged over the logits by a probit approximation."""
        return Bernoulli(logits=moderated_logit(function_dist.mean, function_dist.variance))

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Return each label's log probability under :meth:`marginal`."""
        return self.marginal(function_dist).log_prob(observations)


def moderated_logit(mean: Tensor, variance: Tensor) -> Tensor:
    """Return the logit whose sigmoid is close to the mean sigmoid of a Gaussian one (MacKay, 1992)."""
    return mean * (1 + PROBIT_SLOPE * variance).rsqrt()
