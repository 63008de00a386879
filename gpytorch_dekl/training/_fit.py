"""Training any of GPyTorch's objectives."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._data.reading import Data, open_source
from .._data.rows import Rows
from .._data.source import Source
from .._files.archive import FilePath, plain
from .._utils import collectives
from .._utils.checks import check_count
from .._utils.collectives import Group
from .._utils.inputs import Placement
from .._utils.memory import keep_freed_memory
from .._utils.random import default_generators
from ..likelihoods import EachOutput
from ._checkpoints import Checkpoint, read_checkpoint
from ._epochs import objective_loop
from ._error_bars import set_error_bars
from ._history import History
from ._holdout import Validation, hold_out_rows, holding_only, recording
from ._objective import Objective
from ._old_checkpoints import with_validation
from ._optimizers import resolve_optimizers
from ._ranks import Ranks
from ._scales import warn_of_scale
from ._steps import Stepper
from ._targets import latents_of, open_rows, skips_missing_targets
from ._units import NoiseScaling, adopt_units, takes_units

# The most epochs of a fit that is given none, and the rate of one that is given epochs alone.
_MAX_EPOCHS, _PLAIN_RATE = 1000, 1e-3


@torch.enable_grad()
def fit(
    mll: MarginalLogLikelihood,
    data: Data,
    *,
    validation: Data | None = None,
    groups: Any = None,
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
    their loss stops improving, and calibrates the noise and the posterior's width on them. For a new :class:`DEKL` it
    also standardises x and y, so that you pass them and get predictions as they are. :func:`refine` and a later fit
    recognise the held-out rows.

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
        groups: Each row's subject, ``(N,)``. Whole subjects are held out, so the error bars are those for new ones.
            By default, copies of a row are held out together, and so are runs of overlapping windows.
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
            states, but not the state of a callback.
        checkpoint_every: The number of epochs between writes. The last epoch is always written.
        group: The processes that each pass their own part of ``data`` and ``validation``, such as
            ``torch.distributed.group.WORLD``. The objective's ``num_data`` counts all their rows. A model with a
            :class:`~gpytorch_dekl.distributed.ShardedEnsemble` needs no group, and the same rows on every rank.
        scheduler: One scheduler or several, of the given ``optimizer``. Each steps after every minibatch, except that
            ``ReduceLROnPlateau`` steps after every epoch, on the validation loss or else the training loss.
        max_grad_norm: Clip the gradient's norm to this. Each independent model in a batch has a norm of its own.
        compile: Compile the step, which takes some seconds and needs a C++ compiler. It pays most in long fits of
            small networks of stock layers. Where it cannot apply, one warning says why and the fit is eager.

    Returns:
        The losses of each epoch.

    Raises:
        FloatingPointError: If the loss or a parameter turns NaN or infinite.

    Example:
        >>> x = torch.randn(100, 8)
        >>> model, likelihood = DEKL(MLPEnsemble(8)), gpytorch.likelihoods.GaussianLikelihood()
        >>> history = fit(gpytorch.mlls.VariationalELBO(likelihood, model, num_data=100), (x, 500 + 20 * x[:, 0]))
        >>> round(model(torch.eye(1, 8)).mean.item(), -1)
        520.0
    """
    objective, saved = Objective(mll), read_checkpoint(checkpoint)
    # A run that was saved with the default epochs of an earlier release goes on under those.
    is_automatic = epochs is None and not (saved and saved["settings"]["use of epochs"])
    holds_out = is_automatic and validation is None
    epochs = _MAX_EPOCHS if epochs is None else epochs
    lr = _PLAIN_RATE if lr is None and not is_automatic else lr
    check_count("epochs", epochs, minimum=0)
    check_count("batch_size", batch_size)
    check_count("checkpoint_every", checkpoint_every)
    _check_options(
        patience, callback, groups, has_validation=is_automatic or validation is not None, holds_out=holds_out
    )
    ranks, saver = Ranks(mll, group), None

    keep_freed_memory()
    ranks.share_randomness(objective.device, generator)
    adopts_units = is_automatic and takes_units(mll.model)
    may_promote = adopts_units and not (saved and saved["format_version"] < 4)  # A saved run keeps its dtype.
    source, given = _open(objective, data, validation, group, may_promote)
    stepper = Stepper(mll, resolve_optimizers(mll, optimizer, lr), scheduler, max_grad_norm, ranks)
    settings: dict[str, Any] = {
        "batch_size": plain(batch_size),
        "lr": plain(lr),
        "patience": plain(patience or 0),
        "use of validation": validation is not None,
        "use of a generator": generator is not None,
        "use of epochs": not is_automatic,
        "max_grad_norm": plain(max_grad_norm),
        "scheduler": [type(each).__name__ for each in stepper.schedulers],
    }
    if checkpoint is not None or (ranks.group is not None and group is None):
        settings["data"] = collectives.gather((source.describe(), "none" if given is None else given.describe()), group)
    collectives.require_same(ranks.group, epochs=epochs, checkpoints=checkpoint and checkpoint_every, **settings)
    if checkpoint is not None:
        if saved and source.num_places is None:
            saved = with_validation(saved, settings)
        saver = Checkpoint(checkpoint, saved, mll, stepper, settings)
    del saved  # It is as large as the model, several times over.

    training, held_out = source, None if given is None else Validation(given)
    if holds_out:
        resumed = None if saver is None else saver.held_out(source, are_labels=objective.response.is_categorical)
        training, held_out = hold_out_rows(objective, source, groups, group, resumed)
    if not objective.is_evidence:
        objective.check_num_data(training.plan_steps(None if objective.is_exact else batch_size, generator, group) or 0)
    split, generators = held_out and held_out.split, [*training.generators, *default_generators(objective.device)]
    earlier = copy.deepcopy(mll.likelihood) if held_out is not None and not held_out.is_unseen else None

    with ExitStack() as stack:
        stack.enter_context(recording(objective, held_out, group))
        if objective.is_exact and holds_out:
            stack.enter_context(holding_only(objective, cast(Rows, training.whole), cast(Rows, source.whole)))
        if adopts_units:
            adopt_units(objective, training)
        warn_of_scale(objective, training)
        with NoiseScaling(objective, is_automatic) as scaling:
            options: dict[str, Any] = {"batch_size": batch_size, "patience": patience, "compile": compile}
            loop = objective_loop(objective, stepper, training, held_out and held_out.source, is_automatic, **options)
            shown = callback and scaling.paused()(callback)

            def after_epoch(history: History) -> bool:
                stops = ranks.any(bool(shown and shown(history))) or loop.out_of_patience
                if saver is not None and (stops or len(history) == epochs or len(history) % checkpoint_every == 0):
                    saver.save(loop, generators, split and split.is_held_out)
                return stops

            if saver is not None:
                saver.resume(loop, generators)
            history = loop.run(epochs, progress, after_epoch)
        if is_automatic and held_out is not None and objective.can_calibrate:
            set_error_bars(objective, held_out, group, earlier)
    if is_automatic and objective.is_evidence:  # The noise is new, and the held-out rows may now join.
        mll._set_posterior(source, group)
    return history


def _check_options(patience: int | None, callback: Any, groups: Any, *, has_validation: bool, holds_out: bool) -> None:
    if patience is not None:
        check_count("patience", patience)
        if not has_validation:
            raise ValueError(f"patience={patience} needs validation data to watch. Pass validation=(x, y).")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the History, got {type(callback).__name__}.")
    if groups is not None and not holds_out:
        raise ValueError(
            "groups= chooses the rows that fit holds out, but with epochs= or validation= it holds none out. Leave "
            "out one or the other. A process group is passed as group=."
        )


def _open(
    objective: Objective, data: Data, validation: Data | None, group: Group, may_promote: bool
) -> tuple[Source, Source | None]:
    """Return the checked sources. If float32 would lose the data's variation, the objective may turn to float64."""
    mll, model = objective.mll, objective.model
    source = open_source(data, Placement.of(model))
    if may_promote and any(collectives.gather(source.rounded_part() is not None, group)):
        source.placement = Placement.of(mll.double().model)
    latents = partial(latents_of, model)
    rules, held_out = open_rows(source, validation, latents, mll.likelihood, allow_nan=skips_missing_targets(mll))
    if isinstance(rules.response, EachOutput):
        objective.apply_to_each_output(rules.response)
    if objective.is_exact:
        _check_own_data(model, source.whole, group)
    return source, held_out


def _check_own_data(model: Any, rows: Rows | None, group: Group) -> None:
    """Require the rows that an ``ExactGP`` holds."""
    if group is not None:
        raise TypeError("An ExactGP cannot split its rows over ranks. Use DEKL with ExactLogEvidence.")
    if rows is None:
        raise TypeError("An ExactGP trains on all its rows at once. Pass (x, y) rather than a DataLoader.")
    if not isinstance(rows.x, Tensor):
        raise TypeError(f"An ExactGP takes x as one tensor, got a {type(rows.x).__name__}. Use DEKL instead.")
    held = [*(model.train_inputs or ()), model.train_targets]
    if len(held) != 2 or not all(
        ours.shape == theirs.shape and torch.allclose(ours, theirs.to(ours), rtol=0, atol=0, equal_nan=True)
        for ours, theirs in zip((rows.x, rows.y), held, strict=True)
    ):
        raise ValueError(
            f"An ExactGP predicts from the data that it holds, which differs from this x {tuple(rows.x.shape)} and "
            f"y {tuple(rows.y.shape)}. Call model.set_train_data(x, y, strict=False) with these shapes first."
        )
