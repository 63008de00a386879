"""The training loop."""

import sys
from collections.abc import Callable, Sequence

import torch
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

from .._checks import check_count
from .._data import Data
from .._modes import evaluating
from ._batches import Batches, make_batches
from ._history import History
from ._objective import Objective
from ._optimizers import resolve_optimizers
from ._states import BestState, Snapshot


@torch.enable_grad()
def fit(
    mll: MarginalLogLikelihood,
    data: Data,
    *,
    validation: Data | None = None,
    epochs: int = 1000,
    batch_size: int = 128,
    lr: float = 1e-3,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    patience: int | None = None,
    callback: Callable[[History], bool | None] | None = None,
    generator: torch.Generator | None = None,
    progress: bool | None = None,
) -> History:
    """Maximise an objective over its model and likelihood, and leave both in eval mode.

    The data is never rescaled, so standardise it first. Pass ``validation``: trained on and on, the learned noise
    shrinks to the training residual and the intervals become too narrow.

    In batch mode the models train together, on shared rows or on their own (``x`` of shape ``(R, N, D)``). Each
    independent model gets its own best epoch.

    If training fails or is interrupted, the exception reaches the caller and the model keeps its last good state: the
    best one if there is validation data.

    Args:
        mll: The objective, such as ``VariationalELBO(likelihood, model, num_data=len(y))``.
        data: ``(x, y)``, or a DataLoader of such pairs, whose batches are moved to the model's device. With
            ``FixedNoiseGaussianLikelihood``, a DataLoader and the validation data give ``(x, y, noise)``.
        validation: Held-out data. The epoch with the best log predictive density on it is restored. The state
            before the first epoch does not compete.
        epochs: The largest number of passes over the data.
        batch_size: Rows per step, for ``(x, y)``. An ``ExactGP`` always takes all its rows.
        lr: The learning rate of the default optimiser.
        optimizer: One optimiser or several. The default is fused Adam, with NGD for a natural variational family.
        patience: Stop after this many epochs without a better validation loss.
        callback: Called with the :class:`History` after each epoch. Return ``True`` to stop.
        generator: The source of the shuffles of ``(x, y)``.
        progress: Whether to show a bar. By default there is one on a terminal and in a notebook.

    Raises:
        FloatingPointError: If the loss or a parameter turns NaN or infinite.

    Example:
        >>> x, y = torch.randn(100, 8), torch.randn(100)
        >>> model, likelihood = DEKL(MLPEnsemble(8)), gpytorch.likelihoods.GaussianLikelihood()
        >>> mll = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=80)
        >>> fit(mll, (x[:80], y[:80]), validation=(x[80:], y[80:]), epochs=3).validation_loss.shape
        torch.Size([3])
    """
    objective = Objective(mll)
    check_count("epochs", epochs, minimum=0)
    check_count("batch_size", batch_size)
    if patience is not None:
        check_count("patience", patience)
        if validation is None:
            raise ValueError(f"patience={patience} needs validation data to watch. Pass validation=(x, y).")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the History, got {type(callback).__name__}.")
    optimizers = resolve_optimizers(mll, optimizer, lr)
    batches, held_out = make_batches(objective, data, validation, batch_size=batch_size, generator=generator)

    _keep_freed_memory()
    run = _Run(objective, optimizers, batches, held_out, patience)
    try:
        with _progress_bar(epochs, progress) as bar:
            for _ in bar:
                out_of_patience = run.epoch()
                if not bar.disable:
                    bar.set_postfix(run.latest, refresh=False)
                if (callback is not None and callback(run.history)) or out_of_patience:
                    break
    finally:
        run.finish()
    return run.history


class _Run:
    """The state of one call of :func:`fit`."""

    def __init__(
        self,
        objective: Objective,
        optimizers: list[Optimizer],
        batches: Batches,
        held_out: Batches | None,
        patience: int | None,
    ) -> None:
        self.objective, self.optimizers, self.batches, self.held_out = objective, optimizers, batches, held_out
        self.history = History()
        self.latest: dict[str, float] = {}
        self.best = None
        if held_out is not None:
            with evaluating(objective.mll):
                self.best = BestState(objective, next(iter(held_out)), patience)
        self._parameters = [parameter for parameter in objective.mll.parameters() if parameter.requires_grad]
        # The state at the start of an epoch counts as good only once a finite loss has come from it.
        self._good, self._unproven = Snapshot(objective.mll), Snapshot(objective.mll)

    def epoch(self) -> bool:
        """Train and validate once, and return whether patience has run out."""
        self._unproven.save()
        losses: list[Tensor] = []
        try:
            train_loss = self._train(losses)
            validation_loss = self._validate()
        except BaseException as error:
            self._recover(error, losses)
            raise
        self._good, self._unproven = self._unproven, self._good
        self.history._record(train_loss, validation_loss)
        self.latest["loss"] = train_loss.mean().item()
        if self.best is None or validation_loss is None:
            return False
        self.latest["validation"] = validation_loss.mean().item()
        out_of_patience = self.best.update(len(self.history) - 1, validation_loss)
        self.history.best_epoch = self.best.epoch.cpu()
        return out_of_patience

    def finish(self) -> None:
        """Restore the best state, and leave the modules ready to predict."""
        if self.best is not None and self.history.best_epoch is not None:
            self.best.restore()
        self.objective.mll.zero_grad()
        self.objective.mll.train().eval()  # The switch of mode clears GPyTorch's caches.

    def _train(self, losses: list[Tensor]) -> Tensor:
        self.objective.mll.train()
        sizes = []
        for rows in self.batches:
            for optimizer in self.optimizers:
                optimizer.zero_grad()
            loss = self.objective.loss(rows)
            losses.append(loss.detach())
            sizes.append(rows.num_rows)
            loss.sum().backward()  # A sum, so that a model's gradient does not depend on the size of its batch.
            for optimizer in self.optimizers:
                optimizer.step()
        # Checking once an epoch spares a device synchronisation per step.
        mean_loss = _weighted_mean(losses, sizes)
        if not (mean_loss.isfinite().all() and self._parameters_are_finite()):
            raise self._divergence()
        return mean_loss

    @torch.no_grad()
    def _validate(self) -> Tensor | None:
        if self.held_out is None:
            return None
        self.objective.mll.eval()
        scores, sizes = zip(*((self.objective.score(rows), rows.num_rows) for rows in self.held_out), strict=True)
        return _weighted_mean(scores, sizes)

    def _recover(self, error: BaseException, losses: list[Tensor]) -> None:
        finite = self._parameters_are_finite()
        if isinstance(error, KeyboardInterrupt) and finite:
            return
        (self._unproven if losses and losses[0].isfinite().all() else self._good).restore()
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


def _weighted_mean(values: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    stacked = torch.stack(tuple(values), dim=-1)
    return stacked @ (stacked.new_tensor(sizes) / sum(sizes))


def _keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the system, which can halve the speed of batch mode.

    It keeps up to twice the largest block that it has seen freed. This block is never touched, so it costs nothing.
    """
    bytes(30 * 2**20)


def _progress_bar(epochs: int, progress: bool | None) -> tqdm:
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not progress:
        return tqdm(range(epochs), disable=True)
    from tqdm import auto  # Late, because it warns in a notebook that has no widgets.

    return auto.tqdm(range(epochs), desc="fit", unit="epoch")
