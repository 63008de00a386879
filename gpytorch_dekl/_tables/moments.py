"""Fitted estimators as plain modules."""

from typing import Any

import torch
from torch import Tensor, nn

from .._utils.inputs import Inputs
from .._utils.random import fill_normal
from .._weights import KNOWN, FullRank
from ..models import DEKL, Predictor
from .links import Softmax
from .observation import Moments, ObservationModel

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


class Linearised(nn.Module):
    """Turns the features of a latent function into features of the mean of y, to first order in the weights.

    They are the T means, and then the latent features times the outcome's slope, which several targets share.

    Attributes:
        mean: With ``scale_tril`` and ``offset``, the latent function: ``(T, F)``, ``(T, F, F)`` and ``(T, 1)``.
        typical_slope: The part of each target's slope that its weights carry, ``(T, 1)``.
    """

    mean: Tensor
    scale_tril: Tensor
    offset: Tensor
    typical_slope: Tensor

    def __init__(self, num_targets: int, num_features: int, **options: Any) -> None:
        super().__init__()
        self.num_targets, self.observation = num_targets, ObservationModel(num_targets, num_features, **options)
        shapes = {"mean": [num_features], "scale_tril": [num_features] * 2, "offset": [1], "typical_slope": [1]}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(num_targets, *shape, dtype=torch.float64))

    def forward(self, features: Tensor) -> Tensor:
        """Map ``(..., N, F)`` to ``(..., N, T + F)``."""
        rows = features.flatten(0, -2)
        mean, variance = FullRank(self.mean, self.scale_tril).marginals(rows)
        moments = self.observation(rows, mean + self.offset, variance)
        slope = (moments.slope / self.typical_slope).mean(0)
        return torch.cat([moments.mean.mT, slope[:, None] * rows], dim=-1).unflatten(0, features.shape[:-1])

    def weights(self) -> FullRank:
        """Return the weights of its features: 1 for a target's own mean, and the latent ones less their mean."""
        own = torch.eye(self.num_targets).to(self.mean)
        scale_tril = nn.functional.pad(self.typical_slope[..., None] * self.scale_tril, (self.num_targets, 0) * 2)
        scale_tril.diagonal(dim1=-2, dim2=-1)[:, : self.num_targets] = KNOWN * (own + KNOWN)
        return FullRank(torch.cat([own, torch.zeros_like(self.mean)], dim=-1), scale_tril)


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
