"""BoTorch casts a model to the dtype of whatever points it is shown. Here the points rise to the model's instead."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn


class KeepsPrecision(nn.Module):
    """A module that ``to`` can move and widen, but never round: that would shift the posterior for good."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def without_rounding(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if result.element_size() < tensor.element_size() else result

        return super()._apply(without_rounding, recurse)


def widen(x: Tensor, module: nn.Module) -> Tensor:
    """Return ``x`` in the module's dtype, if that is the wider one."""
    if x.dtype == torch.float64:  # None is wider, and the walk through the module would slow every posterior.
        return x
    held = (tensor for tensor in chain(module.parameters(), module.buffers()) if tensor.is_floating_point())
    return x.to(torch.promote_types(x.dtype, next(held, x).dtype))
