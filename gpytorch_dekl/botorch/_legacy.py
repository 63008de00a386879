"""What only the surrogates of formats 1 and 2 held. It is frozen."""

from typing import Any

import torch
from torch import Tensor, nn

from .._utils.scales import are_close, extremes


class Radius(nn.Module):
    """One feature: the mean square of standardised columns, less its expectation, times ``scale``. Of format 1."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, 1)``."""
        return self.scale * (x.square().mean(-1, keepdim=True) - 1)


def migrate_record(state: dict[str, Any], prefix: str) -> None:
    """Replace a record of format 2, which held 16 of each outcome's values, by today's."""
    if f"{prefix}values" in state:
        values = state.pop(f"{prefix}values")
        is_flat = are_close(*extremes(values))
        state[f"{prefix}center"] = torch.where(is_flat, values[0], values.mean(0))
        state[f"{prefix}nugget"] = state.pop(f"{prefix}misfit")
        state[f"{prefix}is_flat"] = is_flat
