"""Export of computations that ``torch.export`` cannot follow, such as gradients and GPyTorch's lazy kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from .._utils.inputs import Inputs, Placement, flatten_rows, map_inputs, rows_shape


class RowTraced(nn.Module):
    """A function of each row. For export, the operations on one row are recorded, and replayed on every row.

    Args:
        function: A frozen module from N rows to ``(T, N)``. It is not a submodule: its owner saves and converts it.
        example: Rows of inputs, of which only the shapes and dtypes are kept. Without any, export is refused.
    """

    function: nn.Module

    def __init__(self, function: nn.Module, example: Inputs | None) -> None:
        super().__init__()
        object.__setattr__(self, "function", function)
        self.blank = None if example is None else map_inputs(lambda part: torch.ones_like(part[:1]), example)
        self._traced: nn.Module | None = None
        self._refusal: str | None = None

    def forward(self, x: Inputs) -> Tensor:
        """Return ``(..., T, N)``."""
        return self._replay(x).mT if self._is_exporting() else self.function(x)

    def prepare_to_export(self) -> None:
        """Record the operations, or why they cannot stand for every row."""
        from torch._export.utils import _compiling_state_context
        from torch.fx.experimental.proxy_tensor import make_fx

        if self.blank is None:
            self._refusal = "its rows depend on their batch, or their shape was not saved"
            return
        parts, structure = tree_flatten(
            map_inputs(lambda part: part[0], Placement.of(self.function).inputs(self.blank))
        )
        record = make_fx(
            lambda parts: self._of_row(tree_unflatten(parts, structure)), _error_on_data_dependent_ops=False
        )
        with _compiling_state_context():  # Libraries then take no short cut that depends on a value, as of a mask.
            traced = record(parts)
        if _branches_on_inputs(traced.graph):
            self._refusal = "its network branches on the values of its input. Use torch.where in place of that"
            return
        traced.graph.eliminate_dead_code()
        traced.recompile()
        self._traced = traced

    def _of_row(self, row: Any) -> Tensor:
        return self.function(as_one_row(row)).squeeze(-1)

    def _is_exporting(self) -> bool:
        if self._refusal is not None and torch.compiler.is_exporting():
            raise ValueError(f"This refined model cannot be exported: {self._refusal}.")
        return self._traced is not None and torch.compiler.is_exporting()

    def _replay(self, x: Inputs) -> Tensor:
        assert self._traced is not None
        values = torch._higher_order_ops.map(self._traced, tree_flatten(flatten_rows(x))[0])
        return values.unflatten(0, rows_shape(x))


def as_one_row(row: Any) -> Inputs:
    """Give a row back its dimension of rows."""
    return tree_map(lambda part: part.unsqueeze(0), row)


def _branches_on_inputs(graph: torch.fx.Graph) -> bool:
    """Whether Python read a value that came from the inputs. The graph holds only what one answer led to."""
    aten, from_inputs = torch.ops.aten, set[torch.fx.Node]()
    for node in graph.nodes:
        if node.op == "placeholder" or from_inputs.intersection(node.all_input_nodes):
            from_inputs.add(node)
    reads = (aten._local_scalar_dense.default, aten.equal.default, aten.is_nonzero.default, aten.allclose.default)
    are_foregone = {
        node for node in from_inputs if node.target is aten.equal.default and len(node.all_input_nodes) == 1
    }
    return any(node.target in reads for node in from_inputs - are_foregone)
