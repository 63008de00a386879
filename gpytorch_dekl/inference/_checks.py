"""What ``refine`` believes of a user's network, verified on a few rows before the long passes."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .._utils.inputs import Inputs, Placement, leaves, rows_shape, select_rows
from .._utils.layouts import Joined, whole_batch
from .._utils.modes import on_trial
from .._utils.random import seeded
from ..learners import Tangent
from ._functions import HeadFeatures, NetworkMean

# The rows of a check. Among this many, a layer that sorts its rows or sends them to experts shows that it does.
_NUM_ROWS = 7
# Two results are the same if they differ by this part of their size. A faulty layout changes them altogether.
_TOLERANCE = 0.02
# For a batch of another size, a GPU may choose an algorithm that rounds to TF32, and a deep network amplifies that.
_TOLERANCE_ACROSS_SIZES = 0.25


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


def gradients_agree(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Whether two gradients are the same but for the rounding of a network in this dtype."""
    tolerance = max(_TOLERANCE, 10 * torch.finfo(dtype).eps)
    return bool((first - second).double().norm() <= tolerance * second.double().norm())


def check_function(function: nn.Module, original: NetworkMean | None, x: Inputs) -> None:
    """Require that a copy gives the same outputs twice, those of any original, and those of each row in any batch."""
    rows, placement = few_rows(x), Placement.of(function)
    with seeded(0, placement.device):  # A network that draws numbers must not use up the user's.
        outputs = _outputs(function, rows)
        with _NotingTensors() as used:
            again = _outputs(function, rows)
        if (outputs - again).abs().max() > _rounding(outputs, placement.dtype):
            raise ValueError(
                "The network gives other outputs for the same rows each time, even in eval mode. That starts in "
                f"{_first_to_differ(function, rows, rows, share=1)}. Make any dropout or noise depend on "
                "self.training, and keep no state between calls."
            )
        if original is not None:
            _check_copy(original, rows, outputs, used.ids)
        if not isinstance(x, Joined):
            _check_rows(function, rows, outputs)


def _check_copy(original: NetworkMean, rows: Inputs, outputs: Tensor, used_ids: set[int]) -> None:
    """Take the copy's outputs, and the ids of the tensors that it used for them."""
    # Without a gradient, torch's transformers would take short cuts.
    with on_trial(original.model), torch.enable_grad():
        is_same = _outputs_agree(outputs, _outputs(original, rows), Placement.of(original).dtype)
    if not is_same or not used_ids.isdisjoint(map(id, original.model.parameters())):
        raise ValueError(
            "A copy of the network gives other outputs, or still uses the original's weights. The network may reach "
            "its layers, or what a hook records, through a global name or another object. Reach them as attributes of "
            "self."
        )


def _check_rows(function: nn.Module, rows: Inputs, outputs: Tensor) -> None:
    """Run each of three rows with only its own copies. The last batch has two, as a BatchNorm may refuse one row."""
    for copies in ([0] * _NUM_ROWS, [1] * _NUM_ROWS, [2, 2]):
        if not _outputs_agree(outputs, _outputs(function, _take(rows, copies)), Placement.of(function).dtype, copies):
            # The shared row of these two batches is in the middle, so a recurrence in either direction reaches it.
            place = _first_to_differ(function, _take(rows, [0, 1, 2]), _take(rows, [3, 1, 4]), share=1 / 3)
            raise ValueError(
                f"The network's output for a row depends on the other rows of its batch. That starts in {place}. Give "
                "a BatchNorm its running statistics. Give an attention or a recurrent layer batch_first=True, since "
                "the rows of x come first. Leave padding out of any mean over a sequence."
            )


class _NotingTensors(TorchFunctionMode):
    """Collects the ids of the tensors that torch's functions are given meanwhile."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, tree_leaves((args, kwargs))))
        return function(*args, **kwargs or {})


def check_tangent(tangent: Tangent, x: Inputs, features: Tensor) -> None:
    """Require that some rows have the features ``(N, F)`` alone that they had in a piece of the sample."""
    if isinstance(x, Joined) or not tangent.layers:
        return
    rows = [len(features) - 1, len(features) // 2, 0]
    alone = tangent(_take(x, rows))[:, -features.size(-1) :]
    widths = [layer.width for layer in tangent.layers]
    for layer, ours, theirs in zip(
        tangent.layers, alone.split(widths, -1), features[rows].split(widths, -1), strict=True
    ):
        differs = (ours - theirs).norm(dim=-1) > _TOLERANCE_ACROSS_SIZES * theirs.norm(dim=-1)
        if differs.all():  # Rounding can flip a ReLU in one row.
            raise ValueError(
                f"The gradient of a row in the layer {user_name(layer.name)!r} depends on the other rows of its "
                "batch. Pass layers= without that one."
            )


def _outputs(function: nn.Module, x: Inputs) -> Tensor:
    """Return a trained function's outputs, or a head's features, as ``(T, N)`` in float64."""
    outputs = function(x).mT if isinstance(function, HeadFeatures) else function(x)
    return outputs.detach().flatten(0, -2).nan_to_num().double()


def _outputs_agree(
    outputs: Tensor, others: Tensor, dtype: torch.dtype, rows: Sequence[int] | slice = slice(None)
) -> bool:
    """Compare outputs, or some rows of them, beside their spread over the rows and the rounding of a network."""
    part = _TOLERANCE if others.shape == outputs.shape else _TOLERANCE_ACROSS_SIZES
    tolerance = part * outputs.std(-1, correction=0).max() + _rounding(outputs, dtype)
    return outputs[:, rows].shape == others.shape and bool((outputs[:, rows] - others).abs().max() <= tolerance)


def _rounding(outputs: Tensor, dtype: torch.dtype) -> Tensor:
    """A deep network may lose a third of its digits."""
    return torch.finfo(dtype).eps ** (2 / 3) * outputs.abs().max()


def _first_to_differ(function: nn.Module, x: Inputs, other_x: Inputs, share: float) -> str:
    """Name the first module whose outputs for two batches agree in clearly less than the share of common rows."""
    runs = _outputs_of_modules(function, x), _outputs_of_modules(function, other_x)
    for (name, ours), (_, theirs) in zip(*runs, strict=False):
        if name and (ours.shape != theirs.shape or ours.isclose(theirs).double().mean() < 0.9 * share):
            return f"the layer {name!r} or just before it"
    return "its own forward"


def _outputs_of_modules(function: nn.Module, x: Inputs) -> list[tuple[str, Tensor]]:
    found: list[tuple[str, Tensor]] = []

    def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        tensors = (part for part in leaves(output) if isinstance(part, Tensor) and part.is_floating_point())
        found.extend((name, part.detach().clone()) for part in islice(tensors, 1))

    with ExitStack() as hooks:
        for name, module in function.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(keep, user_name(name))))
        function(x)
    return found


def _take(x: Inputs, rows: Sequence[int]) -> Inputs:
    return select_rows(x, Tensor.index_select, torch.tensor(rows, device=leaves(x)[0].device))
