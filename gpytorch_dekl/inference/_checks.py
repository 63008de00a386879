"""What ``refine`` believes of a user's network, verified on a few rows before the long passes."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.inputs import Inputs, Placement, leaves, rows_shape, select_rows
from .._utils.layouts import Joined, whole_batch
from .._utils.modes import evaluating
from ..learners import Tangent
from ._functions import HeadFeatures, NetworkMean

# The rows of a check. Among this many, a layer that sorts its rows or sends them to experts shows that it does.
_NUM_ROWS = 7
# Two results are the same if they differ by this part of their size. A faulty layout changes them altogether.
_TOLERANCE = 0.02


def few_rows(x: Inputs) -> Inputs:
    """Return some rows of a piece of the sample, out of order. Of a batch that cannot be split, it is all."""
    if isinstance(x, Joined):
        return whole_batch(x)[0]
    num_rows = rows_shape(x)[0]
    places = torch.randperm(max(num_rows, _NUM_ROWS), generator=torch.Generator().manual_seed(0), device="cpu")
    return _take(x, (places[:_NUM_ROWS] % num_rows).tolist())


def user_name(name: str) -> str:
    """Turn a module's name in a trained function into that in the user's model."""
    return name.removeprefix("model").removeprefix(".")


def are_near(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Whether two gradients are the same but for the rounding of a network in this dtype."""
    tolerance = max(_TOLERANCE, 10 * torch.finfo(dtype).eps)
    return bool((first - second).double().norm() <= tolerance * second.double().norm())


def check_function(function: nn.Module, original: NetworkMean | None, x: Inputs) -> None:
    """Require that a copy gives the same outputs twice, those of any original, and those of each row in any batch.

    An error names the layer at fault.
    """
    rows, dtype = few_rows(x), Placement.of(function).dtype
    outputs = _outputs(function, rows)
    if not _are_same(outputs, _outputs(function, rows), dtype):
        place = _first_to_differ((function, rows), (function, rows))
        raise ValueError(
            f"The network gives other outputs for the same rows each time, even in eval mode. That starts in {place}. "
            "Make any dropout or noise depend on self.training, and keep no state between calls."
        )
    if original is not None:
        # Without a gradient, torch's transformers take short cuts.
        with evaluating(original.model), torch.enable_grad():
            if not _are_same(outputs, _outputs(original, rows), dtype):
                raise ValueError(
                    "A copy of the network gives other outputs than the network does. It may reach its own layers "
                    "through a global name, as a hook can. Keep what a hook records in an attribute of the network."
                )
    if isinstance(x, Joined):
        return
    if not _are_same(outputs, _outputs(function, _take(rows, [4, 0])), dtype, rows=[4, 0]):
        # These share one row of three. It is in the middle, so that a recurrence in either direction reaches it.
        place = _first_to_differ((function, _take(rows, [0, 1, 2])), (function, _take(rows, [3, 1, 4])), share=1 / 3)
        raise ValueError(
            f"The network's output for a row depends on the other rows of its batch. That starts in {place}. Give a "
            "BatchNorm its running statistics. Give an attention or a recurrent layer batch_first=True if the rows "
            "come first, as they must in x."
        )


def check_tangent(tangent: Tangent, x: Inputs, features: Tensor) -> None:
    """Require that some rows have the features ``(N, F)`` alone that they had in a piece of the sample."""
    if isinstance(x, Joined) or not tangent.layers:
        return
    rows = [len(features) - 1, len(features) // 2, 0]
    alone = tangent(_take(x, rows))[:, -features.size(-1) :]
    widths, dtype = [layer.width for layer in tangent.layers], Placement.of(tangent.function).dtype
    for layer, ours, theirs in zip(
        tangent.layers, alone.split(widths, -1), features[rows].split(widths, -1), strict=True
    ):
        # Rounding can flip a ReLU in one row.
        if not any(map(partial(are_near, dtype=dtype), ours, theirs)):
            raise ValueError(
                f"The gradient of a row in the layer {user_name(layer.name)!r} depends on the other rows of its "
                "batch. Pass layers= without that one."
            )


def _outputs(function: nn.Module, x: Inputs) -> Tensor:
    """Return a trained function's outputs, or a head's features, as ``(T, N)`` in float64."""
    outputs = function(x).mT if isinstance(function, HeadFeatures) else function(x)
    return outputs.detach().flatten(0, -2).nan_to_num().double()


def _are_same(outputs: Tensor, others: Tensor, dtype: torch.dtype, rows: Sequence[int] | slice = slice(None)) -> bool:
    """Compare outputs, or some rows of them, beside their spread over the rows and the rounding of a network."""
    rounding = torch.finfo(dtype).eps ** (2 / 3) * outputs.abs().max()
    tolerance = _TOLERANCE * outputs.std(-1, correction=0).max() + rounding
    return outputs[:, rows].shape == others.shape and bool((outputs[:, rows] - others).abs().max() <= tolerance)


def _first_to_differ(*runs: tuple[nn.Module, Inputs], share: float = 1.0) -> str:
    """Name the first module whose outputs in two runs agree in less than a share of their entries."""
    first, second = (_outputs_of_modules(*run) for run in runs)
    for (name, ours), (_, theirs) in zip(first, second, strict=False):
        if ours.shape != theirs.shape or ours.isclose(theirs).double().mean() < 0.9 * share:
            return f"the layer {name!r} or just before it" if name else "its own forward"
    return "its own forward"


def _outputs_of_modules(function: nn.Module, x: Inputs) -> list[tuple[str, Tensor]]:
    found: list[tuple[str, Tensor]] = []

    def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        tensors = (part for part in leaves(output) if isinstance(part, Tensor) and part.is_floating_point())
        found.extend((name, part.detach().clone()) for part in islice(tensors, 1))

    with ExitStack() as hooks:
        for name, module in function.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(keep, user_name(name))))
        function(x)
    return found


def _take(x: Inputs, rows: Sequence[int]) -> Inputs:
    return select_rows(x, Tensor.index_select, torch.tensor(rows, device=leaves(x)[0].device))
