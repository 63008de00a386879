"""Features that are zero wherever a column has had data."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad


class Departures(nn.Module):
    """How far each column lies from all its training values, in units of the error that this may bring.

    With standard normal weights they add a variance that keeps growing, as the error of a trend does. Columns take
    turns among the features, so a wide table has no more of them.

    Args:
        in_features: D.
        num_gaps: The number of intervals for each column, with the two beyond its ends.
        out_features: The number of features.
        inner_factor: How many times the slope holds between values.
        has_ramp: Whether it has the last two attributes.

    Attributes:
        low: With ``high``, each column's empty intervals, ``(num_gaps, D)``. The first two lie below and
            above all values.
        slope: The error for each unit of distance from an interval's nearer end, ``(D,)``.
        limit: The most that a column gives, ``(D,)``.
        if_missing: What NaN gives, ``(D,)``.
        local_slope: The error also grows this fast, ``(D,)``: a rough effect, as of a subject's number, is soon lost.
        roughness: The most that ``local_slope`` gives, ``(D,)``.
    """

    low: Tensor
    high: Tensor
    slope: Tensor
    limit: Tensor
    if_missing: Tensor
    local_slope: Tensor
    roughness: Tensor

    def __init__(
        self, in_features: int, num_gaps: int, out_features: int, inner_factor: float, has_ramp: bool = False
    ) -> None:
        super().__init__()
        self.in_features, self.num_gaps, self.out_features = in_features, num_gaps, out_features
        self.inner_factor, self.has_ramp = inner_factor, has_ramp
        for name in ("low", "high"):
            self.register_buffer(name, torch.zeros(num_gaps, in_features, dtype=torch.float64))
        for name in ("slope", "limit", "if_missing", *("local_slope", "roughness") * has_ramp):
            self.register_buffer(name, torch.zeros(in_features, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, out_features)``."""
        values = x.nan_to_num().unsqueeze(-2)
        depths = torch.minimum(values - self.low, self.high - values).clamp_min(0)
        distance = depths[..., 1, :] - depths[..., 0, :] + self.inner_factor * depths[..., 2:, :].sum(-2)
        errors = (self.slope * distance).clamp(-self.limit, self.limit)
        if self.has_ramp:
            errors = errors + (self.local_slope * distance).clamp(-self.roughness, self.roughness)
        errors = torch.where(x.isnan(), self.if_missing, errors)
        if self.in_features == self.out_features:
            return errors
        turns = pad(errors, (0, -self.in_features % self.out_features)).unflatten(-1, (-1, self.out_features))
        return torch.linalg.vector_norm(turns, dim=-2)  # In a plain sum, two departures could cancel.
