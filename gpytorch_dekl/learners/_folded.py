"""The tangent of the refined states of format 2: each row's whole gradient, folded with random signs. It is frozen."""

import copy
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._utils.inputs import Inputs, at_least_float32, leaves, map_inputs, rows_shape
from .._utils.memory import CHUNK_NUMEL
from ._traced import RowTraced, as_one_row


class FoldedTangent(RowTraced):
    """As :class:`Tangent`, in the parameters of these ``names``."""

    blend: Tensor
    signs: Tensor

    def __init__(
        self, function: nn.Module, example: Inputs | None, names: Sequence[str], blend: Tensor, signs: Tensor
    ) -> None:
        super().__init__(function, example)
        self.names = list(names)
        self.register_buffer("blend", blend)
        self.register_buffer("signs", signs)

    def forward(self, x: Inputs) -> Tensor:
        """Differentiate every row on its own."""
        if self._is_exporting():
            return self._replay(x)
        # A copy that shares the tensors: functional_call swaps them, which another thread must not see.
        tensors = chain(self.function.parameters(), self.function.buffers())
        function = copy.deepcopy(self.function, {id(tensor): tensor for tensor in tensors})
        try:
            gradients = self._all_at_once(function, x)
        except RuntimeError:  # Recurrent layers, Kronecker products and code that branches on its input.
            rows = (map_inputs(lambda part, at=at: part[at], x) for at in range(rows_shape(x)[0]))  # type: ignore[misc]
            gradients = torch.stack([self._by_autograd(function, row) for row in rows])
        return torch.cat([self.function(x).mT, gradients], dim=-1)

    def _of_row(self, row: Any) -> Tensor:
        return torch.cat([super()._of_row(row), self._by_autograd(self.function, row)])

    def _all_at_once(self, function: nn.Module, rows: Inputs) -> Tensor:
        def gradient(row: Any) -> Tensor:
            outputs, backward = torch.func.vjp(partial(_values, function, row), self._weights())[:2]
            return self._fold([backward(blend)[0].values() for blend in self.blend.to(outputs.dtype)])

        gradients = torch.func.vmap(gradient, chunk_size=max(1, CHUNK_NUMEL // self.signs.numel()))
        needs_graph = torch.is_grad_enabled()
        # In inference mode, the vjp of torch 2.7 is silently wrong.
        with torch.inference_mode(False), torch.set_grad_enabled(needs_graph):
            return gradients(map_inputs(torch.clone, rows))

    def _by_autograd(self, function: nn.Module, row: Any) -> Tensor:
        needs_graph = torch.is_grad_enabled() and any(part.requires_grad for part in leaves(row))
        with torch.inference_mode(False), torch.enable_grad():
            weights = {name: weight.detach().requires_grad_() for name, weight in self._weights().items()}
            outputs = _values(function, map_inputs(torch.clone, row), weights)  # Inference tensors cannot be saved.
            backward = partial(torch.autograd.grad, retain_graph=True, create_graph=needs_graph, materialize_grads=True)
            gradients = [backward(outputs, list(weights.values()), blend) for blend in self.blend.to(outputs.dtype)]
        return self._fold(gradients)

    def _weights(self) -> dict[str, Tensor]:
        return {name: self.function.get_parameter(name) for name in self.names}

    def _fold(self, gradients: Sequence[Iterable[Tensor]]) -> Tensor:
        parts = [part.flatten().to(at_least_float32(part.dtype)) for part in chain.from_iterable(gradients)]
        gradient = torch.cat(parts)
        return (pad(gradient, (0, self.signs.numel() - len(gradient))).view(self.signs.shape) * self.signs).sum(0)


def _values(function: nn.Module, row: Any, weights: dict[str, Tensor]) -> Tensor:
    return torch.func.functional_call(function, weights, (as_one_row(row),)).squeeze(-1)
