"""Forward hooks that record what a layer reads, and the gradient at its output, while a network runs.

A linear layer or a convolution computes Wa + b at each position, so its gradient in W is g·aᵀ, for the gradient g at
its output. Any other layer is taken to be followed by an identity matrix, whose gradient is g·outputᵀ. For an affine
layer that is a gradient in its own weights too, in the directions ΔW = Δ·W.

The values of a layer are given as ``(G, ..., width)``, for its G independent groups of weights.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.modules.conv import _ConvNd

from ._mlp import _StackedLinear as StackedLinear

# Each thread has its own, so that several can predict at once.
_RECORDER: ContextVar[Callable[..., Any] | None] = ContextVar("recorder", default=None)


class Layer(NamedTuple):
    """A module whose weights become Bayesian, and whether those are the identity matrix that reads its output."""

    module: Any
    reads_output: bool

    def values(self, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        """Return the tensor that the weights read."""
        return output if self.reads_output else inputs[0]

    def by_group(self, outputs: Tensor) -> Tensor:
        """Lay out the module's outputs, or their gradients, as ``(G, ..., width)``."""
        if isinstance(self.module, StackedLinear):
            return outputs.reshape(-1, self.module.out_features, outputs.size(-1)).mT
        return (outputs.movedim(1, -1) if isinstance(self.module, _ConvNd) else outputs).unsqueeze(0)

    def project(self, values: Tensor, basis: Tensor) -> Tensor:
        """Return the coordinates, in a basis ``(G, width + 1, R)``, of what each output reads, followed by a 1."""
        values, weight, bias = values.to(basis.dtype), basis[:, :-1], basis[:, -1]
        if self._reads_patches:
            filters = weight[0].mT.unflatten(-1, (self.module.in_channels, *self.module.kernel_size))
            return self.by_group(self.module._conv_forward(values, filters, bias[0]))
        values = self._vectors(values)
        return torch.baddbmm(bias.unsqueeze(1), values.flatten(1, -2), weight).unflatten(1, values.shape[1:-1])

    def read_at(self, values: Tensor, indices: tuple[Tensor, ...]) -> Tensor:
        """Return what the outputs at M indices read, ``(G, M, width)``. For a convolution it is a patch near there."""
        if not self._reads_patches:
            return self._vectors(values).movedim(0, -2)[indices].transpose(0, 1)
        sizes, strides = self.module.kernel_size, self.module.stride
        patches = pad(values, [size // 2 for size in reversed(sizes) for _ in range(2)])
        for dim, (size, stride) in enumerate(zip(sizes, strides, strict=True), 2):
            patches = patches.unfold(dim, size, stride)
        patches = patches.movedim(1, len(indices))
        nearest = tuple(index.clamp_max(patches.size(dim) - 1) for dim, index in enumerate(indices))
        return patches[nearest].flatten(1)[None]

    @property
    def _reads_patches(self) -> bool:
        return isinstance(self.module, _ConvNd) and not self.reads_output

    def _vectors(self, values: Tensor) -> Tensor:
        if self.reads_output:
            return self.by_group(values)
        if not isinstance(self.module, StackedLinear):
            return values.unsqueeze(0)
        sharers = self.module.weight.shape[:-2].numel() // len(values)  # The learners share their first layer's input.
        return values.mT.unsqueeze(1).expand(-1, sharers, -1, -1).flatten(0, 1)


class Call(NamedTuple):
    """One call of a layer: what was kept of the values that it read, and a zero that was added to its output."""

    layer: Layer
    kept: Any
    shift: Tensor


def weight_of(module: nn.Module) -> Tensor | None:
    """Return the matrix or the filters of a layer that has any. A table of embeddings is none: few rows read each."""
    weight = getattr(module.out_proj if isinstance(module, nn.MultiheadAttention) else module, "weight", None)
    is_matrix = isinstance(weight, Tensor) and weight.dim() > 1 and weight.is_floating_point()
    return weight if is_matrix and not isinstance(module, nn.Embedding | nn.EmbeddingBag) else None


def set_recording_hook(module: nn.Module, *, on: bool = True) -> None:
    """Register the hook through which a module reports to :func:`listening`, or remove it."""
    if isinstance(module, torch.jit.ScriptModule):  # It calls no hooks.
        return
    for key in [key for key, hook in module._forward_hooks.items() if hook is _report]:
        del module._forward_hooks[key]
    if on:
        module.register_forward_hook(_report, prepend=True)  # The user's own hooks then see what the next layer does.


@contextmanager
def hooked(modules: Collection[nn.Module]) -> Iterator[None]:
    """Give some modules that hook for a while."""
    for module in modules:
        set_recording_hook(module)
    try:
        yield
    finally:
        for module in modules:
            set_recording_hook(module, on=False)


@contextmanager
def listening(listener: Callable[[nn.Module, tuple[Any, ...], Tensor], Tensor | None]) -> Iterator[None]:
    """Meanwhile each call of a module that has the hook goes to a function, which may return another output.

    Of several outputs, it gets the first. A call through which no gradient can pass is left out.
    """
    token = _RECORDER.set(listener)
    try:
        # An activation checkpoint runs its layers again in the backward pass, which must then be in this thread.
        with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _RECORDER.reset(token)


@contextmanager
def recording(savers: Mapping[Layer, Callable[[Tensor], Any]]) -> Iterator[list[Call]]:
    """Yield a list of the calls of these layers, each of which has a function that says what to keep of its values."""
    calls, layers = list[Call](), {layer.module: layer for layer in savers}

    def record(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor | None:
        if (layer := layers.get(module)) is None:
            return None
        shift = output.new_zeros(()).expand_as(output).requires_grad_()
        calls.append(Call(layer, savers[layer](layer.values(inputs, output)), shift))
        return output + shift

    with listening(record):
        yield calls


def grad_outputs_at(calls: list[Call], outputs: Tensor, weight: Tensor, *, create_graph: bool = False) -> list[Tensor]:
    """Return the gradient of a weighted sum of the network's outputs at each call's output."""
    options = {"retain_graph": True, "create_graph": create_graph, "materialize_grads": True}
    weight = weight.to(outputs.dtype).expand_as(outputs)
    grad_outputs = torch.autograd.grad(outputs, [call.shift for call in calls], weight, **options) if calls else ()
    return [call.layer.by_group(grad_output) for call, grad_output in zip(calls, grad_outputs, strict=True)]


def _report(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
    listener, first = _RECORDER.get(), output[0] if type(output) is tuple else output
    if listener is None or not torch.is_grad_enabled() or not isinstance(first, Tensor):
        return None
    replaced = listener(module, inputs, first)
    return (replaced, *output[1:]) if type(output) is tuple and replaced is not None else replaced
