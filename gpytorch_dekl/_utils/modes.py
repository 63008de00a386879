"""Training and eval mode, autocast, and the layers that depend on the rest of their batch."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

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
    """Return a deep copy that stands alone, but for some shared tensors.

    Torch's own would refuse a layer that keeps a computed tensor with its graph. It would also share any closure, such
    as a hook that writes to its network, which would then go on writing to the original.
    """
    layers = list(module.modules())
    attributes = [value for layer in layers for value in vars(layer).values()]
    hooks = [hook for layer in layers for hook in (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values())]
    closures = {each for each in (*attributes, *hooks) if isinstance(each, FunctionType) and each.__closure__}
    own = set(map(id, layers + attributes)) if closures else set()
    cells = {id(cell): cell for each in closures for cell in each.__closure__ or () if id(_contents(cell)) in own}
    new_cells = {key: CellType() for key in cells}
    copies: dict[int, Any] = {id(each): _with_cells(each, new_cells) for each in closures}
    copies |= {id(value): value for value in shared}
    with torch.inference_mode(False), _CopyingWithoutGraphs():
        result = copy.deepcopy(module, copies)
        for key, cell in cells.items():
            new_cells[key].cell_contents = copy.deepcopy(cell.cell_contents, copies)
    return result


class _CopyingWithoutGraphs(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def _contents(cell: CellType) -> object:
    """Return what a closure's variable holds, or the cell itself if that has no value yet."""
    with suppress(ValueError):
        return cell.cell_contents
    return cell


def _with_cells(function: FunctionType, new_cells: dict[int, CellType]) -> FunctionType:
    cells = tuple(new_cells.get(id(cell), cell) for cell in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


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
