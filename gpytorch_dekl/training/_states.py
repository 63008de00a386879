"""Copies of a model's state: the last good one, and the best on validation data."""

import math
import warnings
from collections.abc import Collection

import gpytorch
import torch
from torch import Tensor, nn

from .._data.rows import Rows
from .._utils.modes import batch_norms, evaluating
from ._objective import Objective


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


class BestState:
    """Each model's state at its lowest validation loss.

    Attributes:
        epoch: When that was, or -1 for a model that has had no finite loss.
        patience: The epochs that a model may go without a better loss.
        least_gain: By how much a loss must be better.
    """

    def __init__(self, snapshot: Snapshot, models: torch.Size, device: torch.device, patience: int | None) -> None:
        self.snapshot = snapshot
        self.epoch = torch.full(models, -1, device=device)
        self.loss = torch.full(models, math.inf, dtype=torch.float64, device=device)
        self.patience, self.least_gain = math.inf if patience is None else patience, 0.0

    def update(self, epoch: int, loss: Tensor) -> bool:
        """Take one epoch's validation loss, and return whether every model has run out of patience."""
        loss = loss if loss.shape == self.loss.shape else loss.mean()
        # A model that has run out stays stopped, as it would if it trained alone.
        improved = (loss < self.loss - self.least_gain) & (epoch - self.epoch <= self.patience)
        if improved.any():
            self.snapshot.save(improved if improved.dim() else None)
            self.loss = torch.where(improved, loss, self.loss)
            self.epoch = torch.where(improved, epoch, self.epoch)
        return bool((epoch - self.epoch >= self.patience).all())

    def restore(self) -> None:
        """Put back each model's best state. A model that has none keeps its present one."""
        unscored = self.epoch < 0
        if unscored.any():
            warnings.warn("A model never had a finite validation loss, so it keeps its last state.", stacklevel=2)
            self.snapshot.save(unscored if unscored.dim() else None)
        self.snapshot.restore()


def independent_shape(objective: Objective, rows: Rows, training: Collection[nn.Module]) -> torch.Size:
    """Return the batch shape if no trained parameter is shared between the models, and else an empty shape.

    Shapes alone cannot tell: five learners look like a batch of five. The first model's gradient can.

    Args:
        objective: The objective.
        rows: A few rows.
        training: The layers that train in training mode. Some, such as cuDNN's RNNs, have a gradient only there.
    """
    mll = objective.mll
    with evaluating(mll), torch.no_grad():
        shape = objective.score(rows).shape
    torch.clear_autocast_cache()  # Its weights have no gradient.
    if shape.numel() == 1:
        return shape
    named = {name: parameter for name, parameter in mll.named_parameters() if parameter.requires_grad}
    before = Snapshot(mll, ())
    with evaluating(mll.train()):  # The switch of mode clears the caches that were made without gradients.
        for layer in set(training) - set(batch_norms(mll)):
            layer.training = not isinstance(layer, gpytorch.Module)
        score = objective.score(rows)
        gradients = torch.autograd.grad(score.flatten()[0], list(named.values()), materialize_grads=True)
    before.restore()
    shared = [
        name
        for name, gradient in zip(named, gradients, strict=True)
        if gradient.shape[: score.dim()] != score.shape or gradient.reshape(score.numel(), -1)[1:].any()
    ]
    if shared and all(name.startswith("likelihood.") for name in shared):
        warnings.warn(
            f"The models share {', '.join(shared)}, so they share one best epoch. For independent models, build the "
            f"likelihood with batch_shape={score.shape}.",
            stacklevel=2,
        )
    return torch.Size() if shared else score.shape
