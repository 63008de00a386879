"""The gradient of a trained function in the weights of its layers, as features: the neural tangent features.

For one row, a linear layer's gradient is ∂f/∂W = Σ g·hᵀ over any positions, where h is its input and g the gradient at
its output. One pass each way gives both for all rows. Each is projected on its leading directions before they are
multiplied.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._utils.inputs import Inputs, leaves, map_inputs, split_rows
from ._hooks import Layer, grad_outputs_at, recording, set_recording_hook
from ._traced import RowTraced, as_one_row

# The choice of backends holds for the whole process. Two threads that made it at once would put back each other's.
_CHOICE_OF_BACKENDS = threading.RLock()


class LayerBases(nn.Module):
    """The directions that are kept of one layer, which has G groups of weights.

    Args:
        name: The layer's, in the function.
        row_dim: The dimension that counts rows in its values ``(G, ..., width)``.
        reads_output: See :class:`Layer`.
        of_inputs: The basis of the inputs, ``(G, in + 1, R)``. The last entry is the bias's.
        of_slopes: The basis of the output gradients, ``(B, G, out, S)``, for B blends of the function's outputs.
    """

    of_inputs: Tensor
    of_slopes: Tensor

    def __init__(self, name: str, row_dim: int, reads_output: bool, of_inputs: Tensor, of_slopes: Tensor) -> None:
        super().__init__()
        self.name, self.row_dim, self.reads_output = name, row_dim, reads_output
        self.register_buffer("of_inputs", of_inputs.contiguous())
        self.register_buffer("of_slopes", of_slopes.contiguous())

    @property
    def width(self) -> int:
        """The number of its features, G·S·R."""
        return self.of_inputs[:, 0].numel() * self.of_slopes.size(-1)

    def forward(self, inputs: Tensor, grad_outputs: Tensor, num_rows: int) -> Tensor:
        """Multiply out the coordinates of one call, to ``(N, G·S·R)``."""
        inputs, grad_outputs = (self._by_row(part, num_rows) for part in (inputs, grad_outputs))
        return (grad_outputs.mT * inputs if inputs.size(-2) == 1 else grad_outputs.mT @ inputs).flatten(1)

    def project_grad_outputs(self, grad_outputs: Tensor, blend: int) -> Tensor:
        """Return one blend's part of the coordinates of output gradients ``(G, ..., out)``."""
        projected = grad_outputs.flatten(1, -2).to(self.of_slopes.dtype) @ self.of_slopes[blend]
        return projected.unflatten(1, grad_outputs.shape[1:-1])

    def _by_row(self, values: Tensor, num_rows: int) -> Tensor:
        """Return ``(N, G, positions, width)``."""
        return values.movedim(self.row_dim, 1).reshape(len(values), num_rows, -1, values.size(-1)).transpose(0, 1)


class Tangent(RowTraced):
    """Maps N rows to the function's T outputs followed by its gradient, ``(N, T + F)``. It is differentiable in x.

    Args:
        function: A frozen module from N rows to ``(T, N)``.
        example: Rows of inputs, for export.
        blend: The B sums of the outputs that are differentiated, ``(B, T)``.
        layers: Those in whose weights it differentiates. With none, the outputs stand for the gradient.
    """

    blend: Tensor

    def __init__(
        self, function: nn.Module, example: Inputs | None, blend: Tensor, layers: Sequence[LayerBases]
    ) -> None:
        super().__init__(function, example)
        self.layers: Any = nn.ModuleList(layers)
        self.register_buffer("blend", blend)
        for bases in layers:
            set_recording_hook(function.get_submodule(bases.name))

    def forward(self, x: Inputs) -> Tensor:
        """Run the function once, and go back through it once for each blend."""
        return self._replay(x) if self._is_exporting() else self._of_rows(x)

    def _of_row(self, row: Any) -> Tensor:
        return self._of_rows(as_one_row(row)).squeeze(0)

    def _of_rows(self, x: Inputs) -> Tensor:
        if not self.layers:
            return self.function(x).mT.repeat(1, 2).to(self.blend.dtype)
        needs_graph = torch.is_grad_enabled() and any(getattr(part, "requires_grad", False) for part in leaves(x))
        bases = {Layer(self.function.get_submodule(each.name), each.reads_output): each for each in self.layers}

        def keep(layer: Layer, inputs: Tensor) -> Tensor:
            # An activation checkpoint must save the same tensors when it runs again, so nothing here may save one.
            return inputs.clone() if needs_graph else layer.project(inputs.detach(), bases[layer].of_inputs)

        backends = _twice_differentiable() if needs_graph else nullcontext()
        with backends, recording({layer: partial(keep, layer) for layer in bases}) as calls:
            outputs = self.function(map_inputs(outside_inference_mode, x))
            calls = list(calls)
            grad_outputs: list[Any] = [0] * len(calls)
            for index, blend in enumerate(self.blend):
                found = grad_outputs_at(calls, outputs, blend[:, None], create_graph=needs_graph)
                for at, (call, grad_output) in enumerate(zip(calls, found, strict=True)):
                    grad_outputs[at] = grad_outputs[at] + bases[call.layer].project_grad_outputs(grad_output, index)

        num_rows = outputs.size(-1)
        sizes = [each.size(bases[call.layer].row_dim) for call, each in zip(calls, grad_outputs, strict=True)]
        if any(size % num_rows for size in sizes):  # A layer got only some rows, as an expert of a mixture does.
            return torch.cat([self._of_rows(row) for row in split_rows(x, 1)])
        if needs_graph:
            calls = [call._replace(kept=call.layer.project(call.kept, bases[call.layer].of_inputs)) for call in calls]
        columns = [(outputs if needs_graph else outputs.detach()).mT]
        for layer, own in bases.items():  # A layer may have run many times, or never.
            zero = own.of_inputs.new_zeros(num_rows, own.width)
            terms = (own(call.kept, each, num_rows) for call, each in zip(calls, grad_outputs) if call.layer == layer)  # noqa: B905
            columns.append(sum(terms, zero))
        return torch.cat(columns, dim=-1)


@contextmanager
def _twice_differentiable() -> Iterator[None]:
    """Use torch's plain layers. Fused attention and cuDNN's recurrent layers have no second derivative."""
    with _CHOICE_OF_BACKENDS, sdpa_kernel(SDPBackend.MATH):
        was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            yield
        finally:
            torch.backends.cudnn.enabled = was_enabled


def outside_inference_mode(part: Any) -> Any:
    """Return a tensor that autograd may save."""
    return part.clone() if isinstance(part, Tensor) and part.is_inference() else part
