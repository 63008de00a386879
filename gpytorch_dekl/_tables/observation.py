"""From a regressor's latent function to its targets."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .noise import PowerNoise
from .outcomes import Outcome

# About the probability beyond an outcome's last node.
_LEAST_VARIANCE = 1e-6


class Moments(NamedTuple):
    """Predictions, each ``(T, N)``.

    Attributes:
        mean: The mean of y.
        variance: The variance of y.
        latent_mean: The latent function's.
        latent_variance: The latent function's.
        latent_noise: The noise variance, in the latent function's units.
    """

    mean: Tensor
    variance: Tensor
    latent_mean: Tensor
    latent_variance: Tensor
    latent_noise: Tensor

    @property
    def latent_stddev(self) -> Tensor:
        """With the noise."""
        return (self.latent_variance + self.latent_noise).sqrt()

    @property
    def slope(self) -> Tensor:
        """What turns a latent deviation into one of y."""
        return self.variance.sqrt() / self.latent_stddev


class Observation(nn.Module):
    """Adds the noise to a latent function, and passes it through an :class:`Outcome`.

    Args:
        num_targets: T.
        num_features: F.
        is_linear: Whether y is the latent function plus noise: nothing is warped, rounded or clamped.
        is_latent: Whether the latent function is something other than the mean of y.
        misfit: Beyond the data, the features cannot follow every function. The noise grows by this part of the
            variance of the departures, which no update takes away.

    Attributes:
        departures: Turns squared features into the prior variance of the departures, ``(T, F)``.
    """

    departures: Tensor

    def __init__(
        self,
        num_targets: int,
        num_features: int,
        *,
        is_linear: bool = True,
        is_latent: bool = False,
        misfit: float = 0.0,
    ) -> None:
        super().__init__()
        self.num_targets, self.num_features = num_targets, num_features
        self.is_linear, self.is_latent, self.misfit = is_linear, is_latent, misfit
        self.noise, self.outcome = PowerNoise(num_targets, num_features), Outcome(num_targets)
        self.register_buffer("departures", torch.zeros(num_targets, num_features, dtype=torch.float64))

    def forward(self, features: Tensor, mean: Tensor, variance: Tensor) -> Moments:
        """Take features ``(N, F)`` and latent moments ``(T, N)``."""
        departures, usual_noise = self.departures @ features.square().mT, self.noise(features).mT
        noise = usual_noise + self.misfit * departures
        if self.is_linear:
            return Moments(mean, (variance + noise) * self.outcome.residual_moments()[1], mean, variance, noise)
        # Through a curve or a clamp, a wider latent moves the mean. A strange input is no reason for that.
        latent_variances = torch.cat([(variance - departures).clamp_min(0) + usual_noise, variance + noise], dim=-1)
        means = torch.cat([mean, mean], dim=-1)
        y_means, y_variances = self.outcome.moments(means, latent_variances.sqrt(), is_warped=self.is_latent)
        y_mean, y_variance = y_means.unflatten(-1, (2, -1))[:, 0], y_variances.unflatten(-1, (2, -1))[:, 1]
        # Deep inside a mass, every node gives the same y. A deviation of zero would claim too much.
        least = _LEAST_VARIANCE * (variance + noise) * self.outcome.warp.least_slope().square()
        return Moments(y_mean, torch.maximum(y_variance, least), mean, variance, noise)
