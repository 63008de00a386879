"""Training and eval mode, autocast, and the layers that depend on the rest of their batch."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import nn

Module = TypeVar("Module", bound=nn.Module)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run in eval mode, then give every submodule its own mode back."""
    training = [submodule for submodule in module.modules() if submodule.training]
    if training:
        module.eval()
    try:
        yield
    finally:
        for submodule in training:
            submodule.training = True


def independent_copy(module: Module, shared: Iterable[torch.Tensor] = ()) -> Module:
    """Return a deep copy, also of layers that keep a computed weight, which torch refuses to copy with its graph."""
    kept = (value for layer in module.modules() for value in vars(layer).values() if isinstance(value, torch.Tensor))
    with torch.inference_mode(False):
        copies = {id(value): value.detach().clone() for value in kept if not value.is_leaf}
        return copy.deepcopy(module, copies | {id(value): value for value in shared})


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
