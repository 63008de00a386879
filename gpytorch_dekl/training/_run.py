"""The epochs of one fit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import gpytorch
import torch
from torch import Tensor

from .._data.rows import Rows
from .._data.sources import Minibatch, Source
from .._utils import collectives
from .._utils.memory import CHUNK_ROWS
from .._utils.modes import resting_parts
from ._compiled import compiled_step
from ._history import History
from ._noise import best_nll, error_moments, has_free_noise, set_noise, upper_mean_square
from ._objective import AllRows, Objective
from ._ranks import Ranks
from ._states import BestState, Snapshot, independent_shape
from ._steps import Stepper

# Enough rows to give every parameter a gradient.
_PROBE_ROWS = 32
# A fit with no epochs stops once both these many epochs and these many steps have not gained this many nats a row.
_PATIENCE_EPOCHS, _PATIENCE_STEPS, _LEAST_GAIN = 30, 500, 0.001
# It validates and keeps an average of the weights over about this last part of its epochs, which needs no schedule.
_AVERAGED_PART = 0.1


class Run:
    """The state of one call of :func:`fit`. It is automatic if that was given no epochs."""

    def __init__(
        self,
        objective: Objective,
        ranks: Ranks,
        stepper: Stepper,
        source: Source,
        held_out: Source | None,
        batch_size: int,
        patience: int | None,
        *,
        compile: bool,
        is_automatic: bool,
    ) -> None:
        self.objective, self.ranks, self.stepper = objective, ranks, stepper
        self.source, self.held_out = source, held_out
        self._validation_size = max(batch_size, CHUNK_ROWS)  # It keeps no graph, so it can afford more rows.
        self.history = History()
        self.latest: dict[str, float] = {}
        self.out_of_patience = False
        mll = objective.mll
        # GPyTorch's own modules must follow the mode, frozen or not: it decides what they compute and cache.
        self.resting = {layer for layer in resting_parts(mll) if not isinstance(layer, gpytorch.Module)}
        ranks.share_state(must_agree=False)
        if held_out is not None or stepper.max_grad_norm is not None:
            training = set(mll.modules()) - self.resting
            stepper.models = independent_shape(objective, (held_out or source).sample(_PROBE_ROWS), training)
        self.best = None
        if held_out is not None:
            self.best = BestState(Snapshot(mll, self.resting), stepper.models, objective.device, patience)
        self._chooses_patience = is_automatic and patience is None
        self._sets_noise = is_automatic and has_free_noise(objective)
        # Steps on all the rows at once have no noise to average out.
        averages = is_automatic and not (objective.is_exact or objective.is_evidence)
        self.average, self._unaveraged = (Snapshot(mll, self.resting) if averages else None for _ in range(2))
        self._loss = ranks.loss_function()
        self._compiled = compiled_step(objective, ranks, stepper, source) if compile else None
        self._parameters = [parameter for parameter in mll.parameters() if parameter.requires_grad]
        # The state at the start of an epoch counts as good only once a finite loss has come from it.
        self.good, self._unproven = Snapshot(mll, self.resting), Snapshot(mll, self.resting)

    def epoch(self) -> None:
        """Train and validate once."""
        self._unproven.save()
        losses: list[Tensor] = []
        try:
            # Tensors were compared before the first epoch, and the ranks' weights are compared after each.
            with self.ranks.trusting(self.source.whole is not None and not self.objective.is_evidence):
                train_loss = self._train(losses)
            with self._averaged():
                validation_loss = self._validate()
                self._keep_best(validation_loss, len(losses))
        except BaseException as error:
            self._recover(error, losses)
            raise
        self.good, self._unproven = self._unproven, self.good
        self.history._record(train_loss, validation_loss)
        self.latest["loss"] = train_loss.mean().item()
        if self.best is not None and validation_loss is not None:
            self.latest["validation"] = validation_loss.mean().item()
            self.history.best_epoch = self.best.epoch.cpu()
        self.stepper.end_epoch(self.latest.get("validation", self.latest["loss"]))

    def finish(self) -> None:
        """Restore the best state, and leave the modules ready to predict."""
        if self.best is not None and self.history.best_epoch is not None:
            self.best.restore()
        del self._loss  # Removes the hooks of DistributedDataParallel.
        self.objective.mll.zero_grad()
        self.objective.mll.train().eval()  # The switch of mode clears GPyTorch's caches.
        torch.clear_autocast_cache()

    @torch.no_grad()
    def calibrate(self) -> None:
        """After :meth:`finish`, set a Gaussian noise to the larger of the held-out and the training error."""
        if self._sets_noise and self.held_out is not None:
            held_out, training = (self._error_moments(source) for source in (self.held_out, self.source))
            set_noise(self.objective, upper_mean_square(*held_out).maximum(upper_mean_square(*training)))
            self.objective.mll.train().eval()

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        if self.average is None or self._unaveraged is None:
            yield
            return
        self._unaveraged.save()
        self.average.approach(1 / (1 + _AVERAGED_PART * len(self.history)))
        try:
            self.average.restore()
            yield
        finally:
            self._unaveraged.restore()

    def _keep_best(self, loss: Tensor | None, num_steps: int) -> None:
        if self.best is None or loss is None:
            return
        if self._chooses_patience:
            self.best.patience, self.best.least_gain = max(_PATIENCE_EPOCHS, _PATIENCE_STEPS // num_steps), _LEAST_GAIN
        self.out_of_patience = self.best.update(len(self.history), loss)

    def _train(self, losses: list[Tensor]) -> Tensor:
        self.objective.mll.train()
        for layer in self.resting:
            layer.training = False
        if self._compiled is not None:
            self._compiled.start_epoch()
        sizes, all_rows = [], AllRows(self.source, self.ranks.row_group)
        for batch in [all_rows] if self.objective.is_evidence else self.source.minibatches(len(self.history)):
            losses.append(self._step(batch))
            sizes.append(batch.size(0) if isinstance(batch, Tensor) else batch.num_rows)
        self.objective.check_num_data(sum(sizes))
        # Checking once an epoch spares a device synchronisation per step.
        mean_loss = self._mean(losses, sizes)
        if self.ranks.any(not (mean_loss.isfinite().all() and self._parameters_are_finite())):
            raise self._divergence()
        self.ranks.share_state(must_agree=True)
        if self.objective.is_evidence:
            self.objective.mll._set_posterior(self.source, self.ranks.row_group)
        return mean_loss

    def _step(self, batch: Minibatch | AllRows) -> Tensor:
        if self._compiled is not None:
            return self._compiled(cast(Minibatch, batch))
        rows = batch if isinstance(batch, AllRows) else self.source.rows_of(batch)
        return self.stepper.step(self._loss, rows, self.source.weight)

    @torch.no_grad()
    def _validate(self) -> Tensor | None:
        if self.held_out is None:
            return None
        self.objective.mll.eval()
        if self._sets_noise:
            return best_nll(self._error_moments(self.held_out)[0])
        return self._over_rows(self.objective.score, self.held_out)[0]

    def _error_moments(self, source: Source) -> tuple[Tensor, int]:
        moments, num_rows = self._over_rows(partial(error_moments, self.objective), source)
        return moments, sum(collectives.gather(num_rows, self.ranks.row_group))

    def _over_rows(self, function: Callable[[Rows], Tensor], source: Source) -> tuple[Tensor, int]:
        """Return a function's mean over the rows, and this rank's number of them."""
        chunks = source.chunks(self._validation_size)
        values, sizes = zip(*((function(rows), rows.num_rows) for rows in chunks), strict=True)
        torch.clear_autocast_cache()  # Its weights have no gradient.
        return self._mean(values, sizes), sum(sizes)

    def _mean(self, values: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
        stacked = torch.stack(tuple(values), dim=-1)
        return self.ranks.mean((stacked * (stacked.new_tensor(sizes) / sum(sizes))).sum(-1), sum(sizes))

    def _recover(self, error: BaseException, losses: list[Tensor]) -> None:
        finite = self._parameters_are_finite()
        if isinstance(error, KeyboardInterrupt) and finite and not self.objective.is_evidence:
            return
        # Under the evidence, only the state at the start of an epoch has a q that belongs to its learners.
        proven = losses[0].isfinite().all() if losses else isinstance(error, KeyboardInterrupt)
        (self._unproven if proven else self.good).restore()
        # NaN weights can trip a library's own check before the epoch ends.
        if not finite and isinstance(error, ValueError | RuntimeError):
            raise self._divergence() from error

    def _parameters_are_finite(self) -> bool:
        return bool(torch.stack([parameter.detach().sum() for parameter in self._parameters]).isfinite().all())

    def _divergence(self) -> FloatingPointError:
        return FloatingPointError(
            f"The loss or a parameter turned non-finite (NaN or infinity) in epoch {len(self.history)}. The model "
            "keeps its last good state. Standardise x and y, or lower the learning rate."
        )
