"""Monotone, piecewise linear functions of one number, which can be inverted exactly."""

import torch
from torch import Tensor, nn


class MonotoneCurve(nn.Module):
    """For each of T targets, a line through values at even steps. It goes straight on beyond its ends.

    Its methods take and return ``(T, ...)``. A new one is the identity.

    Attributes:
        start: The first knot, ``(T, 1)``.
        step: The distance between knots, ``(T, 1)``.
        values: Strictly increasing, ``(T, NUM_KNOTS)``.
    """

    NUM_KNOTS = 33
    start: Tensor
    step: Tensor
    values: Tensor

    def __init__(self, num_targets: int) -> None:
        super().__init__()
        self.register_buffer("start", torch.zeros(num_targets, 1, dtype=torch.float64))
        self.register_buffer("step", torch.ones(num_targets, 1, dtype=torch.float64))
        self.register_buffer("values", torch.arange(self.NUM_KNOTS, dtype=torch.float64).repeat(num_targets, 1))

    @classmethod
    def through(cls, knots: Tensor, values: Tensor) -> "MonotoneCurve":
        """Return one target's curve. Values that do not rise are raised a little, so that it can be inverted."""
        least_rise = 1e-6 * (values.max() - values.min()) * torch.arange(len(values), device=values.device)
        curve = cls(1)
        curve.start, curve.step = knots[0].view(1, 1), (knots[1] - knots[0]).view(1, 1)
        curve.values = (values - least_rise).cummax(0).values.add(least_rise).unsqueeze(0)
        return curve

    def forward(self, x: Tensor) -> Tensor:
        """Return the values. NaN, as of a missing target, stays NaN."""
        position = (x.flatten(1) - self.start) / self.step
        segment = position.floor().nan_to_num().clamp(0, self.NUM_KNOTS - 2)
        base, rise = self._segments(segment.long())
        return torch.addcmul(base, rise, position - segment).view_as(x)

    def invert(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return where the curve has these values, and its slope there."""
        flat = y.flatten(1).contiguous()
        segment = (torch.searchsorted(self.values, flat) - 1).clamp(0, self.NUM_KNOTS - 2)
        base, rise = self._segments(segment)
        x = self.start + self.step * (segment + (flat - base) / rise)
        return x.view(y.shape), (rise / self.step).view(y.shape)

    def knots(self) -> Tensor:
        """Return ``(T, NUM_KNOTS)``."""
        return self.start + self.step * torch.arange(self.NUM_KNOTS, device=self.step.device)

    def least_slope(self) -> Tensor:
        """Return ``(T, 1)``."""
        return (self.values[:, 1:] - self.values[:, :-1]).amin(-1, keepdim=True) / self.step

    def _segments(self, segment: Tensor) -> tuple[Tensor, Tensor]:
        rises = self.values[:, 1:] - self.values[:, :-1]
        return self.values.gather(-1, segment), rises.gather(-1, segment)


def even_knots(first: Tensor, last: Tensor, count: int = MonotoneCurve.NUM_KNOTS) -> Tensor:
    """Return evenly spaced knots, with both ends."""
    return first + (last - first) * torch.linspace(0, 1, count, dtype=first.dtype, device=first.device)
