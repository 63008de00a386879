"""The scales of columns and targets, which may hold NaN."""

import torch
from torch import Tensor

# A constant target has no spread, so its scale is this part of its size. Zero has no size either.
_CONSTANT_SCALE, _ZERO_SCALE = 1e-3, 1e-12


def moments(values: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the weighted mean and standard deviation of each column."""
    share = ~values.isnan() * (values.new_ones(1) if weight is None else weight[:, None])
    share, (low, high) = share / share.sum(0), extremes(values)
    constant = are_close(low, high)
    mean = torch.where(constant, low, (share * values).nansum(0))
    stddev = (share * (values - mean).square()).nansum(0).sqrt()
    return mean, torch.where(constant, torch.where(mean == 0, _ZERO_SCALE, _CONSTANT_SCALE * mean.abs()), stddev)


def extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's least and largest value. Both are 0 if it has none."""
    is_missing = values.isnan()
    low, high = values.masked_fill(is_missing, torch.inf).amin(0), values.masked_fill(is_missing, -torch.inf).amax(0)
    return low.nan_to_num(posinf=0), high.nan_to_num(neginf=0)


def lower_median(values: Tensor) -> Tensor:
    """Return each column's median without its NaN. Of an even number of values it is the lower of the middle two."""
    return values.nanquantile(0.5, 0, interpolation="lower")


def normal_scores(values: Tensor) -> Tensor:
    """Return the standard normal quantiles at the ranks of values ``(N,)``. Ties share one, and NaN gets 0."""
    ordered = values[~values.isnan()].sort().values
    ranks = sum(torch.searchsorted(ordered, values.contiguous(), side=side) for side in ("left", "right"))
    return torch.special.ndtri(torch.as_tensor(ranks).double() / (2 * len(ordered))).masked_fill(values.isnan(), 0)


def are_close(first: Tensor, second: Tensor) -> Tensor:
    """Whether two values differ only by rounding, as 0.3 and 0.1 + 0.2 do."""
    return (second - first).abs() <= 8 * torch.finfo(second.dtype).eps * second.abs()
