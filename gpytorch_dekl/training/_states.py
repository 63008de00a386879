"""Copies of a model's state: the last good one, and the best on validation data."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._utils.warning import warn


class Snapshot:
    """A copy of a module's trained parameters, and of its buffers outside the ``resting`` layers."""

    def __init__(self, module: nn.Module, resting: Collection[nn.Module]) -> None:
        self._trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        # A layer may assign a new tensor to a buffer, so each is looked up afresh.
        self._buffers = {
            f"{prefix}.{name}".lstrip("."): (layer, name)
            for prefix, layer in module.named_modules()
            if layer not in resting
            for name in layer._buffers
        }
        self.saved: dict[str, Tensor] = {}
        self.save()

    def load(self, saved: dict[str, Tensor]) -> None:
        """Replace the copy by one from a checkpoint."""
        for name, live in self._live().items():
            self.saved[name] = saved.get(name, live).detach().to(live.device, copy=True)

    @torch.no_grad()
    def save(self, models: Tensor | None = None) -> None:
        """Copy the present state, or only that of the models in a batch where the mask ``models`` is true."""
        for name, live in self._live().items():
            saved = self.saved.get(name)
            if saved is None or not _are_alike(saved, live):
                self.saved[name] = live.detach().clone()
            elif models is not None and live.shape[: models.dim()] == models.shape:
                saved[models] = live[models]
            else:
                saved.copy_(live)

    @torch.no_grad()
    def approach(self, share: float) -> None:
        """Move the copied parameters this share of the way to the present ones, and copy the buffers."""
        for name, live in self._live().items():
            self.saved[name] = self.saved[name].lerp(live, share) if name in self._trained else live.clone()

    @torch.no_grad()
    def restore(self) -> None:
        """Put the copy back."""
        for name, live in self._live().items():
            saved = self.saved.get(name)
            if name in self._trained or (saved is not None and _are_alike(saved, live)):
                live.copy_(self.saved[name])
            else:
                setattr(*self._buffers[name], None if saved is None else saved.clone())

    def _live(self) -> dict[str, Tensor]:
        buffers = {name: getattr(*place) for name, place in self._buffers.items()}
        return self._trained | {name: buffer for name, buffer in buffers.items() if buffer is not None}


def _are_alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype


class Patience(NamedTuple):
    """A run stops once both these many epochs and these many steps have not lowered the held-out loss by this gain."""

    epochs: float = math.inf
    steps: int = 0
    least_gain: float = 0.0


class BestState:
    """Each model's state at its lowest validation loss.

    Attributes:
        epoch: When that was, or -1 for a model that has had no finite loss. Like ``loss``, it is on the CPU.
    """

    def __init__(self, snapshot: Snapshot, models: torch.Size, patience: Patience) -> None:
        self.snapshot, self._patience = snapshot, patience
        self.epoch = torch.full(models, -1, device="cpu")
        self.loss = torch.full(models, math.inf, dtype=torch.float64, device="cpu")

    def update(self, epoch: int, loss: Tensor, num_steps: int) -> bool:
        """Take the validation loss of an epoch of this many steps. Return whether every model is out of patience."""
        patience = max(self._patience.epochs, self._patience.steps // num_steps)
        loss = (loss if loss.shape == self.loss.shape else loss.mean()).cpu()
        # A model that has run out stays stopped, as it would if it trained alone.
        improved = (loss < self.loss - self._patience.least_gain) & (epoch - self.epoch <= patience)
        if improved.any():
            self.snapshot.save(improved if improved.dim() else None)
            self.loss = torch.where(improved, loss, self.loss)
            self.epoch = torch.where(improved, epoch, self.epoch)
        return bool((epoch - self.epoch >= patience).all())

    def restore(self) -> None:
        """Put back each model's best state. A model that has none keeps its present one."""
        unscored = self.epoch < 0
        if unscored.any():
            warn("A model never had a finite validation loss, so it keeps its last state.")
            self.snapshot.save(unscored if unscored.dim() else None)
        self.snapshot.restore()
