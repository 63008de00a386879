"""Copies of the functions that refer to a network, such as its hooks. ``copy.deepcopy`` alone would share them."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn


def deep_copy(module: nn.Module, memo: dict[int, Any]) -> Any:
    """Return a deep copy, whose functions refer to the copy wherever they referred to the module or its parts."""
    layers = list(module.modules())
    attributes = [value for layer in layers for value in vars(layer).values()]
    functions = [each for each in _reachable(attributes) if isinstance(each, FunctionType)]
    if not functions:
        return copy.deepcopy(module, memo)
    mutable = [value for value in attributes if isinstance(value, dict | list | Tensor)]
    own_ids = set(map(id, [*layers, *mutable, *module.parameters(), *module.buffers()]))

    def refers_to_module(value: Any) -> bool:
        return not own_ids.isdisjoint(map(id, _reachable([value])))

    def rebound(value: Any) -> Any:
        return copy.deepcopy(value, memo) if refers_to_module(value) else value

    # The functions' twins must exist before the module is copied, and their variables can only be filled in after.
    functions = list(filter(refers_to_module, functions))
    cells = {id(cell): cell for each in functions for cell in each.__closure__ or () if refers_to_module(cell)}
    new_cells = {key: CellType() for key in cells}
    for function in functions:
        closure = tuple(new_cells.get(id(cell), cell) for cell in function.__closure__ or ())
        memo[id(function)] = FunctionType(function.__code__, function.__globals__, closure=closure)
    result = copy.deepcopy(module, memo)
    for key, cell in cells.items():
        new_cells[key].cell_contents = rebound(cell.cell_contents)
    for function in functions:
        twin = memo[id(function)]
        twin.__defaults__ = tuple(map(rebound, function.__defaults__ or ()))
        twin.__kwdefaults__ = {name: rebound(value) for name, value in (function.__kwdefaults__ or {}).items()}
        if hasattr(function, "__wrapped__"):  # It has the signature of a decorated forward.
            twin.__wrapped__ = rebound(function.__wrapped__)
    return result


def _reachable(values: Iterable[Any]) -> Iterator[Any]:
    """Yield these values, and all that their containers and functions hold."""
    seen, waiting = set(), list(values)
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen.add(id(value))
            waiting.extend(_parts(value))
            yield value


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, FunctionType):
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, CellType):
        with suppress(ValueError):  # The variable may have no value yet.
            return [value.cell_contents]
    return ()
