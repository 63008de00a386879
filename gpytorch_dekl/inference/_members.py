"""The members: networks that train as one batch, each on its own fold."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from gpytorch.likelihoods import Likelihood
from gpytorch.mlls import VariationalELBO
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.optim import Adam, Optimizer, swa_utils
from torch.optim.lr_scheduler import OneCycleLR

from .._data.folds import Folds
from .._utils.checks import check_count, check_positive
from .._utils.inputs import Inputs, Placement, at_least_float32, select_rows
from .._utils.memory import CHUNK_ROWS, join_rows
from .._utils.random import fill_normal
from .._weights import LowRankPlusDiagonal
from ..learners import Concatenated, MLPEnsemble
from ..likelihoods import response_of
from ..models import DEKL, constant_mean, from_weights, weights_by_output
from ..training import History, fit
from ._muon import StackedMuon

# A fit is too short for Σ to shrink far, so it starts narrow. A wider one keeps logits from growing.
_REAL_STDDEV, _LATENT_STDDEV = 0.02, 0.1
# The moving average spans about 30 steps, which takes the minibatches' noise out of the weights.
_AVERAGE_DECAY = 0.97
# How often a fit measures the held-out error, and on how many rows. Each time costs about a fifth of an epoch.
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
    """

    networks: Sequence[Network]
    x: Inputs
    columns: nn.Module | None
    folds: Folds
    schedule: Schedule
    generator: torch.Generator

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


class Members(NamedTuple):
    """Trained members.

    Attributes:
        model: A batch ``(T, K)`` of models with L outputs. Its inputs are each member's row numbers, ``(K, n, 1)``.
        networks: Their networks, of the rows themselves.
    """

    model: DEKL
    networks: Sequence[Network]

    def weights(self) -> list[LowRankPlusDiagonal]:
        """Return each member's, in float64 and with mean ``(T, L, F)``."""
        padded = cast(LowRankPlusDiagonal, weights_by_output(self.model).map(Tensor.double)).unbind(1)
        widths = [network.num_features for network in self.networks for _ in range(network.num_members)]
        return [
            LowRankPlusDiagonal.diagonal(own.mean[..., :width], own.stddev[..., :width])
            for own, width in zip(padded, widths, strict=True)
        ]

    def held_out(self, folds: Folds) -> Tensor:
        """Return each member's float64 means at its held-out rows, less the offset: ``(M, T, L)``."""
        return self._at_held_out(folds, weights_by_output(self.model).mean, 1)

    def held_out_variances(self, folds: Folds) -> Tensor:
        """Return the variances that go with :meth:`held_out`."""
        return self._at_held_out(folds, cast(LowRankPlusDiagonal, weights_by_output(self.model)).stddev.square(), 2)

    @torch.no_grad()
    def _at_held_out(self, folds: Folds, weights: Tensor, power: int) -> Tensor:
        chunks = folds.origin[folds.padded].unsqueeze(-1).split(CHUNK_ROWS, dim=-2)
        values = (weights @ self.model.feature_network(numbers).mT.to(weights.dtype) ** power for numbers in chunks)
        return join_rows(values, folds.padded.size(-1)).permute(1, 3, 0, 2)[folds.is_held_out].double()


def train_members(
    problem: Problem, likelihood: Likelihood, y: Tensor, offset: Tensor, loss: Callable[[Tensor, Tensor, Folds], Tensor]
) -> Members:
    """Train by the ELBO, and leave the moving average of the weights that had the lowest held-out loss.

    Args:
        problem: The members and their rows.
        likelihood: Of one target.
        y: Targets ``(N, T)``. A member's targets share its network.
        offset: What is added to each of the L outputs that the likelihood takes for a target, ``(L,)``.
        loss: Of what :meth:`Members.held_out` gives for some folds, their targets ``(M, T)``, and those folds.
    """
    networks, x, _, folds, schedule, generator = problem
    y, offset = y.to(problem.dtype), offset.to(problem.dtype)
    weights = _initial_weights(networks, y, len(offset), response_of(likelihood).is_real, generator)
    options: dict[str, Any] = {"num_outputs": len(offset)}
    if len(offset) == 1:
        weights, options["num_outputs"] = weights.unbind(2)[0], None
    if offset.any():
        options["mean_module"] = constant_mean(offset.squeeze(0)).requires_grad_(False)
    model = from_weights(_OnOwnRows(networks, x), weights, **options)
    average = Members(copy.deepcopy(model).eval(), networks)

    num_rows = folds.train.size(-1)
    batch_size = math.ceil(num_rows / max(1, round(num_rows / schedule.batch_size)))
    steps_per_epoch = math.ceil(num_rows / batch_size)
    epochs = math.ceil(schedule.num_steps / steps_per_epoch)
    mll = VariationalELBO(likelihood, model, num_data=num_rows)
    optimizers = _optimizers(mll, schedule.lr)
    one_cycle = {"total_steps": epochs * steps_per_epoch + 1, "div_factor": 1e3, "cycle_momentum": False}

    checks = folds.sample(_MAX_CHECKED_ROWS, generator)
    errors: list[float] = []
    best_state = copy.deepcopy(model.state_dict())

    def check(history: History) -> bool:
        if (epochs - len(history)) % math.ceil(epochs / _NUM_CHECKS):
            return False
        for own, live in zip(average.model.buffers(), model.buffers(), strict=True):
            own.copy_(live)
        errors.append(loss(average.held_out(checks), y[checks.origin[checks.held_out]], checks).item())
        if errors[-1] <= min(errors):
            best_state.update(copy.deepcopy(average.model.state_dict()))
        has_overfitted = min(errors[-_PATIENCE:]) > min(errors) + (_CLEARLY_WORSE - 1) * abs(min(errors))
        return has_overfitted and len(y) >= _MIN_ROWS_TO_STOP

    fit(
        mll,
        (folds.train.unsqueeze(-1), y.mT[:, folds.train]),
        epochs=epochs,
        batch_size=batch_size,
        optimizer=[*optimizers, _MovingAverage(model.parameters(), average.model.parameters())],
        scheduler=[OneCycleLR(optimizer, schedule.lr, **one_cycle) for optimizer in optimizers],  # type: ignore[arg-type]
        callback=check,
        generator=generator,
        progress=schedule.progress,
    )
    model.load_state_dict(best_state)
    return Members(model, networks)


class _OnOwnRows(nn.Module):
    """Maps each member's row numbers ``(K, n, 1)`` to its features, padded with zeros. No member copies the rows."""

    def __init__(self, networks: Sequence[Network], x: Inputs) -> None:
        super().__init__()
        self.networks = nn.ModuleList(network.module for network in networks)
        self.counts = [network.num_members for network in networks]
        self.batch_shape = torch.Size([sum(self.counts)])
        self.out_features = max(network.num_features for network in networks)
        # In a function, which a copy of this module shares.
        self.take = lambda numbers: select_rows(x, Tensor.index_select, numbers)

    def forward(self, numbers: Tensor) -> Tensor:
        features = []
        for network, own in zip(
            self.networks, numbers.expand(*self.batch_shape, -1, 1).split(self.counts), strict=True
        ):
            rows = self.take(own.flatten())
            own = network(cast(Tensor, rows).unflatten(0, own.shape[:2])) if len(own) > 1 else network(rows)[None]
            features.append(own.flatten(0, -3))
        if len(features) == 1:
            return features[0]
        return torch.cat([pad(own, (0, self.out_features - own.size(-1))) for own in features])


def _initial_weights(
    networks: Sequence[Network], y: Tensor, num_latents: int, is_real: bool, generator: torch.Generator
) -> LowRankPlusDiagonal:
    """A real target's outputs start as averages of features of their own, if there are enough, and others as blends."""
    num_outputs, width = y.size(-1) * num_latents, max(network.num_features for network in networks)
    means = []
    for network in networks:
        size = network.num_features
        if is_real and size >= num_outputs:
            is_own = torch.arange(size) % num_outputs == torch.arange(num_outputs)[:, None]
            blend = is_own / is_own.sum(-1, keepdim=True)
        else:
            blend = fill_normal(y.new_empty(num_outputs, size), generator) / size**0.5
        means += [pad(blend.to(y), (0, width - size)).view(-1, num_latents, width)] * network.num_members
    mean = torch.stack(means, dim=1)
    return LowRankPlusDiagonal.diagonal(mean, torch.full_like(mean, _REAL_STDDEV if is_real else _LATENT_STDDEV))


def _optimizers(mll: nn.Module, lr: float) -> list[Optimizer]:
    """Return Muon for the hidden layers of any :class:`MLPEnsemble`, and Adam for the rest."""
    trained = [parameter for parameter in mll.parameters() if parameter.requires_grad]
    layers = [layer for mlp in mll.modules() if isinstance(mlp, MLPEnsemble) for layer in mlp.layers[:-1]]
    is_hidden = {layer.weight for layer in layers}.__contains__
    adam = Adam([each for each in trained if not is_hidden(each)], lr=lr, betas=(0.9, 0.95), fused=True)
    hidden = list(filter(is_hidden, trained))
    return [StackedMuon(hidden, lr=lr), adam] if hidden else [adam]


class _MovingAverage(Optimizer):
    """Takes its step after the other optimisers, and moves a copy of the parameters towards them."""

    def __init__(self, parameters: Iterable[Tensor], averages: Iterable[Tensor]) -> None:
        self.parameters, self.averages, self.num_steps = list(parameters), list(averages), 0
        super().__init__(self.averages[:1], {})

    def step(self) -> None:  # type: ignore[override]
        self.num_steps += 1
        decay = min(_AVERAGE_DECAY, self.num_steps / (self.num_steps + 5))  # Forgets the random start in a short run.
        swa_utils.get_ema_multi_avg_fn(decay)(self.averages, self.parameters, None)
