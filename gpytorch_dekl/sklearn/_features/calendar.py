"""The cycles of a date: the time of year, the time of day, the day of the week and the hour."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..._utils.checks import check_width

_HOUR, _DAY, _YEAR = 3600, 86_400, 365.2425 * 86_400
# What Calendar adds for a date: four numbers, the day of the week and the hour.
CALENDAR_LEVELS = (0, 0, 0, 0, 7, 24)


class Calendar(nn.Module):
    """Takes a table in, as float64, and appends each date's position in the year, the day and the week."""

    def __init__(self, in_features: int, dates: Sequence[int]) -> None:
        super().__init__()
        self.in_features, self.dates = in_features, list(dates)

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, D + 6·len(dates))``."""
        check_width(x, self.in_features)
        parts = [x := x.double()]
        for column in self.dates:
            seconds = x[..., column : column + 1]
            for period in (_YEAR, _DAY):
                angle = 2 * math.pi * (seconds % period) / period
                parts += [angle.sin(), angle.cos()]
            parts += [(seconds / _DAY).floor() % 7, (seconds / _HOUR).floor() % 24]
        return torch.cat(parts, dim=-1) if self.dates else x

    def by_column(self, values: Tensor) -> Tensor:
        """Turn a value for each output into one for each column, by adding those of a date's cycles to its own."""
        totals = values[: self.in_features].clone()
        totals[self.dates] += values[self.in_features :].view(len(self.dates), len(CALENDAR_LEVELS)).sum(-1)
        return totals
