"""Forward hooks that record a layer's input, and the gradient at its output, while a network runs.

The values of a layer are given as ``(G, ..., width)``, for its G independent groups of weights.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ._mlp import _StackedLinear as StackedLinear

# Each thread has its own, so that several can predict at once.
_RECORDER: ContextVar[Callable[..., Tensor | None] | None] = ContextVar("recorder", default=None)


class Call(NamedTuple):
    """One call of a layer: what was kept of its input, and a zero that was added to its output."""

    layer: nn.Module
    kept: Any
    shift: Tensor


def is_linear(layer: nn.Module) -> bool:
    """Whether this is a layer whose gradient is that at its output times its input. Any other counts as an identity."""
    return isinstance(layer, nn.Linear | StackedLinear) or _is_convolution(layer)


def set_recording_hook(layer: nn.Module, *, on: bool = True) -> None:
    """Register the hook through which a layer reports to :func:`recording`, or remove it."""
    for key in [key for key, hook in layer._forward_hooks.items() if hook is _report]:
        del layer._forward_hooks[key]
    if on:
        layer.register_forward_hook(_report)


@contextmanager
def recording(savers: Mapping[nn.Module, Callable[[Tensor], Any]]) -> Iterator[list[Call]]:
    """Yield a list of the calls of these layers, each of which has a function that says what to keep of its input."""
    calls: list[Call] = []

    def record(layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor | None:
        if layer not in savers or not inputs:
            return None
        if not torch.is_grad_enabled():  # No gradient passes back through this part of the network.
            calls.clear()
            return None
        shift = output.new_zeros(()).expand_as(output).requires_grad_()
        calls.append(Call(layer, savers[layer](inputs[0] if is_linear(layer) else output), shift))
        return output + shift

    token = _RECORDER.set(record)
    try:
        # An activation checkpoint runs its layers again in the backward pass, which must then be in this thread.
        with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            yield calls
    finally:
        _RECORDER.reset(token)


def grad_outputs_at(calls: list[Call], outputs: Tensor, weight: Tensor, *, create_graph: bool = False) -> list[Tensor]:
    """Return the gradient of a weighted sum of the network's outputs at each call's output."""
    options = {"retain_graph": True, "create_graph": create_graph, "materialize_grads": True}
    weight = weight.to(outputs.dtype).expand_as(outputs)
    grad_outputs = torch.autograd.grad(outputs, [call.shift for call in calls], weight, **options)
    return [_by_group(call.layer, grad_output) for call, grad_output in zip(calls, grad_outputs, strict=True)]


def project_inputs(layer: Any, inputs: Tensor, basis: Tensor) -> Tensor:
    """Return the coordinates, in a basis ``(G, width + 1, R)``, of what each output reads, followed by a 1."""
    inputs, weight, bias = inputs.to(basis.dtype), basis[:, :-1], basis[:, -1]
    if _is_convolution(layer):
        filters = weight[0].mT.unflatten(-1, (layer.in_channels, *layer.kernel_size))
        return _by_group(layer, layer._conv_forward(inputs, filters, bias[0]))
    inputs = _inputs_by_group(layer, inputs)
    return torch.baddbmm(bias.unsqueeze(1), inputs.flatten(1, -2), weight).unflatten(1, inputs.shape[1:-1])


def inputs_at(layer: Any, inputs: Tensor, indices: tuple[Tensor, ...]) -> Tensor:
    """Return what the outputs at M indices read, ``(G, M, width)``. For a convolution it is a patch from near there."""
    if not _is_convolution(layer):
        return _inputs_by_group(layer, inputs).movedim(0, -2)[indices].transpose(0, 1)
    patches = pad(inputs, [size // 2 for size in reversed(layer.kernel_size) for _ in range(2)])
    for dim, (size, stride) in enumerate(zip(layer.kernel_size, layer.stride, strict=True), 2):
        patches = patches.unfold(dim, size, stride)
    patches = patches.movedim(1, len(indices))
    return patches[tuple(index.clamp_max(size - 1) for index, size in zip(indices, patches.shape))].flatten(1)[None]  # noqa: B905


def _is_convolution(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and layer.groups == 1


def _report(*arguments: Any) -> Tensor | None:
    record = _RECORDER.get()
    return None if record is None else record(*arguments)


def _by_group(layer: nn.Module, outputs: Tensor) -> Tensor:
    if isinstance(layer, StackedLinear):
        return outputs.reshape(-1, layer.out_features, outputs.size(-1)).mT
    return (outputs.movedim(1, -1) if _is_convolution(layer) else outputs).unsqueeze(0)


def _inputs_by_group(layer: nn.Module, inputs: Tensor) -> Tensor:
    if not isinstance(layer, StackedLinear):
        return inputs.unsqueeze(0)
    sharers = layer.weight.shape[:-2].numel() // len(inputs)  # The learners share the input of their first layer.
    return inputs.mT.unsqueeze(1).expand(-1, sharers, -1, -1).flatten(0, 1)
