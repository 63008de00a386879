"""The calibrated noise of members that predict their own."""

from typing import NamedTuple

import gpytorch
import torch
from gpytorch.constraints import GreaterThan
from torch import Tensor, nn

from ._noise import STOCK_FLOOR
from ._responses import GaussianResponse

# Members that are trained by β-NLL understate how much the noise varies, but not by more than this power.
_MAX_EXPONENT = 1.5


class NoiseCurve(NamedTuple):
    """The noise variance as a floor plus a power of the variance that the members predict.

    Attributes:
        low: The members' log noise is clamped to this and ``high``. Outside the range that was seen, it is a guess
            that exp would magnify.
        high: See ``low``.
        center: The log noise at which the power is ``exp(log_scale)``.
        exponent: How far to follow the members.
        log_scale: See ``center``.
        log_floor: The log of the least variance.
    """

    low: Tensor
    high: Tensor
    center: Tensor
    exponent: Tensor
    log_scale: Tensor
    log_floor: Tensor

    def variance(self, log_noise: Tensor) -> Tensor:
        """Return the calibrated variance."""
        change = self.exponent * (log_noise.clamp(self.low, self.high) - self.center)
        return self.log_floor.exp() + (self.log_scale + change).exp()

    def times(self, factor: Tensor) -> "NoiseCurve":
        """Return the curve of a multiple of the variance."""
        return self._replace(log_scale=self.log_scale + factor.log(), log_floor=self.log_floor + factor.log())


class PowerNoise(nn.Module):
    """Maps a model's features ``(..., N, F)`` to noise variances ``(..., N, T)``, in the target's units.

    Attributes:
        weight: Turns the features into the members' log noise: ``(T, F)``.
    """

    weight: Tensor

    def __init__(self, num_targets: int, num_features: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(num_targets, num_features, dtype=torch.float64))
        for name in NoiseCurve._fields:
            self.register_buffer(name, torch.zeros(num_targets, dtype=torch.float64))

    @classmethod
    def of(cls, weight: Tensor, curve: NoiseCurve) -> "PowerNoise":
        """Return the noise with these values."""
        noise = cls(*weight.shape).to(weight.device)
        noise.load_state_dict({"weight": weight, **curve._asdict()})
        return noise

    def forward(self, features: Tensor) -> Tensor:
        """Read the members' log noise, and calibrate it."""
        curve = NoiseCurve(*(getattr(self, name) for name in NoiseCurve._fields))
        return curve.variance(features @ self.weight.mT)


class WithLogNoise(PowerNoise):
    """Maps F features to the same, followed by the logarithm of one target's noise variance."""

    def __init__(self, in_features: int) -> None:
        super().__init__(1, in_features)
        self.in_features = in_features

    def forward(self, features: Tensor) -> Tensor:
        """Append the feature."""
        return torch.cat([features, super().forward(features).log()], dim=-1)


class CurveResponse(GaussianResponse):
    """Gaussian noise that follows a :class:`NoiseCurve`. The targets are packed with the members' log noise.

    Args:
        log_noise: That of some rows, ``(N, T)``, which sets the curve's range.
        weight: Theirs, ``(N,)``, summing to 1.
    """

    parameter_unit = 4.0  # Nothing has fitted the curve before its calibration.

    def __init__(self, log_noise: Tensor, weight: Tensor) -> None:
        super().__init__(gpytorch.Module())
        self.has_known_noise = True
        middle = weight @ log_noise
        reach = 3 * (weight @ (log_noise - middle).square()).sqrt()
        self.range = middle - reach, middle + reach, (weight.log()[:, None] + log_noise).logsumexp(0)
        self.likelihood.register_parameter("raw_exponent", nn.Parameter(torch.zeros_like(middle)))
        self.likelihood.register_parameter("raw_noise", nn.Parameter(middle.new_zeros(2, len(middle))))
        self.likelihood.register_constraint("raw_noise", GreaterThan(STOCK_FLOOR).to(middle))

    @property
    def curve(self) -> NoiseCurve:
        """That of the present parameters."""
        log_scale, log_floor = self.likelihood.raw_noise_constraint.transform(self.likelihood.raw_noise).log()
        # The floor starts well below the rest.
        return NoiseCurve(*self.range, _MAX_EXPONENT * self.likelihood.raw_exponent.sigmoid(), log_scale, log_floor - 2)

    def noise(self, y: Tensor) -> Tensor:
        """See :class:`GaussianResponse`."""
        return self.curve.variance(y.chunk(2, dim=-1)[1])
