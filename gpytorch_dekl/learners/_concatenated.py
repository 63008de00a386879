"""Several networks' features side by side."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._utils.inputs import Inputs, flatten_rows, rows_shape


class Concatenated(nn.Module):
    """Maps ``(..., N, D)`` to the features of all its parts. A part in batch mode gives those of all its members."""

    def __init__(self, parts: Iterable[nn.Module], out_features: int | None = None) -> None:
        super().__init__()
        self.parts, self.out_features = nn.ModuleList(parts), out_features

    def forward(self, x: Inputs) -> Tensor:
        """Run every part on the same rows."""
        rows = flatten_rows(x)
        parts = [part(rows) for part in self.parts]
        # On one row a view costs as much as a layer, so none is made without need.
        features = torch.cat([part if part.dim() == 2 else part.movedim(-2, 0).flatten(1) for part in parts], dim=-1)
        return features if len(shape := rows_shape(x)) == 1 else features.unflatten(0, shape)
