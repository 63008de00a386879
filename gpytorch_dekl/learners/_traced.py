"""Export of computations that ``torch.export`` cannot follow, such as gradients and GPyTorch's lazy kernels."""

from operator import attrgetter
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

    Attributes:
        may_compare: Whether the function calls ``torch.equal`` only to take a short cut, as GPyTorch's kernels do.
    """

    function: nn.Module
    may_compare = False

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
        if _branches_on_inputs(traced, may_compare=self.may_compare):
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


def _branches_on_inputs(traced: torch.fx.GraphModule, *, may_compare: bool) -> bool:
    """Whether Python read a value that came from the inputs. The graph holds only what one answer led to."""
    aten, from_inputs = torch.ops.aten, set[torch.fx.Node]()
    for node in traced.graph.nodes:
        if node.op == "placeholder" or from_inputs.intersection(node.all_input_nodes):
            from_inputs.add(node)

    def is_foregone(comparison: torch.fx.Node) -> bool:
        """A tensor always equals itself, and never one of another shape."""
        operands = comparison.all_input_nodes
        values = [
            attrgetter(str(each.target))(traced) if each.op == "get_attr" else each.meta["val"] for each in operands
        ]
        return may_compare or len({value.shape for value in values}) == len(values)

    reads = (aten._local_scalar_dense.default, aten.is_nonzero.default, aten.allclose.default)
    return any(
        node.target in reads or (node.target is aten.equal.default and not is_foregone(node)) for node in from_inputs
    )
