"""Standard units for columns: z = (x - center) / scale."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.inputs import from_array, named_leaves
from .._utils.scales import are_close, extremes, moments

# Up to this many columns are measurements, each with its own spread and length scale. More are pixels or an embedding.
_MAX_TABLE_WIDTH = 64
# A value is far if it lies this many times the range of the rest beyond that. For normal values it is 30 deviations.
_FAR_RANGES = 5.0
# The rest of a column lacks one value in 100 at each end: at least one, and at most this many.
_MAX_FAR_VALUES = 4
# A column that held far values is clamped at this many deviations.
_LIMIT = 20.0
# Rounding may move a value by this part of its column's deviation.
_ROUNDING_TOLERANCE = 1e-3


class Standardized(nn.Module):
    """Maps columns ``(..., N, D)`` to standard units.

    Attributes:
        center: With ``scale``, ``(D,)``.
        limit: The largest size of each standardised column, or ``None`` if no column has one.
        fills: Whether NaN becomes the centre.
    """

    center: Tensor
    scale: Tensor
    limit: Tensor | None

    def __init__(self, center: Tensor, scale: Tensor, limit: Tensor | None = None, *, fills: bool = True) -> None:
        super().__init__()
        self.fills = fills
        for name, value in {"center": center, "scale": scale, "limit": limit}.items():
            self.register_buffer(name, value)

    @classmethod
    def with_one_scale(cls, sample: Tensor) -> "Standardized":
        """Centre the columns of ``(N, D)``, and give them a mean variance of 1."""
        center, scale = _center_and_scale(sample)
        common = scale.square().mean().sqrt()
        is_rounding = common <= 10 * torch.finfo(common.dtype).eps * center.abs().max()
        return cls(center, common.masked_fill(is_rounding, 1).expand_as(center).clone())

    @classmethod
    def of_columns(
        cls, sample: Tensor, *, fills: bool = True, clamps: bool = False, codes: Sequence[int] = ()
    ) -> "Standardized":
        """Return the same map in any units of the columns ``(N, D)``.

        Args:
            sample: Some rows. A wide table is scaled by its ranges, as deviations would magnify its rare bits.
            fills: Whether NaN becomes the centre.
            clamps: Whether a column that holds far values is clamped, so that those do not flatten the others.
            codes: The columns that number levels, and stay as they are.
        """
        is_far = torch.zeros_like(sample, dtype=torch.bool)
        if clamps:
            clamped = sample.clamp(*far_bounds(sample))
            is_far, sample = (clamped - sample).abs() > 0, clamped
        center, scale = _center_and_scale(sample)
        if sample.size(-1) > _MAX_TABLE_WIDTH:
            low, high = extremes(sample)
            ranges = (high - low).where(high > low, (high - low)[high > low].median().nan_to_num(1))
            scale = ranges * (scale / ranges).square().mean().sqrt()
        center[list(codes)], scale[list(codes)], is_far[:, list(codes)] = 0, 1, False
        limit = torch.full_like(scale, _LIMIT).where(is_far.any(0), torch.inf) if is_far.any() else None
        return cls(center, scale.masked_fill(scale == 0, 1), limit, fills=fills)

    def forward(self, x: Tensor) -> Tensor:
        """Return z."""
        return standardize(x.where(~x.isnan(), self.center) if self.fills else x, self.center, self.scale, self.limit)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.limit = torch.empty_like(self.scale) if f"{prefix}limit" in state_dict else None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def standardize(x: Tensor, center: Tensor, scale: Tensor, limit: Tensor | None) -> Tensor:
    """Return z, within any limit."""
    z = (x - center) / scale
    return z if limit is None else z.clamp(-limit, limit)


def far_bounds(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values ``(D,)`` beyond which one is far from its column. One that mostly holds one value has none."""
    last = (~sample.isnan()).sum(0).sub(1).clamp_min(0)
    tail = (last // 100 + 1).clamp_max(_MAX_FAR_VALUES).minimum(last // 2)
    low, high = sample.sort(0).values.gather(0, torch.stack([tail, last - tail]))
    reach = (_FAR_RANGES * (high - low)).masked_fill(are_close(low, high), torch.inf)
    return low - reach, high + reach


def first_rounded(sample: Any, dtype: torch.dtype) -> str | None:
    """Name the first part of ``(x, y)`` that varies too little, for its size, to be held in this dtype."""
    for name, part in (*named_leaves(sample[0]), ("y", sample[1])):
        if (
            isinstance(values := from_array(part), Tensor)
            and values.dtype == torch.float64
            and values.dim()
            and len(values)
        ):
            values = values.detach()[:: 1 + values.numel() // 2**20]  # A table on disk must not be copied whole.
            columns = values.reshape(-1, values.size(-1) if values.dim() > 1 else 1)
            if ((columns.to(dtype) - columns).abs() > _ROUNDING_TOLERANCE * moments(columns)[1]).any():
                return name
    return None


def has_large_offset(state: Mapping[str, Any], prefix: str = "") -> bool:
    """Whether a state dict has the units of float64 data that float32 would round too coarsely."""
    least = _ROUNDING_TOLERANCE / torch.finfo(torch.float32).eps
    names = [name for name in state if name.startswith(prefix) and name.endswith("center")]
    units = [(state[name], state.get(name.removesuffix("center") + "scale", torch.inf)) for name in names]
    return any(center.dtype == torch.float64 and (center.abs() > least * scale).any() for center, scale in units)


def _center_and_scale(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and deviation. That of a constant is 0."""
    center, scale = moments(sample.double())
    return center.to(sample.dtype), scale.to(sample.dtype).masked_fill(are_close(*extremes(sample)), 0)
