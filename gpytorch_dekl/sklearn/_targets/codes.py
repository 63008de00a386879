"""Targets that are no measurements: codes that someone has typed, such as -999 or 9999.9."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._utils.scales import extremes

# A number of nines falls short of a power of ten by one of these, as 999, 999.9 and 999.99 do.
NINES = (1, 0.1, 0.01)
# The least such power. Measurements reach 99 and 99.9 too often, as percentages.
_LEAST_POWER = 1000
# A code lies this many times the other values' range beyond them. Nearer, it could be the end of their tail.
_LEAST_GAP = 3


def is_code(y: Tensor, known: Tensor | None = None, shortfalls: Sequence[float] = NINES) -> Tensor:
    """Return which of the targets ``(N, T)`` have the form of a code, and lie far from all that have not.

    Unlike ``far_targets``, which must find the bulk first, this holds for a handful of rows of which most are codes.

    Args:
        y: Targets, which may hold NaN.
        known: Further ordinary values ``(K, T)``, such as the ends of the range so far.
        shortfalls: By how much a code may fall short of a power of ten.
    """
    size = y.double().abs().unsqueeze(-1)
    power = (10 ** size.log10().round()).clamp_min(_LEAST_POWER)
    codes = power - size.new_tensor(shortfalls)
    # A code may have been through float32, in which a long row of nines cannot be told from the power itself.
    has_form = ((size == codes) | ((size == codes.float()) & (size != power))).any(-1)
    others = y.masked_fill(has_form, torch.nan)
    others = others if known is None else torch.cat([others, known])
    low, high = extremes(others)
    nearest = y.clamp(low, high)
    gap = (y - nearest).abs()
    # Prices of 499, 599 and 999 have a narrow range too, so a code must also be of another size or sign.
    return has_form & (gap > _LEAST_GAP * (high - low)) & (gap > nearest.abs()) & others.isfinite().any(0)
