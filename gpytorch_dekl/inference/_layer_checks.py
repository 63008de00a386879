"""Which layers of a network have a tangent, as autograd shows on a few rows.

Let g be the gradient of the outputs at a layer's output, and g' the same with a weight cᵢ on each row i.

- A dimension of the layer counts the rows if g' = c·g along it. One that counts time, a graph's nodes or the rows of
  one expert does not pass.
- The layer computes Wa + b from its input a if Σ g'·aᵀ is autograd's gradient in W. Otherwise it gets the general
  tangent, which reads its output.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils import parametrize

from .._utils.inputs import Inputs, at_least_float32
from .._utils.random import fill_normal, fill_uniform
from ..learners import Call, Layer, hooked, listening, weight_of
from ._checks import gradients_agree


def verify_layers(
    function: nn.Module, x: Inputs, modules: Sequence[nn.Module], is_joined: bool
) -> tuple[dict[Layer, int], dict[nn.Module, str]]:
    """Return the layers that pass, each with its dimension of rows, and why each of the others failed.

    The modules are in the order of their calls. One that the outputs do not depend on is in neither.
    """
    if not modules:
        return {}, {}
    try:
        by_module = _gradients(function, x, modules)
    except RuntimeError as error:  # Such as that of a reentrant checkpoint. Later layers may not need to pass it.
        row_dims, faults = verify_layers(function, x, modules[1:], is_joined)
        return row_dims, {modules[0]: f"gets no gradient from autograd ({str(error).splitlines()[0][:60]}...)"} | faults
    row_dims, faults = {}, {}
    for module, found in by_module.items():
        if (row_dim := found.row_dim(is_joined)) is not None:
            row_dims[Layer(module, reads_output=not found.is_linear())] = row_dim
        else:
            faults[module] = "does not act on each row by itself"
    return row_dims, faults


def used_without_a_call(function: nn.Module, x: Inputs, modules: Sequence[nn.Module]) -> dict[nn.Module, str]:
    """Of some modules that no hook has heard, return those whose weights the outputs depend on all the same."""
    with _with_gradients(modules), torch.enable_grad(), parametrize.cached(), suppress(RuntimeError):
        weights = {module: weight for module in modules if (weight := weight_of(module)) is not None}
        if weights and (outputs := function(x)).requires_grad:
            gradients = torch.autograd.grad(outputs.square().sum(), list(weights.values()), allow_unused=True)
            reason = "is used without being called, as by F.linear, its forward or TorchScript"
            return {module: reason for module, each in zip(weights, gradients, strict=True) if each is not None}
    return {}


class _Gradients:
    """What autograd says of one module.

    Attributes:
        row_weights: c.
        calls: Each keeps its input.
        plain: g, for each call.
        weighted: g', for each call.
        of_weight: The gradient in W under c, if it has one.
    """

    def __init__(self, module: nn.Module, row_weights: Tensor) -> None:
        self.layer, self.row_weights = Layer(module, reads_output=False), row_weights
        self.calls: list[Call] = []
        self.plain: list[Tensor] = []
        self.weighted: list[Tensor] = []
        self.of_weight: Tensor | None = None

    def row_dim(self, is_joined: bool) -> int | None:
        """Return the first dimension that counts the rows in every call. It may hold several positions of each."""
        num_rows = len(self.row_weights)

        def counts_rows(dim: int, plain: Tensor, weighted: Tensor) -> bool:
            if dim >= plain.dim() - 1 or plain.size(dim) % num_rows or (is_joined and plain.size(dim) > num_rows):
                return False
            plain, weighted = (part.movedim(dim, 0).reshape(num_rows, -1) for part in (plain, weighted))
            return gradients_agree(self.row_weights[:, None] * plain, weighted, weighted.dtype)

        pairs = list(zip(self.plain, self.weighted, strict=True))
        return next(
            (dim for dim in range(1, self.plain[0].dim()) if all(counts_rows(dim, *each) for each in pairs)), None
        )

    def is_linear(self) -> bool:
        """Compare the two gradients along two random directions of the input."""
        if self.of_weight is None or not all(isinstance(call.kept, Tensor) for call in self.calls):
            return False
        dtype, (num_groups, *_, num_outputs) = at_least_float32(self.of_weight.dtype), self.plain[0].shape
        try:
            gradient = self.of_weight.to(dtype).reshape(num_groups, num_outputs, -1)
            directions = fill_normal(
                gradient.new_empty(num_groups, gradient.size(-1), 2), torch.Generator().manual_seed(0)
            )
            ours = gradient.new_zeros(())
            for call, slopes in zip(self.calls, self.weighted, strict=True):
                inputs = self.layer.project(call.kept, pad(directions, (0, 0, 0, 1)))
                ours = ours + slopes.to(dtype).flatten(1, -2).mT @ inputs.flatten(1, -2)
        except (RuntimeError, AttributeError, IndexError):  # Its shapes are not those of a linear layer.
            return False
        # Some libraries store W transposed.
        transposed = self.of_weight.to(dtype).reshape(num_groups, -1, num_outputs).mT
        return any(gradients_agree(ours, each @ directions, self.of_weight.dtype) for each in (gradient, transposed))


def _gradients(function: nn.Module, x: Inputs, modules: Sequence[nn.Module]) -> dict[nn.Module, _Gradients]:
    """Make one pass forward and two back. Return what they show of each module that the outputs depend on."""
    calls: list[Call] = []
    weights: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        shift = output.new_zeros(()).expand_as(output).requires_grad_()
        kept = inputs[0].detach().clone() if inputs and isinstance(inputs[0], Tensor) else None
        calls.append(Call(Layer(module, reads_output=False), kept, shift))
        if (weight := weight_of(module)) is not None and weight.requires_grad:
            weights.setdefault(module, weight)
        return output + shift

    with hooked(modules), _with_gradients(modules), listening(record), parametrize.cached():
        outputs = function(x)
        forward, generator = list(calls), torch.Generator().manual_seed(0)  # A checkpoint will call its layers again.
        # Unequal weights, since outputs that always sum to one have no gradient together.
        blend = fill_uniform(torch.empty_like(outputs[:, :1]), 1, 2, generator).expand_as(outputs)
        row_weights = torch.linspace(-1, 2, outputs.size(-1)).to(outputs)
        wanted, options = [call.shift for call in forward], {"retain_graph": True, "materialize_grads": True}
        plain = torch.autograd.grad(outputs, wanted, blend, **options)
        weighted = torch.autograd.grad(outputs, [*wanted, *weights.values()], blend * row_weights, **options)

    found = {module: _Gradients(module, row_weights) for module in modules}
    for call, *slopes in zip(forward, plain, weighted, strict=False):
        own = found[call.layer.module]
        own.calls.append(call)
        own.plain.append(call.layer.by_group(slopes[0]))
        own.weighted.append(call.layer.by_group(slopes[1]))
    for module, gradient in zip(weights, weighted[len(forward) :], strict=True):
        found[module].of_weight = gradient
    return {module: own for module, own in found.items() if any(slopes.any() for slopes in own.plain)}


@contextmanager
def _with_gradients(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Let the frozen weights of some layers have a gradient for a while."""
    parameters = [each for module in modules if weight_of(module) is not None for each in module.parameters()]
    try:
        for parameter in parameters:
            parameter.requires_grad_(parameter.is_floating_point())
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(False)
