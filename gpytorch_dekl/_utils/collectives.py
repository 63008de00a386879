"""The exchanges between ranks that the package needs. With ``group=None`` there is one rank, and nothing is sent."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Optional, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Group: TypeAlias = Optional["ProcessGroup"]
T = TypeVar("T")


def check_group(group: object) -> None:
    """Require a process group or ``None``."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group such as torch.distributed.group.WORLD, got {type(group).__name__}. "
            "Each row's subject is passed as groups=."
        )


def rank(group: Group) -> int:
    """Return this process's place in the group."""
    return 0 if group is None else dist.get_rank(group)


def gather(value: T, group: Group) -> list[T]:
    """Return every rank's value."""
    if group is None:
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def each_in_turn(values: Iterator[T], group: Group) -> Iterator[T]:
    """Yield the values of all ranks, with one of each in memory at a time."""
    while turn := [value for value in gather(next(values, None), group) if value is not None]:
        yield from turn


def require_same(group: Group, **values: object) -> None:
    """Raise on every rank if any of the values differs between them."""
    everyone = gather(values, group)
    for name in values:
        if any(theirs[name] != values[name] for theirs in everyone):
            raise ValueError(f"The ranks disagree on {name}: {[theirs[name] for theirs in everyone]}.")


def total(tensors: Sequence[Tensor], group: Group) -> list[Tensor]:
    """Return each tensor's sum over the ranks, by one exchange."""
    if group is None or not tensors:
        return list(tensors)
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
    dist.all_reduce(flat, group=group)
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view_as(tensor).to(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]


def stack(tensor: Tensor, group: Group) -> Tensor:
    """Return every rank's tensor, which all have one shape, along a new first dimension."""
    result = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
    dist.all_gather(list(result), tensor.contiguous(), group=group)
    return result


def from_first_rank(tensor: Tensor, group: "ProcessGroup") -> Tensor:
    """Return the first rank's tensor."""
    result = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.broadcast(result, dist.get_global_rank(group, 0), group=group)
    return result
