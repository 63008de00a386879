"""Fitted estimators as plain modules."""

import torch
from torch import Tensor, nn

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

    def __init__(self, model: DEKL, link: Softmax, novelty: nn.Module | None) -> None:
        super().__init__(model)
        self.link, self.novelty = link, novelty if link.needs_novelty else None

    def forward(self, x: Inputs) -> Tensor:  # type: ignore[override]
        """Pass the moments of the logits through the link."""
        return self.link(*self.logits(x))

    def logits(self, x: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return their means and variances ``(N, C)``, and the rows' novelty ``(N,)``."""
        return *super().forward(x), None if self.novelty is None else self.novelty(x)

    def entropies(self, x: Inputs) -> Tensor:
        """Return the model's part of the entropy and the noise's, ``(2, N)``."""
        mean, variance, novelty = self.logits(x)
        total = torch.special.entr(self.link(mean, variance, novelty)).sum(-1)
        stddev = (variance + self.link.doubt_variance(novelty)).sqrt()
        # The same draws for every row, so that the result is a smooth function of it.
        draws = fill_normal(mean.new_empty(_NUM_DRAWS // 2, mean.size(-1)), torch.Generator().manual_seed(0))
        average, average_entropy = torch.zeros_like(mean), torch.zeros_like(total)
        for draw in torch.cat([draws, -draws]):
            probabilities = self.link(mean + stddev * draw, torch.zeros_like(variance))
            average += probabilities / _NUM_DRAWS
            average_entropy += torch.special.entr(probabilities).sum(-1) / _NUM_DRAWS
        information = torch.special.entr(average).sum(-1) - average_entropy
        information = torch.minimum(information.clamp_min(0), total)
        return torch.stack([information, total - information])
