"""The parts of a state dict."""

from torch import Tensor

State = dict[str, Tensor]


def take(state: State, prefix: str) -> State:
    """Return the entries under a prefix, without it."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
