"""The scalers of a table's columns, which may hold NaN."""

import torch
from torch import Tensor

from .._tables import InputScaler
from .._utils.memory import by_columns
from .._utils.privacy import roughly
from .._utils.scales import are_close, moments

# Within this many robust deviations of the centre, a column is only shifted and scaled.
_LINEAR_RANGE = 3.0
# The deviation of a standard normal distribution that is clamped to its first and ninth deciles.
_CLAMPED_NORMAL_STDDEV = 0.824


def scaler_of(x: Tensor) -> InputScaler:
    """Return the scaler for these rows. It maps a constant column to zero, whatever that holds later."""
    scaler = InputScaler(x.size(-1), _LINEAR_RANGE).to(x.device)
    scaler.median, scaler.spread = map(Tensor.clone, by_columns(_center_and_spread, x))
    return scaler


def _center_and_spread(x: Tensor) -> Tensor:
    """Both are averages over all rows. A quantile would be one row's value."""
    last = (~x.isnan()).sum(0).sub(1).clamp_min(0)
    low, high = x.sort(0).values.gather(0, (x.new_tensor([[0.1], [0.9]]) * last).round().long()).nan_to_num()
    center, stddev = moments(x.clamp(low, high))
    # In a column that mostly holds one value, such as a rare level's, the unit is a typical step away from it.
    steps = (x - center).abs().masked_fill(are_close(x, center), torch.nan)
    spread = torch.where(are_close(low, high), roughly(steps.nanmedian(0).values), stddev / _CLAMPED_NORMAL_STDDEV)
    return torch.stack([center, spread.nan_to_num(torch.inf)])


def scaler_within(bounds: Tensor) -> InputScaler:
    """Return the scaler for rows that are uniform between the ends ``(2, D)``."""
    scaler = InputScaler(bounds.size(-1), _LINEAR_RANGE).to(bounds.device)
    scaler.median, half_width = moments(bounds)
    scaler.spread = (half_width / 3**0.5).masked_fill(are_close(*bounds), torch.inf)
    return scaler
