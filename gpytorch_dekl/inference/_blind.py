"""Features of any inputs that owe nothing to a network. With no held-out rows, a model on them sets the error bars."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._utils.inputs import Inputs, leaves
from .._utils.layouts import Joined
from .._utils.random import fill_normal
from ..learners import Standardized
from ._features import matern_features

# The length of a token's random vector. Their sum keeps most of what a bag of a few dozen words says.
_TOKEN_WIDTH = 256


class BlindFeatures(nn.Module):
    """Maps N rows to a constant and a Fourier block, as the last columns of a refined model's features are.

    Numbers stand as they are, or if their shapes vary, as sums over their steps. Integers stand as a bag of
    tokens. Of rows that are joined in a batch nothing stands, so their model is the targets' mean.
    """

    def __init__(self, sample: list[Inputs], targets: Tensor, generator: torch.Generator) -> None:
        super().__init__()
        shapes = zip(*([part.shape[1:] for part in leaves(x)] for x in sample), strict=True)
        self._are_alike = [len(set(of_part)) == 1 for of_part in shapes]
        self._rates = 100 * fill_normal(targets.new_empty(_TOKEN_WIDTH), generator)
        columns = torch.cat([self._columns(x) for x in sample])
        self.units = Standardized.of_columns(columns)
        self.fourier, _ = matern_features(self.units(columns), targets, generator)

    def forward(self, x: Inputs) -> Tensor:
        """Compute the features."""
        return pad(self.fourier(self.units(self._columns(x))), (1, 0), value=1)

    def _columns(self, x: Any) -> Tensor:
        if isinstance(x, Joined):
            return self._rates.new_zeros(len(x.keys), 1)
        columns = []
        for part, is_alike in zip(leaves(x), self._are_alike, strict=True):
            values = part.reshape(len(part), -1).to(self._rates.dtype)
            if not part.is_floating_point():  # The sine leaves out padding with zeros.
                columns.append(sum((token[:, None] * self._rates).sin() for token in values.mT))
            else:
                columns.append(
                    values if is_alike else values.view(len(part), -1, part.size(-1) if part.dim() == 3 else 1).sum(1)
                )
        return torch.cat(columns, dim=-1)  # type: ignore[arg-type]
