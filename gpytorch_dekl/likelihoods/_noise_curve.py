"""The calibrated noise of members that predict their own."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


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
