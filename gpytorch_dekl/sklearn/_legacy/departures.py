"""The extrapolation features of formats 2 and 3, which also knew a column's inner gaps. They are frozen."""

import torch
from torch import Tensor

from .._features.extrapolation import ExtrapolationFeatures


class Departures(ExtrapolationFeatures):
    """Here ``low`` and ``high`` are the ends of each column's empty intervals, ``(num_gaps, D)``.

    The first two intervals lie below and above all values. A distance inside the others counts ``inner_factor`` times.
    Format 2 has no ramp, so its ``local_slope`` and ``roughness`` are zero and are not saved.
    """

    def __init__(
        self, in_features: int, num_gaps: int, out_features: int, inner_factor: float, has_ramp: bool = False
    ) -> None:
        super().__init__(in_features, out_features)
        self.num_gaps, self.inner_factor, self.has_ramp = num_gaps, inner_factor, has_ramp
        self.low, self.high = self.low.repeat(num_gaps, 1), self.high.repeat(num_gaps, 1)
        for name in ("local_slope", "roughness"):
            self.register_buffer(name, getattr(self, name), persistent=has_ramp)

    def distance(self, x: Tensor) -> Tensor:
        """Return the signed distance outside the range, plus the weighted depth in any inner gap."""
        depths = torch.minimum(x.unsqueeze(-2) - self.low, self.high - x.unsqueeze(-2)).clamp_min(0)
        return depths[..., 1, :] - depths[..., 0, :] + self.inner_factor * depths[..., 2:, :].sum(-2)

    def extend(self, column: int, high: float) -> None:
        """Move the start of the interval above all values."""
        self.low[1, column] = high
