"""A model's inputs: one tensor ``(..., N, D)``, or a dict or tuple of tensors whose first dimension counts the rows."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Inputs = Tensor | Mapping[str, Any] | tuple[Any, ...]


class Opaque:
    """A part of the inputs that is carried along as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


def map_inputs(function: Callable[[Any], Any], x: Any) -> Any:
    """Apply a function to each tensor or array. A list, which is what a DataLoader makes of a tuple, becomes one.

    Any mapping becomes a dict. Torch's pytrees would take a tokenizer's output, which is a ``UserDict``, for one leaf.
    """
    if isinstance(x, Mapping):
        return {key: map_inputs(function, part) for key, part in x.items()}
    if isinstance(x, tuple | list):
        return getattr(x, "_make", tuple)(map_inputs(function, part) for part in x)
    return x if isinstance(x, Opaque) else function(x)


def named_leaves(x: Any, name: str = "x") -> Iterator[tuple[str, Any]]:
    """Yield each tensor or array, with the expression that reaches it."""
    if isinstance(x, Mapping | tuple | list):
        for key, part in x.items() if isinstance(x, Mapping) else enumerate(x):
            yield from named_leaves(part, f"{name}[{key!r}]")
    elif not isinstance(x, Opaque):
        yield name, x


def leaves(x: Any) -> list[Any]:
    """Return the tensors or arrays."""
    return [leaf for _, leaf in named_leaves(x)]


def rows_shape(x: Inputs) -> torch.Size:
    """Return ``(..., N)``."""
    return x.shape[:-1] if isinstance(x, Tensor) else leaves(x)[0].shape[:1]


def select_rows(x: Inputs, method: Callable[..., Tensor], *where: object) -> Inputs:
    """Call ``method(tensor, row_dim, *where)``, such as ``Tensor.narrow``, on each tensor."""
    if isinstance(x, Tensor):
        return method(x, -2, *where)

    def select(part: Tensor) -> Tensor:
        """The lengths of sequences may be on the CPU, beside parts on a GPU."""
        return method(part, 0, *(each.to(part.device) if isinstance(each, Tensor) else each for each in where))

    return map_inputs(select, x)


def split_rows(x: Inputs, size: int) -> list[Inputs]:
    """Return consecutive runs of at most ``size`` rows."""
    total = rows_shape(x)[-1]
    return [select_rows(x, Tensor.narrow, start, min(size, total - start)) for start in range(0, total, size)]


def flatten_rows(x: Inputs) -> Inputs:
    """Fold any batch dimensions into the rows."""
    return x.flatten(0, -2) if isinstance(x, Tensor) else x


def as_columns(x: Inputs) -> Inputs:
    """Read a vector as one column, as GPyTorch does."""
    return x.unsqueeze(-1) if isinstance(x, Tensor) and x.dim() == 1 else x


def from_array(value: Any) -> Any:
    """Turn a NumPy array into a tensor, without a copy where torch can do so. Anything else passes."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in "OSU":
        raise TypeError(
            f"An array must hold numbers, but this one has the dtype {value.dtype}. Number the classes from 0, or use "
            "the estimators of gpytorch_dekl.sklearn, which read text."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # Nothing here writes to data.
        return torch.from_numpy(value.copy() if min(value.strides, default=0) < 0 else value)


def first_float(*modules: nn.Module) -> Tensor | None:
    """Return the first floating-point parameter or buffer, in the order of the layers."""
    layers = (layer for module in modules for layer in module.modules())
    tensors = (each for layer in layers for each in chain(layer.parameters(False), layer.buffers(False)))
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for the algebra on features of this one."""
    return torch.promote_types(dtype, torch.float32)


def layout_of_inputs(network: nn.Module) -> str:
    """Return the layout of a feature network's :class:`Placement`. It may state ``None``, if its parts decide."""
    return getattr(network, "input_layout", None) or "columns"


class Placement(NamedTuple):
    """The device, the dtype and the layout in which a model takes its inputs.

    The layout ``"columns"`` is GPyTorch's. A user's own network may take ``"rows"`` of any shape, or ``"joined"``
    batches that cannot be split. ``reads_rows`` says of some inputs whether they are such rows, whatever the layout.
    With ``keeps_lengths``, vectors of integers among the inputs stay on the CPU, where torch wants those of sequences.
    """

    device: torch.device
    dtype: torch.dtype
    layout: str = "columns"
    keeps_lengths: bool = False
    reads_rows: Callable[[Any], bool] = lambda x: False

    @classmethod
    def of(cls, model: nn.Module) -> "Placement":
        """Follow the feature network. Failing that, q counts last, as it may be in float64 beside float32 layers."""
        network = getattr(model, "feature_network", nn.Identity())
        others = [child for name, child in model.named_children() if name != "variational_strategy"]
        tensor = first_float(network, *others, model)
        tensor = torch.empty(0) if tensor is None else tensor
        placement = cls(tensor.device, tensor.dtype, layout_of_inputs(network))
        return placement._replace(reads_rows=getattr(model, "_reads_rows", placement.reads_rows))

    def inputs(self, x: Any) -> Any:
        """Move the inputs there. Integers, such as token ids, stay integers."""

        def move(part: Any) -> Any:
            is_length = self.keeps_lengths and part.ndim == 1 and not from_array(part).is_floating_point()
            return from_array(part) if is_length else self._move(part, self.dtype)

        return map_inputs(move, x)

    def targets(self, y: Any) -> Any:
        """Move the targets there."""
        return self._move(y, at_least_float32(self.dtype))

    def _move(self, value: Any, dtype: torch.dtype) -> Any:
        value = from_array(value)
        if not isinstance(value, Tensor):
            return value
        dtype = dtype if value.is_floating_point() else value.dtype
        # A copy to a GPU does not wait for its earlier work.
        return value.to(self.device, dtype, non_blocking=self.device.type != "cpu")
