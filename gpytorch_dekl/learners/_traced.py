"""Export of computations that ``torch.export`` cannot follow, such as ``torch.func`` and GPyTorch's lazy kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from .._utils.inputs import Inputs, Placement, flatten_rows, map_inputs, rows_shape


class RowTraced(nn.Module):
    """A function of each row. For export, the operations on one row are recorded, and replayed on every row.

    Args:
        function: A frozen module from N rows to ``(T, N)``. It is not a submodule: its owner saves and converts it.
        example: Rows of inputs. Only their shapes and dtypes are kept.
    """

    function: nn.Module

    def __init__(self, function: nn.Module, example: Inputs) -> None:
        super().__init__()
        object.__setattr__(self, "function", function)
        self._blank_row = map_inputs(lambda part: torch.ones_like(part[0]), flatten_rows(example))
        self._traced: nn.Module | None = None

    def forward(self, x: Inputs) -> Tensor:
        """Return ``(..., T, N)``."""
        return self._replay(x).mT if self._is_exporting() else self.function(x)

    def prepare_to_export(self) -> None:
        """Record the operations."""
        from torch.fx.experimental.proxy_tensor import make_fx

        parts, structure = tree_flatten(Placement.of(self.function).inputs(self._blank_row))
        record = make_fx(
            lambda parts: self._of_row(tree_unflatten(parts, structure)), _error_on_data_dependent_ops=False
        )
        traced = record(parts)
        traced.graph.eliminate_dead_code()  # Checks of values, whose answers went to Python.
        traced.recompile()
        self._traced = traced

    def _of_row(self, row: Any) -> Tensor:
        return self.function(as_one_row(row)).squeeze(-1)

    def _is_exporting(self) -> bool:
        return self._traced is not None and torch.compiler.is_exporting()

    def _replay(self, x: Inputs) -> Tensor:
        assert self._traced is not None
        values = torch._higher_order_ops.map(self._traced, tree_flatten(flatten_rows(x))[0])
        return values.unflatten(0, rows_shape(x))


def as_one_row(row: Any) -> Inputs:
    """Give a row back its dimension of rows."""
    return tree_map(lambda part: part.unsqueeze(0), row)
