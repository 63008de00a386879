"""From a regressor's latent function f to the moments of its targets.

    z = f(x) + σ(x)·residual,    σ²(x) = noise(x) + lack_of_fit·extrapolation_variance(x)
    y = a point mass, with probability π(x), or else clamp(round(warp(z)))

The second case is the bulk. Its moments come from quadrature, and those of y from the law of total variance.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...likelihoods import PowerNoise
from .masses import PointMasses
from .outcomes import Outcome

# About the probability beyond an outcome's last node.
_LEAST_VARIANCE = 1e-6
# A fixed number, so that the module can be exported.
_NEWTON_STEPS = 4


class Moments(NamedTuple):
    """Predictions, each ``(T, N)``.

    Attributes:
        mean: The mean of y.
        variance: The variance of y.
        latent_mean: The mean of f.
        latent_variance: The variance of f.
        latent_noise: The noise variance, in the latent function's units.
        bulk_variance: The part of ``variance`` that lies within the bulk.
        mass_probabilities: Those of the point masses, ``(A, T, N)``.
    """

    mean: Tensor
    variance: Tensor
    latent_mean: Tensor
    latent_variance: Tensor
    latent_noise: Tensor
    bulk_variance: Tensor
    mass_probabilities: Tensor

    @classmethod
    def unpack(cls, packed: Tensor) -> "Moments":
        """Undo :meth:`pack`."""
        return cls._make([*packed[: len(cls._fields) - 1], packed[len(cls._fields) - 1 :]])

    def pack(self) -> Tensor:
        """Return one tensor whose last dimension counts the rows."""
        return torch.cat([torch.stack(self[:-1]), self.mass_probabilities])

    @property
    def latent_stddev(self) -> Tensor:
        """The standard deviation of f plus the noise."""
        return (self.latent_variance + self.latent_noise).sqrt()

    @property
    def slope(self) -> Tensor:
        """What turns a latent deviation into one of y."""
        return self.bulk_variance.sqrt() / self.latent_stddev


class ObservationModel(nn.Module):
    """Adds the noise to a latent function, passes it through an :class:`Outcome`, and mixes in any point masses.

    Args:
        num_targets: The number of targets T.
        num_features: The number of the model's features F.
        is_linear: Whether the bulk of y is the latent function plus noise: nothing is warped, rounded or clamped.
        is_latent: Whether the latent function is something other than the mean of the bulk.
        lack_of_fit: Beyond the data, the features cannot follow every function. The noise grows by this part of the
            extrapolation variance, which no update takes away.
        num_masses: The number of point masses A of each target.
        is_correlated: Whether the targets' errors are correlated.
        has_spread: Whether the residuals have been scaled since the fit.

    Attributes:
        departures: Turns squared features into the extrapolation variance, ``(T, F)``. Files know it by this name.
        correlation_root: A root of the correlations of the targets' normal scores, ``(T, T)``.
        spread: The factor by which the outcome's residuals have been scaled, ``(T, 1)``. It leaves the mean too.
    """

    departures: Tensor
    correlation_root: Tensor | None
    spread: Tensor | None

    def __init__(
        self,
        num_targets: int,
        num_features: int,
        *,
        is_linear: bool = True,
        is_latent: bool = False,
        lack_of_fit: float = 0.0,
        num_masses: int = 0,
        is_correlated: bool = False,
        has_spread: bool = False,
    ) -> None:
        super().__init__()
        self.num_targets, self.num_features = num_targets, num_features
        self.is_linear, self.is_latent, self.lack_of_fit = is_linear, is_latent, lack_of_fit
        self.noise, self.outcome = PowerNoise(num_targets, num_features), Outcome(num_targets)
        self.masses = PointMasses(num_masses, num_targets, num_features) if num_masses else None
        self.register_buffer("departures", torch.zeros(num_targets, num_features, dtype=torch.float64))
        self.register_buffer("correlation_root", torch.eye(num_targets, dtype=torch.float64) if is_correlated else None)
        self.register_buffer("spread", torch.ones(num_targets, 1, dtype=torch.float64) if has_spread else None)

    @property
    def num_masses(self) -> int:
        """The number of point masses of each target."""
        return 0 if self.masses is None else len(self.masses.values)

    @property
    def is_correlated(self) -> bool:
        """Whether the targets' errors are correlated."""
        return self.correlation_root is not None

    @property
    def has_spread(self) -> bool:
        """Whether the residuals have been scaled since the fit."""
        return self.spread is not None

    @property
    def mass_values(self) -> Tensor:
        """Where the point masses lie, ``(A, T)``."""
        return self.departures.new_empty(0, self.num_targets) if self.masses is None else self.masses.values

    @property
    def keeps_mean(self) -> bool:
        """Whether the latent function stands for the mean of y."""
        return not self.is_latent and self.masses is None

    def forward(self, features: Tensor, mean: Tensor, variance: Tensor) -> Moments:
        """Take features ``(N, F)`` and latent moments ``(T, N)``."""
        extrapolation_variance, usual_noise = self.departures @ features.square().mT, self.noise(features).mT
        noise = torch.add(usual_noise, extrapolation_variance, alpha=self.lack_of_fit)
        total = variance + noise
        if self.is_linear or not (torch.compiler.is_exporting() or self.has_spread or extrapolation_variance.any()):
            bulk_mean, bulk_variance = self._bulk(mean, total)
        else:
            usual = (variance - extrapolation_variance).clamp_min(0) + usual_noise
            mean, bulk_mean, bulk_variance = self._widened(mean, usual, total)

        if self.masses is None:
            no_masses = mean.new_empty(0, *mean.shape)
            return Moments(bulk_mean, bulk_variance, mean, variance, noise, bulk_variance, no_masses)

        mass_probabilities, values = self.masses(features), self.masses.values.unsqueeze(-1)
        bulk_share = 1 - mass_probabilities.sum(0)
        y_mean = bulk_share * bulk_mean + (mass_probabilities * values).sum(0)
        between = bulk_share * (bulk_mean - y_mean).square() + (mass_probabilities * (values - y_mean).square()).sum(0)
        within = bulk_share * bulk_variance
        return Moments(y_mean, within + between, mean, variance, noise, within, mass_probabilities)

    def _bulk(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the moments of y without the point masses, from the latent ones with the noise."""
        if self.is_linear:
            return mean, variance * self.outcome.residual_moments()[1]
        y_mean, y_variance = self.outcome.moments(mean, variance.sqrt(), is_warped=self.is_latent)
        # Deep inside a mass, every node gives the same y. A deviation of zero would claim too much.
        least = _LEAST_VARIANCE * variance
        least = least * self.outcome.warp.least_slope().square() if self.is_latent else least
        return y_mean, torch.maximum(y_variance, least)

    def _widened(self, mean: Tensor, usual_variance: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the latent mean and the bulk's moments, where the variance is not the usual one."""
        mean = self._recentred(mean, usual_variance, variance)
        return mean, *self._bulk(mean, variance)

    def _recentred(self, mean: Tensor, usual_variance: Tensor, variance: Tensor) -> Tensor:
        """Through a warp or a bound, a wider latent would move the mean of y. A strange input is no reason for that.

        Newton's method finds the latent mean that keeps it. That moves by at most the added deviation, so that an
        interval deep inside a mass still opens.
        """
        spread = 1 if self.spread is None else self.spread
        usual_variance = usual_variance / spread**2
        added = (variance - usual_variance).abs()
        is_wider = (added > _LEAST_VARIANCE * variance).any(0)
        # An export takes all the rows, and not by a slice, which torch 2.7 would put a guard on.
        rows = ... if torch.compiler.is_exporting() else (slice(None), is_wider.nonzero()[:, 0])
        moved = start = mean[rows]
        stddev, reach = variance[rows].sqrt(), spread * (added * is_wider)[rows].sqrt()
        wanted, step = self.outcome.unrounded_mean(start, usual_variance[rows].sqrt()), 1e-3 * stddev
        for _ in range(_NEWTON_STEPS):
            here, above = (self.outcome.unrounded_mean(moved + each, stddev) for each in (0, step))
            change = (step * (wanted - here) / (above - here)).nan_to_num(0, 0, 0)
            moved = (moved + change).clamp(start - reach, start + reach)
        recentred = mean.clone()
        recentred[rows] = moved
        return recentred
