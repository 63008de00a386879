"""The one kind of target that is no measurement: a code of nines, such as -999 or 9999.9."""

import torch
from torch import Tensor

# In hundredths: three nines or more before the point, and up to two after it.
_NINES = [100 * 10**digits - last for digits in range(3, 13) for last in (100, 10, 1)]
# A code lies this many times the other values' range beyond them. Nearer, it could be the end of their tail.
_FAR = 3


def is_missing_code(y: Tensor, known: Tensor | None = None) -> Tensor:
    """Return which of the targets ``(N, T)`` are numbers of nines that lie far from all other values.

    Args:
        y: Targets, which may hold NaN.
        known: Further ordinary values ``(K, T)``, such as the ends of the range so far.
    """
    hundredths = (100 * y.double().abs()).round()
    is_nines = torch.isin(hundredths, hundredths.new_tensor(_NINES))
    others = y.masked_fill(is_nines, torch.nan)
    others = others if known is None else torch.cat([others, known])
    low = others.nan_to_num(torch.inf).amin(0)
    high = others.nan_to_num(-torch.inf).amax(0)
    nearest = y.clamp(low, high)
    gap = (y - nearest).abs()
    # Prices of 499, 599 and 999 have a narrow range too, so a code must also be of another size or sign.
    return is_nines & (gap > _FAR * (high - low)) & (gap > nearest.abs())
