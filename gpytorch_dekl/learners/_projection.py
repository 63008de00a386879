"""Fixed affine maps that are chosen from a sample of rows."""

import torch
from torch import Tensor, nn

from .._utils.random import fill_normal
from .._utils.scales import extremes

# The part of a projection's outputs that are random blends of all but the leading directions.
_RANDOM_PART = 0.25
# Up to this many columns are measurements, each with its own spread and length scale. More are pixels or an embedding.
MAX_TABLE_WIDTH = 64


class Standardized(nn.Module):
    """Centres columns and scales them to a mean variance of 1.

    Args:
        sample: Rows ``(N, D)``.
        by_column: Whether each column has its own scale. That would magnify the rare bits of a fingerprint.
        fills: Whether NaN becomes the centre.
    """

    center: Tensor
    scale: Tensor

    def __init__(self, sample: Tensor, *, by_column: bool, fills: bool = True) -> None:
        super().__init__()
        self.fills = fills
        center = sample.double().nanmean(0).nan_to_num()
        variance = (sample - center).square().nanmean(0).nan_to_num()
        variance = variance if by_column else variance.mean().expand_as(variance)
        is_constant = variance.sqrt() <= torch.finfo(sample.dtype).eps * center.abs()
        self.register_buffer("center", center.to(sample.dtype))
        self.register_buffer("scale", variance.sqrt().masked_fill(is_constant, 1).to(sample.dtype))

    @classmethod
    def of_columns(cls, sample: Tensor, *, fills: bool = True) -> "Standardized":
        """Return the same map in any units of the columns. Many are scaled by their ranges, which rare bits share."""
        if sample.size(-1) <= MAX_TABLE_WIDTH:
            return cls(sample, by_column=True, fills=fills)
        low, high = extremes(sample)
        varies = high > low
        ranges = (high - low).where(varies, (high - low)[varies].median().nan_to_num(1))
        units = cls(sample / ranges, by_column=False, fills=fills)
        units.center, units.scale = units.center * ranges, units.scale * ranges
        return units

    def forward(self, x: Tensor) -> Tensor:
        """Scale ``(..., N, D)``."""
        return ((torch.where(x.isnan(), self.center, x) if self.fills else x) - self.center) / self.scale


def projection_for(sample: Tensor, width: int, generator: torch.Generator) -> Tensor:
    """Return a matrix ``(D, width)`` that shortens rows like the sample's ``(N, D)``, and keeps their inner products.

    It keeps the sample's leading directions. Random blends stand for the others, which is where new rows differ.
    """
    centred = sample - sample.mean(0)
    num_leading = min(len(sample), round((1 - _RANDOM_PART) * width))
    _, combinations = torch.linalg.eigh((centred @ centred.mT).double())
    leading = torch.linalg.qr(centred.mT @ combinations.flip(-1)[:, :num_leading].to(sample.dtype)).Q
    blends = fill_normal(sample.new_empty(sample.size(-1), width - num_leading), generator)
    blends = (blends - leading @ (leading.mT @ blends)) / blends.size(-1) ** 0.5
    return torch.cat([leading, blends], dim=-1)
