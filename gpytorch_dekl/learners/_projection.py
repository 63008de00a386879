"""A fixed linear map that is chosen from a sample of rows."""

import torch
from torch import Tensor

from .._utils.random import fill_normal

# The part of a projection's outputs that are random blends of all but the leading directions.
_RANDOM_PART = 0.25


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
