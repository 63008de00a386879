"""The training loop."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, cast

import torch
from gpytorch.mlls import MarginalLogLikelihood
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._data.rows import Rows
from .._data.sources import Data
from .._files.archive import FilePath, plain
from .._utils import collectives
from .._utils.checks import check_count
from .._utils.collectives import Group
from .._utils.memory import keep_freed_memory
from .._utils.progress import progress_bar
from ._checkpoints import Checkpoint, has_fixed_epochs
from ._data import open_data
from ._history import History
from ._holdout import holding_only, recording, split
from ._objective import Objective
from ._optimizers import resolve_optimizers
from ._ranks import Ranks
from ._run import Run
from ._scales import warn_of_scale
from ._steps import Stepper
from ._units import NoiseScaling, adopt_units

# The most epochs of a fit that is given none, and the rate of one that is given epochs alone.
_MAX_EPOCHS, _PLAIN_RATE = 1000, 1e-3


@torch.enable_grad()
def fit(
    mll: MarginalLogLikelihood,
    data: Data,
    *,
    validation: Data | None = None,
    epochs: int | None = None,
    batch_size: int = 128,
    lr: float | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    patience: int | None = None,
    callback: Callable[[History], bool | None] | None = None,
    generator: torch.Generator | None = None,
    progress: bool | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int = 1,
    group: Group = None,
    scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
    max_grad_norm: float | None = None,
    compile: bool = False,
) -> History:
    """Maximise an objective over its model and likelihood, and leave both in eval mode.

    With no ``epochs`` it chooses for itself. It holds out a fifth of the rows unless it has ``validation``, stops when
    they stop improving, and sets a Gaussian noise to their error. An untrained :class:`DEKL` then takes x and y in
    their own units, and predicts in them. :func:`refine` recognises the rows that were held out.

    With ``epochs`` it runs that schedule on all the rows as they are, so standardise them, and pass ``validation``.
    A frozen part that is in eval mode stays there.

    In batch mode the models train together, on shared rows or on their own (``x`` of shape ``(R, N, D)``). Each
    independent model gets its own best epoch.

    If training fails or is interrupted, the exception reaches the caller and the model keeps its last good state: the
    best one if there is validation data.

    Args:
        mll: The objective, such as ``VariationalELBO(likelihood, model, num_data=len(y))``.
        data: ``(x, y)`` as tensors or arrays, or a DataLoader of such pairs. x may be a dict or a tuple of them, and
            may hold NaN if the network handles it. Arrays and batches move to the model's device and dtype. With
            ``FixedNoiseGaussianLikelihood``, a DataLoader and the validation data give ``(x, y, noise)``.
        validation: Held-out data. The epoch with the best log predictive density on it is restored. The state
            before the first epoch does not compete.
        epochs: The largest number of passes over the data. By default ``fit`` chooses, up to 1,000.
        batch_size: Rows per step, for ``(x, y)``. An ``ExactGP`` always takes all its rows.
        lr: The learning rate of the default optimiser. With ``epochs`` the default is 0.001. Without, it is 0.01, and
            less for wide layers.
        optimizer: One optimiser or several. The default is fused Adam, with NGD for a natural variational family.
        patience: Stop after this many epochs without a better validation loss.
        callback: Called with the :class:`History` after each epoch. Return ``True`` to stop.
        generator: The source of the shuffles of ``(x, y)``.
        progress: Whether to show a bar. By default there is one on a terminal and in a notebook.
        checkpoint: A file that is replaced atomically as training goes on. If it exists, the run resumes from it, to
            the result that it would have had without a break. It holds the optimisers, the schedulers and the random
            states, but not the state of a callback. A large frozen trunk is written once, to ``<checkpoint>.frozen``.
        checkpoint_every: The number of epochs between writes. The last epoch is always written.
        group: The ranks that each pass their own part of ``data`` and ``validation``, such as
            ``torch.distributed.group.WORLD``. The objective's ``num_data`` counts all their rows. A model with a
            :class:`~gpytorch_dekl.distributed.ShardedEnsemble` needs no group, and the same rows on every rank.
        scheduler: One scheduler or several, of the given ``optimizer``. Each steps after every minibatch, except that
            ``ReduceLROnPlateau`` steps after every epoch, on the validation loss or else the training loss.
        max_grad_norm: Clip the gradient's norm to this. Each independent model in a batch has a norm of its own.
        compile: Compile the step, which takes some seconds and needs a C++ compiler. It pays most in long fits of
            small networks of stock layers. Where it cannot apply, one warning says why and the fit is eager.

    Raises:
        FloatingPointError: If the loss or a parameter turns NaN or infinite.

    Example:
        >>> x = torch.randn(100, 8)
        >>> model, likelihood = DEKL(MLPEnsemble(8)), gpytorch.likelihoods.GaussianLikelihood()
        >>> history = fit(gpytorch.mlls.VariationalELBO(likelihood, model, num_data=100), (x, 500 + 20 * x[:, 0]))
        >>> round(model(torch.eye(1, 8)).mean.item(), -1)
        520.0
    """
    objective = Objective(mll)
    is_automatic = epochs is None and not has_fixed_epochs(checkpoint)
    epochs = _MAX_EPOCHS if epochs is None else epochs
    lr = _PLAIN_RATE if lr is None and not is_automatic else lr
    check_count("epochs", epochs, minimum=0)
    check_count("batch_size", batch_size)
    if patience is not None:
        check_count("patience", patience)
        if validation is None and not is_automatic:
            raise ValueError(f"patience={patience} needs validation data to watch. Pass validation=(x, y).")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the History, got {type(callback).__name__}.")
    check_count("checkpoint_every", checkpoint_every)
    ranks = Ranks(objective, group)
    stepper = Stepper(resolve_optimizers(mll, optimizer, lr), scheduler, max_grad_norm, ranks)

    keep_freed_memory()
    ranks.share_randomness(generator)
    source, held_out = open_data(objective, data, validation)
    rows_per_step = source.whole.num_rows if objective.is_exact and source.whole is not None else batch_size
    if not objective.is_evidence and (num_rows := source.plan_steps(rows_per_step, generator, group)) is not None:
        objective.check_num_data(num_rows)
    settings: dict[str, Any] = {"batch_size": plain(batch_size), "lr": plain(lr), "patience": plain(patience or 0)}
    settings |= {"use of validation": validation is not None, "use of a generator": generator is not None}
    settings |= {
        "use of epochs": not is_automatic,
        "max_grad_norm": plain(max_grad_norm),
        "scheduler": [type(each).__name__ for each in stepper.schedulers],
    }
    if checkpoint is not None or (ranks.group is not None and group is None):
        settings["data"] = collectives.gather(
            (source.describe(), "none" if held_out is None else held_out.describe()), group
        )
    collectives.require_same(ranks.group, epochs=epochs, checkpoints=checkpoint and checkpoint_every, **settings)

    training, held_out_keys = source, None
    if is_automatic and held_out is None:
        if group is not None and source.whole is None:
            raise ValueError("With group=, fit cannot hold out rows of a DataLoader. Pass validation= or epochs=.")
        training, held_out, held_out_keys = split(objective, source)
        training.plan_steps(rows_per_step, generator, group)
    with ExitStack() as stack:
        stack.enter_context(recording(objective, held_out_keys))
        if objective.is_exact and held_out_keys is not None:
            stack.enter_context(holding_only(objective, cast(Rows, training.whole), cast(Rows, source.whole)))
        if is_automatic:
            adopt_units(objective, training)
            scaling = stack.enter_context(NoiseScaling(objective))
            callback = None if callback is None else scaling.paused()(callback)
        warn_of_scale(objective, training)
        options = {"compile": compile, "is_automatic": is_automatic}
        run = Run(objective, ranks, stepper, training, held_out, batch_size, patience, **options)
        saver = None if checkpoint is None else Checkpoint(checkpoint, run, settings, every=checkpoint_every)
        if saver is not None:
            saver.resume()
        try:
            _train(run, epochs, callback, saver, progress if collectives.rank(ranks.group) == 0 else False)
        finally:
            run.finish()
        run.calibrate()
    if is_automatic and objective.is_evidence:  # The noise is new, and the held-out rows may now join.
        mll._set_posterior(source, group)
    return run.history


def _train(
    run: Run,
    epochs: int,
    callback: Callable[[History], bool | None] | None,
    saver: Checkpoint | None,
    progress: bool | None,
) -> None:
    remaining = range(len(run.history), 0 if run.out_of_patience else epochs)
    with progress_bar(remaining, progress, desc="fit", unit="epoch") as bar:
        for epoch in bar:
            run.epoch()
            if not bar.disable:
                bar.set_postfix(run.latest, refresh=False)
            stop = run.ranks.any(bool(callback is not None and callback(run.history))) or run.out_of_patience
            if saver is not None and (stop or epoch + 1 == epochs or (epoch + 1) % saver.every == 0):
                saver.save()
            if stop:
                break
