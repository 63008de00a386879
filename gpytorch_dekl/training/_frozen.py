"""A frozen trunk's file beside a checkpoint, which is written once rather than after every epoch."""

from pathlib import Path

from torch import Tensor

from .._files import archive
from .._utils import collectives
from .._utils.checksums import fingerprint
from ..learners import whole_state
from ._run import Run

_KIND = "frozen part of a checkpoint"


class FrozenState:
    """The frozen parameters and the buffers of resting layers, if they outnumber the trained parameters.

    Attributes:
        checksum: Of those tensors, or ``None`` if the checkpoint holds them itself.
    """

    def __init__(self, checkpoint: Path, run: Run) -> None:
        self._path, self._run = checkpoint.with_name(f"{checkpoint.name}.frozen"), run
        self.note_state(is_saved=False)

    def note_state(self, *, is_saved: bool) -> None:
        """Take the present values as the frozen ones."""
        mll = self._run.objective.mll
        buffers = {buffer for layer in self._run.resting for buffer in layer.buffers(recurse=False)}
        frozen = buffers | {parameter for parameter in mll.parameters() if not parameter.requires_grad}
        named = (*mll.named_parameters(remove_duplicate=False), *mll.named_buffers(remove_duplicate=False))
        self._own = {name: (tensor, tensor._version) for name, tensor in named if tensor in frozen}
        state = mll.state_dict()
        names = whole_state(mll, {name: tensor for name, (tensor, _) in self._own.items()}).keys() & state.keys()
        self._state = {name: state[name] for name in sorted(names)}
        is_large = 2 * sum(map(Tensor.numel, self._state.values())) > sum(
            value.numel() for value in state.values() if isinstance(value, Tensor)
        )
        self.checksum = fingerprint(*self._state.values()) if is_large else None
        self._is_saved = is_saved

    def save(self) -> set[str]:
        """Write the file if it is not there yet, and return the names that the checkpoint can leave out."""
        changed = any(tensor.requires_grad or tensor._version != version for tensor, version in self._own.values())
        if self._run.ranks.any(changed):  # A callback has thawed or edited a part.
            self.checksum = None
        if self.checksum is None:
            return set()
        if not self._is_saved and collectives.rank(self._run.ranks.group) == 0:
            archive.save(self._path, _KIND, {"checksum": self.checksum, "state": self._state})
        self._is_saved = True
        return set(self._state)

    def load(self, checksum: str | None) -> dict[str, Tensor]:
        """Return what a checkpoint with this checksum has left out. A model that has it already needs no file."""
        if checksum is None:
            return {}
        if checksum == self.checksum:
            return self._state
        if self._path.exists():
            with archive.reading(self._path, _KIND) as content:
                if content["checksum"] == checksum:
                    return dict(content["state"])
        raise ValueError(
            f"The checkpoint is from a run with other frozen weights, and {self._path} does not hold them. Restore "
            "that file, or build the model with the same weights."
        )
