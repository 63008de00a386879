"""Fitted estimators as plain modules, from an encoded table to the moments of y or the classes' probabilities."""

import torch
from torch import Tensor

from .._utils.inputs import Inputs
from .._utils.random import fill_normal
from ..models import DEKL, Predictor
from ._targets.links import Softmax
from ._targets.observation import Moments, ObservationModel

# Of the logits, in opposite pairs. Each costs a softmax of every row.
_NUM_DRAWS = 128


class RegressionMoments(Predictor):
    """Maps x ``(N, D)`` to the mean and variance of y, ``(N,)`` or ``(N, T)``."""

    def __init__(self, model: DEKL, observation: ObservationModel) -> None:
        super().__init__(model)
        self.observation = observation

    def forward(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """Return the mean, and the variance with the noise."""
        moments = self.marginals(x)
        return self.linear_model.as_targets(moments.mean), self.linear_model.as_targets(moments.variance)

    def means(self, x: Inputs) -> Tensor:
        """Return the mean of y, ``(T, N)``."""
        return (
            super().means(x) if self.observation.is_linear and self.observation.keeps_mean else self.marginals(x).mean
        )

    def marginals(self, x: Inputs) -> Moments:
        """Return each row's moments."""
        basis = self.linear_model(x)
        return self.observation(basis.features, *basis.marginals(self.weights))

    def joint(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """Return the mean ``(T, N)``, and a covariance ``(T, N, N)`` that has the latent correlations."""
        basis = self.linear_model(x)
        mean, root = basis.moments(self.weights)
        moments = self.observation(basis.features, mean, root.square().sum(-1))
        root = moments.slope.unsqueeze(-1) * root
        covariance = root @ root.mT
        covariance.diagonal(dim1=-2, dim2=-1).copy_(moments.variance)
        return moments.mean, covariance


class ClassProbabilities(Predictor):
    """Maps x ``(N, D)`` to the probability of each class, ``(N, C)``."""

    def __init__(self, model: DEKL, link: Softmax) -> None:
        super().__init__(model)
        self.link = link

    def forward(self, x: Inputs) -> Tensor:  # type: ignore[override]
        """Pass the moments of the logits through the link."""
        return self.link(*self.logits(x))

    def logits(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """Return their means and variances, ``(N, C)``."""
        return super().forward(x)

    def entropies(self, x: Inputs) -> Tensor:
        """Return the model's part of the entropy and the noise's, ``(2, N)``."""
        mean, variance = self.logits(x)
        return self._split_entropy(self.link(mean, variance), mean, variance)

    def _split_entropy(self, predicted: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """The model's part is the mutual information H(E[p]) - E[H(p)], over draws of the logits."""
        # The same draws for every row, so that the result is a smooth function of it.
        draws = fill_normal(mean.new_empty(_NUM_DRAWS // 2, mean.size(-1)), torch.Generator().manual_seed(0))
        stddev, total = variance.sqrt(), _entropy(predicted)
        average, average_entropy = torch.zeros_like(mean), torch.zeros_like(total)
        for draw in torch.cat([draws, -draws]):
            probabilities = self.link(mean + stddev * draw, torch.zeros_like(variance))
            average += probabilities / _NUM_DRAWS
            average_entropy += _entropy(probabilities) / _NUM_DRAWS
        information = (_entropy(average) - average_entropy).clamp_min(0).minimum(total)
        return torch.stack([information, total - information])


def _entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1)
