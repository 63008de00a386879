"""The gradient of a trained function in its own parameters, as features."""

import copy
import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .._utils.inputs import Inputs, at_least_float32, flatten_rows, leaves, map_inputs, rows_shape
from .._utils.random import fill_normal
from ._traced import RowTraced, as_one_row

# Longer gradients are folded to this length with random signs, which keeps their inner products to about 2%.
_MAX_WIDTH = 4096
# Each of these costs a backward pass. More outputs are blended at random into this many.
_MAX_GRADIENTS = 3
# The numbers in the unfolded gradients of the rows that are differentiated together.
_CHUNK_NUMEL = 2**23


class Tangent(RowTraced):
    """Maps ``(..., N, D)`` to each row's gradient, ``(..., N, F)``. It is differentiable in x.

    Args:
        function: A frozen module from N rows to ``(T, N)``.
        names: The parameters in which to differentiate.
        example: One row of inputs. Only its shapes and dtypes are kept.
        generator: The source of the signs and the blend.
    """

    blend: Tensor
    signs: Tensor

    def __init__(self, function: nn.Module, names: Sequence[str], example: Inputs, generator: torch.Generator) -> None:
        super().__init__(function, example)
        self.names = list(names)
        values = function(flatten_rows(example))
        blend = torch.eye(len(values)).to(values)
        if len(values) > _MAX_GRADIENTS:
            blend = fill_normal(blend[:_MAX_GRADIENTS].clone(), generator)
        length = len(blend) * sum(function.get_parameter(name).numel() for name in names)
        shape = math.ceil(length / _MAX_WIDTH), min(length, _MAX_WIDTH)
        signs = 2 * torch.randint(2, shape, generator=generator, dtype=torch.int8, device=generator.device) - 1
        self.register_buffer("blend", blend)
        self.register_buffer("signs", signs.to(values.device))
        self._is_vectorised = self._can_vectorise(flatten_rows(example))

    def forward(self, x: Inputs) -> Tensor:
        """Differentiate every row on its own."""
        if self._is_exporting():
            return self._replay(x)
        rows = flatten_rows(x)
        gradients = self._all_at_once(rows) if self._is_vectorised else self._one_by_one(rows)
        return gradients.unflatten(0, rows_shape(x))

    def take_sizes(self, names: Sequence[str], blend: Tensor, signs: Tensor) -> None:
        """Prepare to load the state of a tangent in these parameters."""
        sizes = {name: parameter.numel() for name, parameter in self.function.named_parameters()}
        length = len(blend) * sum(sizes.get(name, math.inf) for name in names)
        if not signs.numel() - signs.size(-1) < length <= signs.numel():
            raise ValueError(
                "The state is the refinement of other parameters than this model's. Refine the same architecture, "
                "with the same parts frozen."
            )
        self.names = list(names)
        self.blend, self.signs = self.blend.new_empty(blend.shape), self.signs.new_empty(signs.shape)

    def _all_at_once(self, rows: Inputs) -> Tensor:
        function = self._own_function()

        def gradient(row: Any) -> Tensor:
            outputs, backward = torch.func.vjp(partial(_values, function, row), self._weights())[:2]
            return self._fold([backward(blend)[0].values() for blend in self.blend.to(outputs.dtype)])

        gradients = torch.func.vmap(gradient, chunk_size=max(1, _CHUNK_NUMEL // self.signs.numel()))
        needs_graph = torch.is_grad_enabled()
        # In inference mode, the vjp of torch 2.7 is silently wrong.
        with torch.inference_mode(False), torch.set_grad_enabled(needs_graph):
            return gradients(map_inputs(torch.clone, rows))

    def _one_by_one(self, rows: Inputs) -> Tensor:
        function, places = self._own_function(), range(rows_shape(rows)[0])
        return torch.stack([self._by_autograd(function, _row(rows, place)) for place in places])

    def _of_row(self, row: Any) -> Tensor:
        return self._by_autograd(self.function, row)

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

    def _can_vectorise(self, example: Inputs) -> bool:
        """Recurrent layers, Kronecker products and code that branches on its input cannot."""
        try:
            self._all_at_once(example)
        except RuntimeError:
            return False
        return True

    def _own_function(self) -> nn.Module:
        """Return a copy that shares the tensors: ``functional_call`` swaps them, which another thread must not see."""
        tensors = chain(self.function.parameters(), self.function.buffers())
        return copy.deepcopy(self.function, {id(tensor): tensor for tensor in tensors})


def _values(function: nn.Module, row: Any, weights: dict[str, Tensor]) -> Tensor:
    return torch.func.functional_call(function, weights, (as_one_row(row),)).squeeze(-1)


def _row(rows: Inputs, place: int) -> Any:
    return map_inputs(lambda part: part[place], rows)
