"""The one training loop, which ``fit``, the members of a cross-fit and related tasks all call."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from .._utils import collectives
from .._utils.modes import resting_parts
from .._utils.progress import progress_bar
from ._history import History
from ._states import BestState, Patience, Snapshot
from ._steps import Stepper

# The average of the weights spans about this last part of the epochs so far, so it needs no schedule.
_AVERAGED_PART = 0.1


class Loop:
    """Trains a module epoch by epoch, and keeps the state that scores best on held-out rows.

    If an epoch fails, the module goes back to the last state that gave a finite loss.

    Args:
        module: All that is trained.
        stepper: Its optimisers.
        batches: Gives the minibatches of an epoch, each with its number of rows.
        step: Updates the module from a minibatch, and returns the loss.
        score: Returns the held-out loss of the module as it is. Each of the stepper's ``models`` has its own.
        averages: Score and keep a running average of the weights (Polyak averaging), in place of the last ones.
        patience: When to stop for lack of a better score.
        whole_epochs: Undo an epoch that is interrupted, even if its weights are finite.
    """

    def __init__(
        self,
        module: nn.Module,
        stepper: Stepper,
        batches: Callable[[int], Iterable[tuple[Any, int]]],
        step: Callable[[Any], Tensor],
        *,
        score: Callable[[], Tensor] | None,
        averages: bool,
        patience: Patience = Patience(),  # noqa: B008
        whole_epochs: bool = False,
    ) -> None:
        self.module, self.stepper, self.ranks = module, stepper, stepper.ranks
        self._batches, self._step, self._score, self._whole_epochs = batches, step, score, whole_epochs
        self.history, self.out_of_patience = History(), False
        self._resting = resting_layers(module)
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        # The state at the start of an epoch counts as good only once a finite loss has come from it.
        self.good, self._unproven = self._snapshot(), self._snapshot()
        self.average = self._snapshot() if averages else None
        self.best = None if score is None else BestState(self._snapshot(), stepper.models, patience)

    @torch.enable_grad()
    def run(self, epochs: int, progress: bool | None, after_epoch: Callable[[History], Any] | None = None) -> History:
        """Train up to this epoch, or until ``after_epoch`` returns true. Leave the best state, in eval mode."""
        remaining = range(len(self.history), 0 if self.out_of_patience else epochs)
        is_shown = progress if collectives.rank(self.ranks.group) == 0 else False
        try:
            with progress_bar(remaining, is_shown, desc="fit", unit="epoch") as bar:
                for _ in bar:
                    bar.set_postfix(self._epoch(), refresh=False)
                    if (after_epoch is not None and after_epoch(self.history)) or self.out_of_patience:
                        break
        finally:
            if self.best is not None and self.history.best_epoch is not None:
                self.best.restore()
            self.module.zero_grad()
            self.module.train().eval()  # The switch of mode clears GPyTorch's caches.
            torch.clear_autocast_cache()
        return self.history

    def _epoch(self) -> dict[str, float]:
        """Train and score once, and return the mean losses."""
        self._unproven.save()
        losses: list[Tensor] = []
        try:
            train_loss = self._train(losses)
            validation_loss = self._validate(len(losses))
        except BaseException as error:
            self._recover(error, losses)
            raise
        self.good, self._unproven = self._unproven, self.good
        self.history._record(train_loss, validation_loss)
        means = {"loss": train_loss.mean().item()}
        if self.best is not None and validation_loss is not None:
            means["validation"] = validation_loss.mean().item()
            self.history.best_epoch = self.best.epoch
        self.stepper.end_epoch(means.get("validation", means["loss"]))
        return means

    def _train(self, losses: list[Tensor]) -> Tensor:
        self.module.train()
        for layer in self._resting:
            layer.training = False
        sizes = []
        for batch, size in self._batches(len(self.history)):
            losses.append(self._step(batch))
            sizes.append(size)
        # Checking once an epoch spares a device synchronisation per step.
        mean_loss = self.ranks.mean(losses, sizes)
        if self.ranks.any(not (mean_loss.isfinite().all() and self._parameters_are_finite())):
            raise self._divergence()
        self.ranks.share_state(must_agree=True)
        return mean_loss

    @torch.no_grad()
    def _validate(self, num_steps: int) -> Tensor | None:
        if self._score is None or self.best is None:
            return None
        self.module.eval()
        with self._averaged():
            loss = self._score()
            self.out_of_patience = self.best.update(len(self.history), loss, num_steps)
        torch.clear_autocast_cache()  # Its weights have no gradient.
        return loss

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        """Move the average on, and let the module hold it for a while."""
        if self.average is None:
            yield
            return
        latest = self._snapshot()
        self.average.approach(1 / (1 + _AVERAGED_PART * len(self.history)))
        try:
            self.average.restore()
            yield
        finally:
            latest.restore()

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.module, self._resting)

    def _recover(self, error: BaseException, losses: list[Tensor]) -> None:
        is_finite = self._parameters_are_finite()
        if isinstance(error, KeyboardInterrupt) and is_finite and not self._whole_epochs:
            return
        is_proven = losses[0].isfinite().all() if losses else isinstance(error, KeyboardInterrupt)
        (self._unproven if is_proven else self.good).restore()
        # NaN weights can trip a library's own check before the epoch ends.
        if not is_finite and isinstance(error, ValueError | RuntimeError):
            raise self._divergence() from error

    def _parameters_are_finite(self) -> bool:
        return bool(torch.stack([parameter.detach().sum() for parameter in self._parameters]).isfinite().all())

    def _divergence(self) -> FloatingPointError:
        return FloatingPointError(
            f"The loss or a parameter turned non-finite (NaN or infinity) in epoch {len(self.history)}. The model "
            "keeps its last good state. Standardise x and y, or lower the learning rate."
        )


def resting_layers(module: nn.Module) -> set[nn.Module]:
    """Return the frozen layers that stay in eval mode. GPyTorch's must follow the mode, which decides their caches."""
    return {layer for layer in resting_parts(module) if not isinstance(layer, gpytorch.Module)}
