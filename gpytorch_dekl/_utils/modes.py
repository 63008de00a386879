"""Training and eval mode, autocast, and the layers that depend on the rest of their batch."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .closures import deep_copy

Module = TypeVar("Module", bound=nn.Module)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run in eval mode, then give every submodule its own mode back."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    if any(modes.values()):
        module.eval()
    try:
        yield
    finally:
        for submodule, is_training in modes.items():
            if submodule.training != is_training:  # A layer may do more than set a flag, as LoRA's do.
                submodule.train(is_training)


@contextmanager
def on_trial(module: nn.Module) -> Iterator[None]:
    """Run a user's module in eval mode, and on copies of its buffers, so that it stays as it is."""
    buffers = [(layer, *named) for layer in module.modules() for named in layer.named_buffers(recurse=False)]
    try:
        for layer, name, buffer in buffers:
            setattr(layer, name, buffer.clone())
        with evaluating(module):
            yield
    finally:
        for layer, name, buffer in buffers:
            setattr(layer, name, buffer)


def independent_copy(module: Module, shared: Iterable[torch.Tensor] = ()) -> Module:
    """Return a deep copy that stands alone, but for some shared tensors.

    Torch's own would refuse a layer that keeps a computed tensor with its graph. It would also share any closure, such
    as a hook that writes to its network, which would then go on writing to the original.
    """
    with torch.inference_mode(False), torch.no_grad(), _CopyingWithoutGraphs():
        result = deep_copy(module, {id(value): value for value in shared})
        for layer in result.modules():
            if isinstance(layer, nn.RNNBase):
                layer.flatten_parameters()  # A copy's weights lie apart, so cuDNN would warn and gather them each call.
    return result


class _CopyingWithoutGraphs(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def frozen_copy(module: nn.Module) -> nn.Module:
    """Return a copy in eval mode that needs no gradient."""
    return independent_copy(module).requires_grad_(False).eval()


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Keep products in the dtype of their operands."""
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


def batch_norms(module: nn.Module) -> list[nn.Module]:
    """Return the BatchNorm layers inside a module."""
    return [layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]


def resting_parts(module: nn.Module) -> list[nn.Module]:
    """Return the layers in eval mode of each frozen part, which has parameters but none that needs a gradient."""
    if not module.training and {parameter.requires_grad for parameter in module.parameters()} == {False}:
        return [layer for layer in module.modules() if not layer.training]
    return [layer for child in module.children() for layer in resting_parts(child)]
