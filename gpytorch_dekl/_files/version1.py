"""The reader of the checkpoints of format version 1. It is frozen."""

from torch import Tensor

State = dict[str, Tensor]


def take(state: State, prefix: str) -> State:
    """Return the entries under a prefix, without it."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
