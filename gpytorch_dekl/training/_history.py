"""The record of a fit."""

import torch
from torch import Tensor


class History:
    """The losses that :func:`fit` saw, one entry per epoch. ``len(history)`` is the number of epochs run.

    Attributes:
        best_epoch: The index of the epoch whose state is restored, or ``None`` without validation. In batch mode it has
            one entry per model, unless the models share parameters and so share an epoch. It is -1 for a model
            that never had a finite validation loss.
    """

    def __init__(self) -> None:
        self.best_epoch: Tensor | None = None
        self._train: list[Tensor] = []
        self._validation: list[Tensor] = []

    def __len__(self) -> int:
        """Return the number of epochs run."""
        return len(self._train)

    def __repr__(self) -> str:
        """Show the length and the best epoch."""
        return (
            f"History(epochs={len(self)}, best_epoch={None if self.best_epoch is None else self.best_epoch.tolist()})"
        )

    @property
    def train_loss(self) -> Tensor:
        """The negative objective, averaged over each epoch's rows: ``(epochs, *batch_shape)``."""
        return torch.stack(self._train) if self._train else torch.empty(0)

    @property
    def validation_loss(self) -> Tensor | None:
        """The negative log predictive density per validation row: ``(epochs, *batch_shape)``, or ``None``.

        In a fit with no epochs, a Gaussian noise counts at the level that suits those rows best.
        """
        return torch.stack(self._validation) if self._validation else None

    def _record(self, train_loss: Tensor, validation_loss: Tensor | None) -> None:
        self._train.append(train_loss.cpu())
        if validation_loss is not None:
            self._validation.append(validation_loss.cpu())
