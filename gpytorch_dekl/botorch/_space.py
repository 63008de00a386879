"""A search space of numbers and categories."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._utils.scales import are_close, moments
from ..learners import Concatenated
from ..sklearn import InputScaler, Select

# Each level is a feature, and a fit costs the cube of their number.
_MAX_LEVELS = 1000
# Without bounds, levels come in blocks of this size, with one to spare. So their number does not tell the highest one.
_LEVEL_BLOCK = 16


class OneHot(nn.Module):
    """Gives each level of some columns an indicator. A column's levels are whole numbers from its ``lowest`` on."""

    def __init__(self, columns: Sequence[int], lowest: Sequence[int], num_levels: Sequence[int]) -> None:
        super().__init__()
        self.columns, self.lowest, self.num_levels = list(columns), list(lowest), list(num_levels)

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, sum(num_levels))``. An optimiser's value between two levels is rounded."""
        indicators = []
        for column, lowest, size in zip(self.columns, self.lowest, self.num_levels, strict=True):
            indices = x[..., column].detach().round().long() - lowest
            if (is_unknown := (indices < 0) | (indices >= size)).any():
                raise ValueError(
                    f"Column {column} has the levels {lowest} to {lowest + size - 1}, but X holds "
                    f"{x[..., column][is_unknown][0].item():g} there. Fit with bounds that include every level."
                )
            indicators.append(nn.functional.one_hot(indices, size))
        return torch.cat(indicators, dim=-1).to(x.dtype)


class Space(NamedTuple):
    """How points become inputs: numbers with a variance of 1 over their bounds, and then an indicator for each level.

    Attributes:
        encoder: From points ``(N, D)`` to inputs ``(N, P)``.
        column: For each input, the column that it came from, ``(P,)``.
        ends: Each column's lower and upper end, ``(2, D)``.
    """

    encoder: nn.Module
    column: Tensor
    ends: Tensor

    @classmethod
    def around(
        cls, x: Tensor, bounds: Tensor | None, cat_dims: Sequence[int] | None, earlier: Sequence[Tensor] = ()
    ) -> "Space":
        """Check what the user says of the space of these float64 points. ``earlier`` ones may have further levels."""
        x = torch.cat([x, *earlier])
        categories = _check_cat_dims(cat_dims, x)
        numbers = [column for column in range(x.size(-1)) if column not in categories]
        bounds = None if bounds is None else _check_bounds(bounds, x)
        parts: list[nn.Module] = []
        columns = list(numbers)
        ends = _box_around(x) if bounds is None else bounds.clone()
        if numbers:
            parts.append(nn.Sequential(Select(numbers), _scaler_within(ends[:, numbers])))
        if categories:
            known = x if bounds is None else torch.cat([bounds, *earlier])
            ends[:, categories] = torch.stack(known[:, categories].aminmax(dim=0))
            levels = [_levels(column, ends[:, column], is_open=bounds is None) for column in categories]
            parts.append(OneHot(categories, [each.start for each in levels], [len(each) for each in levels]))
            columns += [column for column, each in zip(categories, levels, strict=True) for _ in each]
        return cls(Concatenated(parts).to(x.device), torch.tensor(columns, device=x.device), ends)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Return the inputs ``(count, P)`` of uniformly random points."""
        low, high = self.ends
        shares = torch.rand(count, len(low), generator=generator, dtype=low.dtype, device=generator.device)
        return self.encoder(low.lerp(high, shares.to(low.device)))


def _scaler_within(bounds: Tensor) -> InputScaler:
    """Return the scaler for points that are uniform between the ends ``(2, D)``."""
    center, half_width = moments(bounds)
    return InputScaler.of(center, (half_width / 3**0.5).masked_fill(are_close(*bounds), torch.inf))


def _box_around(x: Tensor) -> Tensor:
    """Return the ends of a uniform distribution with the points' moments. Their extremes would be single rows'."""
    half_width = 3**0.5 * (x - x[0]).std(0, correction=0)  # The shift makes that of a constant column exactly 0.
    return torch.stack([x.mean(0) - half_width, x.mean(0) + half_width])


def _levels(column: int, ends: Tensor, *, is_open: bool) -> range:
    lowest, highest = (round(end) for end in ends.tolist())
    if (count := highest - lowest + 1) > _MAX_LEVELS:
        raise ValueError(
            f"Column {column} spans {count:,} levels, and the limit is {_MAX_LEVELS:,}. Code its levels as 0, 1, 2, "
            "..., or describe them by numbers."
        )
    if not is_open:
        return range(lowest, highest + 1)
    first_block = 0 if 0 < lowest <= _MAX_LEVELS else lowest // _LEVEL_BLOCK
    last_block = highest // _LEVEL_BLOCK + 1
    return range(first_block * _LEVEL_BLOCK, (last_block + 1) * _LEVEL_BLOCK)


def _check_cat_dims(cat_dims: Sequence[int] | None, x: Tensor) -> list[int]:
    width = x.size(-1)
    given = [] if cat_dims is None else cat_dims.tolist() if hasattr(cat_dims, "tolist") else list(cat_dims)
    indices = range(-width, width)
    if not all(isinstance(each, Integral) and not isinstance(each, bool) and each in indices for each in given):
        raise ValueError(f"cat_dims must list indices among the {width} columns, got {given}.")
    categories = sorted({int(each) % width for each in given})
    for column in categories:
        if (is_fraction := x[:, column] != x[:, column].round()).any():
            raise ValueError(
                f"Column {column} is in cat_dims, but holds {x[is_fraction, column][0].item():g}. Code its levels as "
                "0, 1, 2, ..., and keep input transforms away from it."
            )
    return categories


def _check_bounds(bounds: Tensor, x: Tensor) -> Tensor:
    bounds = torch.as_tensor(bounds, dtype=x.dtype, device=x.device)
    if bounds.shape != (2, x.size(-1)):
        raise ValueError(f"bounds must have shape (2, {x.size(-1)}), lower ends first; got {tuple(bounds.shape)}.")
    if not (valid := bounds.isfinite().all(0) & (bounds[0] <= bounds[1])).all():
        column = int((~valid).nonzero()[0])
        ends = bounds[:, column].tolist()
        raise ValueError(f"bounds must be finite, with the lower ends first, but column {column} has {ends}.")
    return bounds
