"""Inputs in the layout that a user's own network takes, wrapped so that their rows can be counted and chosen."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._utils.checksums import fingerprint
from .inputs import Inputs, Opaque, Placement, from_array, leaves, map_inputs, select_rows
from .modes import evaluating


class RowsFirst(NamedTuple):
    """Inputs of any shapes, whose first dimension counts the rows."""

    inputs: Any


class Joined(NamedTuple):
    """Some rows of a batch that cannot be split, such as graphs that share one table of nodes.

    Attributes:
        keys: Each row's place in the batch's outputs, and the batch's checksum: ``(N, 2)``.
        batch: The whole of it.
    """

    keys: Tensor
    batch: Opaque


def placement_for(network: nn.Module, x: Any, placement: Placement) -> Placement:
    """Return the placement in the layout of a batch, for a function from wrapped inputs to ``(T, N)``."""
    x = map_inputs(from_array, x)
    if all(isinstance(part, Tensor) and part.dim() and len(part) == len(leaves(x)[0]) > 0 for part in leaves(x)):
        three_rows = select_rows(RowsFirst(x), Tensor.index_select, leaves(x)[0].new_zeros(3, dtype=torch.long))
        for trial in (placement, placement._replace(keeps_lengths=True)):
            # If the fault is not in the choice of rows, the whole batch will show it.
            with suppress(RuntimeError, IndexError):
                if network(trial.inputs(three_rows)).size(-1) == 3:
                    return trial._replace(layout="columns" if isinstance(x, Tensor) and x.dim() == 2 else "rows")
    return placement._replace(layout="joined")


@torch.no_grad()
def maps_rows(network: nn.Module, x: Any) -> bool:
    """Whether a network turns x ``(N, ...)`` into ``(N, F)``, as one for images does, in a trial on two rows."""
    with evaluating(network):
        features = network(for_network(network, RowsFirst(Placement.of(network).inputs(x[[0, 0]]))))
    torch.clear_autocast_cache()  # Its weights have no gradient.
    return isinstance(features, Tensor) and features.shape[:-1] == (2,)


def with_layout(x: Any, y: Any, placement: Placement) -> Any:
    """Return the inputs of these targets in a form whose rows can be chosen."""
    if placement.layout != "joined":
        return as_called(x, "rows" if placement.reads_rows(x) else placement.layout)
    x = x.to(placement.device) if hasattr(x, "to") and not isinstance(x, Tensor) else placement.inputs(x)
    parts = [part for part in leaves(dict(x) if hasattr(x, "keys") else x) if isinstance(part, Tensor)]
    checksum = int(fingerprint(*parts).partition(":")[2], 16) if parts else id(x)
    places = torch.arange(len(y), device=getattr(from_array(y), "device", None))
    return Joined(torch.stack([places, torch.full_like(places, checksum)], dim=-1), Opaque(x))


def as_called(x: Any, layout: str) -> Inputs:
    """Wrap inputs that are not in GPyTorch's layout, unless they are wrapped."""
    return x if layout == "columns" or isinstance(x, RowsFirst | Joined) else RowsFirst(x)


def for_network(network: nn.Module, x: Any) -> Any:
    """Unwrap rows for a user's network. One of this library that states its layout takes them wrapped."""
    return x.inputs if isinstance(x, RowsFirst) and not hasattr(network, "input_layout") else x


def whole_batch(x: Inputs) -> tuple[Inputs, Tensor | slice]:
    """Return what a network must be given, and which of its rows are wanted."""
    return (RowsFirst(x.batch.value), x.keys[:, 0]) if isinstance(x, Joined) else (x, slice(None))
