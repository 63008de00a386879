"""Observations that the surrogate keeps as corrections beside its model."""

from collections.abc import Iterable, Mapping
from itertools import count, takewhile

from torch import Tensor, nn

from .._weights import Update


class Fantasies(nn.Module):
    """A fixed sequence of updates, as buffers, so that they move and are saved with the surrogate."""

    def __init__(self, updates: Iterable[Update] = ()) -> None:
        super().__init__()
        for index, update in enumerate(updates):
            for field, value in update._asdict().items():
                self.register_buffer(f"{field}_{index}", value)

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor], prefix: str) -> "Fantasies":
        """Return a copy of those in a state dict."""
        return cls(Update(*(part.detach().clone() for part in update)) for update in _read(state, prefix))

    @property
    def updates(self) -> list[Update]:
        """The updates, oldest first."""
        return _read(dict(self.named_buffers(remove_duplicate=False)), "")


def _read(tensors: Mapping[str, Tensor], prefix: str) -> list[Update]:
    indices = takewhile(lambda index: f"{prefix}step_{index}" in tensors, count())
    return [Update(*(tensors[f"{prefix}{field}_{index}"] for field in Update._fields)) for index in indices]
