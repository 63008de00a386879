"""The members of a cross-fit: networks that train as one batch, each on its own fold.

Member k has the features Φₖ(x), and for each output independent Gaussian weights, q = N(μₖ, diag σₖ²). It minimises the
free energy of Eq. 5 on its rows: KL(q ‖ N(0, I)) / n, less the mean expected log density.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, islice
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from .._data.folds import Folds
from .._utils.checks import check_count, check_positive
from .._utils.inputs import Inputs, Placement, at_least_float32, select_rows
from .._utils.memory import CHUNK_ROWS, join_rows, keep_freed_memory
from .._utils.random import fill_normal, permutation
from .._weights import LowRankPlusDiagonal
from ..learners import Concatenated, MLPEnsemble
from ..training import History, Loop, Stepper
from ._muon import StackedMuon

# A fit is too short for Σ to shrink far, so it starts narrow. A wider one keeps logits from growing.
_REAL_STDDEV, _LATENT_STDDEV = 0.02, 0.1
# How often a fit measures the held-out error, and on how many rows.
_NUM_CHECKS, _MAX_CHECKED_ROWS = 30, 20_000
# A fit ends early once this many checks in a row have been worse than the best by this factor.
_PATIENCE, _CLEARLY_WORSE = 7, 1.02
# The held-out loss of fewer rows is too erratic to end a fit.
_MIN_ROWS_TO_STOP = 1500


class Schedule(NamedTuple):
    """How long and how fast the members train, and whether that is shown."""

    num_steps: int
    batch_size: int
    lr: float
    progress: bool | None

    @classmethod
    def for_rows(cls, num_rows: int, num_steps: int | None, lr: float, progress: bool | None) -> "Schedule":
        """Check what is given, and choose the rest from the number of rows."""
        if num_steps is None:
            num_steps = round(max(600, 22 * math.sqrt(num_rows)))
        check_count("num_steps", num_steps)
        return cls(num_steps, 128 if num_rows < 3000 else 256, check_positive("lr", lr, 1).item(), progress)


class Network(NamedTuple):
    """A feature network that holds one member or a batch of them, with F features each."""

    module: nn.Module
    num_members: int
    num_features: int

    @property
    def dtype(self) -> torch.dtype:
        """That of the algebra on its features."""
        return at_least_float32(Placement.of(self.module).dtype)


class Problem(NamedTuple):
    """What a cross-fit works on.

    Attributes:
        networks: The untrained members, which are trained in place.
        x: Their inputs, N rows.
        columns: From those to standardised float64 columns, in which distance makes sense. ``None`` if there are none.
        folds: Each member's rows.
        schedule: The length of their training.
        generator: The source of all draws.
        origins: For each column, the number of the variable that it encodes. By default each is a variable.
    """

    networks: Sequence[Network]
    x: Inputs
    columns: nn.Module | None
    folds: Folds
    schedule: Schedule
    generator: torch.Generator
    origins: Sequence[int] | None = None

    @property
    def dtype(self) -> torch.dtype:
        """That of the members' algebra."""
        return self.networks[0].dtype

    def joined_with(self, others: Sequence[nn.Module]) -> nn.Module:
        """Return the members' features, followed by those of other networks, which read the columns."""
        members = [network.module for network in self.networks]
        return Concatenated(
            [*members, nn.Sequential(cast(nn.Module, self.columns), Concatenated(others))] if others else members
        )

    def columns_at(self, rows: Tensor) -> Tensor:
        """Return the standardised columns of some rows."""
        return cast(nn.Module, self.columns)(select_rows(self.x, Tensor.index_select, rows)).double()


class Members(nn.Module):
    """K members, each with L outputs for each of T targets. Their features are padded with zeros to one width F.

    Attributes:
        mean: With ``stddev``, the weights ``(K, T, L, F)``.
    """

    def __init__(self, problem: Problem, num_targets: int, num_latents: int, *, is_real: bool) -> None:
        super().__init__()
        self.networks = nn.ModuleList(network.module for network in problem.networks)
        self._x, self._counts = problem.x, [network.num_members for network in problem.networks]
        self._widths = [network.num_features for network in problem.networks for _ in range(network.num_members)]
        like = problem.folds.row_weight.to(problem.dtype)
        means = []
        for network in problem.networks:
            blend = _first_blend(like.new_empty(num_targets * num_latents, network.num_features), is_real, problem)
            means += [pad(blend, (0, max(self._widths) - network.num_features))] * network.num_members
        self.mean = nn.Parameter(torch.stack(means).unflatten(1, (num_targets, num_latents)))
        self.stddev = nn.Parameter(torch.full_like(self.mean, _REAL_STDDEV if is_real else _LATENT_STDDEV))

    def moments_at(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance ``(K, T, L, n)`` at each member's own rows ``(K, n)``."""
        features = self._features(numbers).mT.to(self.mean.dtype)
        mean = self.mean.flatten(1, 2) @ features
        variance = self.stddev.square().flatten(1, 2) @ features.square()
        return mean.unflatten(1, self.mean.shape[1:3]), variance.unflatten(1, self.mean.shape[1:3])

    def kl_divergence(self) -> Tensor:
        """Return the sum of all the weights' KL terms, up to a constant."""
        variance = self.stddev.square()
        return 0.5 * (self.mean.square() + variance - variance.log()).sum()

    def weights(self) -> list[LowRankPlusDiagonal]:
        """Return each member's, in float64 and with mean ``(T, L, F)``."""
        by_member = zip(self.mean.detach().double(), self.stddev.detach().double().abs(), self._widths, strict=True)
        return [LowRankPlusDiagonal.diagonal(mean[..., :size], stddev[..., :size]) for mean, stddev, size in by_member]

    @torch.no_grad()
    def held_out(self, folds: Folds) -> Tensor:
        """Return each member's float64 means and then variances at its held-out rows: ``(2, M, T, L)``."""
        chunks = (
            torch.stack(self.moments_at(numbers)) for numbers in folds.origin[folds.padded].split(CHUNK_ROWS, dim=-1)
        )
        return join_rows(chunks, folds.padded.size(-1)).movedim(-1, 2)[:, folds.is_held_out].double()

    def _features(self, numbers: Tensor) -> Tensor:
        parts = []
        for network, own in zip(self.networks, numbers.split(self._counts), strict=True):
            x = select_rows(self._x, Tensor.index_select, own.flatten())
            features = network(cast(Tensor, x).unflatten(0, own.shape)) if len(own) > 1 else network(x)
            parts.append(features.reshape(*own.shape, -1))
        if len(parts) == 1:
            return parts[0]
        return torch.cat([pad(part, (0, self.mean.size(-1) - part.size(-1))) for part in parts])


def train_members(
    problem: Problem,
    members: Members,
    y: Tensor,
    log_density: Callable[[Tensor, Tensor, Tensor], Tensor],
    score: Callable[[Tensor, Tensor, Folds], Tensor],
) -> Members:
    """Train the members, and leave the average of their weights that had the lowest held-out loss.

    Args:
        problem: Their rows and their schedule.
        members: They are trained in place.
        y: The targets, ``(N, P)``.
        log_density: The expected one, from targets ``(K, n, P)`` and what the members give for their rows.
        score: The loss of the members' held-out means for some folds, their targets ``(M, P)``, and those folds.
    """
    folds, schedule, generator = problem.folds, problem.schedule, problem.generator
    num_rows, checks = folds.train.size(-1), folds.sample(_MAX_CHECKED_ROWS, generator)
    num_batches = max(1, round(num_rows / schedule.batch_size))
    orders = (permutation(num_rows, y.device, generator) for _ in count())
    minibatches = (numbers for order in orders for numbers in folds.train[:, order].tensor_split(num_batches, dim=-1))
    # The loop's epoch is the time between two checks.
    steps_per_check = math.ceil(schedule.num_steps / _NUM_CHECKS)
    num_checks = math.ceil(schedule.num_steps / steps_per_check)
    optimizers = _optimizers(members, schedule.lr)
    one_cycle = {"total_steps": num_checks * steps_per_check + 1, "div_factor": 1e3, "cycle_momentum": False}
    stepper = Stepper(members, optimizers, [OneCycleLR(each, schedule.lr, **one_cycle) for each in optimizers])  # type: ignore[arg-type]

    def batches(epoch: int) -> Iterator[tuple[Tensor, int]]:
        return ((numbers, numbers.size(-1)) for numbers in islice(minibatches, steps_per_check))

    def free_energy(numbers: Tensor) -> Tensor:
        fit = log_density(y[numbers], *members.moments_at(numbers)).sum() / numbers.size(-1)
        return members.kl_divergence() / num_rows - fit

    def held_out_loss() -> Tensor:
        return score(members.held_out(checks)[0], y[checks.origin[checks.held_out]], checks)

    def has_overfitted(history: History) -> bool:
        losses = cast(Tensor, history.validation_loss)
        is_worse = losses[-_PATIENCE:].min() > losses.min() + (_CLEARLY_WORSE - 1) * losses.min().abs()
        return bool(is_worse) and len(y) >= _MIN_ROWS_TO_STOP

    keep_freed_memory()
    loop = Loop(members, stepper, batches, partial(stepper.step, free_energy), score=held_out_loss, averages=True)
    loop.run(num_checks, schedule.progress, has_overfitted)
    return members


def _first_blend(blank: Tensor, is_real: bool, problem: Problem) -> Tensor:
    """A real target's outputs start as averages of features of their own, if there are enough, and others as blends."""
    num_outputs, size = blank.shape
    if not is_real or size < num_outputs:
        return fill_normal(blank, problem.generator) / size**0.5
    is_own = torch.arange(size) % num_outputs == torch.arange(num_outputs)[:, None]
    return (is_own / is_own.sum(-1, keepdim=True)).to(blank)


def _optimizers(members: nn.Module, lr: float) -> list[Optimizer]:
    """Return Muon for the hidden layers of any :class:`MLPEnsemble`, and Adam for the rest."""
    trained = [parameter for parameter in members.parameters() if parameter.requires_grad]
    layers = [layer for mlp in members.modules() if isinstance(mlp, MLPEnsemble) for layer in mlp.layers[:-1]]
    is_hidden = {layer.weight for layer in layers}.__contains__
    adam = Adam([each for each in trained if not is_hidden(each)], lr=lr, betas=(0.9, 0.95), fused=True)
    hidden = list(filter(is_hidden, trained))
    return [StackedMuon(hidden, lr=lr), adam] if hidden else [adam]
