"""What related tasks have in common: features, and a Gaussian from which each task draws their weights.

A task is y = Φ(x)ᵀa + g(x) + b + ε. Its own weights a, Fourier block g and level b are integrated out.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import OneCycleLR

from .._data.folds import Folds
from .._utils.minimize import minimize
from .._utils.modes import independent_copy
from .._utils.random import fill_normal, permutation
from .._weights import BlocksPlusLowRank, FullRank, lower_root, mix
from ..learners import Concatenated, FourierFeatures
from ..models import LEAST_NOISE, fit_kernel, fourier_features, gp_evidence, rbf_kernel
from ..training import Loop, Stepper
from ._members import Network

# Each holds out a quarter of the tasks, and costs a whole training.
_NUM_MEMBERS = 5
# A task is cut into pieces of this many rows, whose evidence is summed. So the cost is linear in the rows.
_PIECE_ROWS = 32
# Few tasks are cut in several ways, to make this many pieces. As many are enough to stop and to calibrate on.
_NUM_PIECES = 100
# A step then has about 256 rows, and the checks cost a quarter of the training.
_PIECES_PER_STEP, _STEPS_PER_CHECK, _LEAST_STEPS = 8, 25, 400
# The Fourier block keeps this part of the signal's variance. The tasks so far cannot ask for what an unlike one needs.
_OWN_FLOOR = 0.35
# A task that is unlike the others may vary faster than they do, and it has no rows yet for landmarks to follow. So its
# block has random frequencies, which are somewhat higher than the fitted ones and follow Student's t.
_NUM_FEATURES, _SHORTENING, _DEGREES_OF_FREEDOM = 512, 1.6, 2


class SharedPrior(NamedTuple):
    """A new task's prior, for standardised targets.

    Attributes:
        network: The members' features, of which ``weights`` are the distribution.
        weights: ``(F,)``.
        fourier: The features of a task's own block, of the columns.
        own: With ``level`` and ``noise``, the variances of g, b and ε.
    """

    network: Concatenated
    weights: BlocksPlusLowRank
    fourier: FourierFeatures
    own: Tensor
    level: Tensor
    noise: Tensor


class _Pieces(NamedTuple):
    """Row numbers ``(P, n)``, which of those are not filling, their targets, and the Fourier block's ``(P, n, n)``."""

    rows: Tensor
    is_real: Tensor
    y: Tensor
    gram: Tensor

    def take(self, chosen: Tensor) -> "_Pieces":
        return _Pieces(*(part[chosen] for part in self))

    def loss(self, mean: Tensor, root: Tensor, variances: Tensor) -> Tensor:
        """Return each piece's negative log evidence, given Φμ ``(..., n)``, ΦL, and the variances of g, b and ε."""
        own, level, noise = variances.double()[..., None, None, None, :].unbind(-1)
        covariance = root.double() @ root.double().mT + own * self.gram + level
        covariance = covariance * (self.is_real[..., None] & self.is_real[..., None, :])
        residuals, noise = (self.y - mean) * self.is_real, noise.squeeze(-1).where(self.is_real, 1)
        return -gp_evidence(covariance.unsqueeze(-3), residuals[..., None], noise[..., None]).squeeze(-1)


class _Member(nn.Module):
    def __init__(self, network: Network, like: Tensor, generator: torch.Generator) -> None:
        super().__init__()
        self.network, size = independent_copy(network.module), network.num_features
        self.mean = nn.Parameter(fill_normal(like.new_empty(size), generator) / size)
        self.root = nn.Parameter(torch.eye(size).to(like) / size**0.5)
        self.log_variances = nn.Parameter(like.new_full((3,), -1.0))

    def forward(self, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        features = self.network(x[rows.flatten()]).unflatten(0, rows.shape).to(self.mean.dtype)
        return features @ self.mean, features @ self.root


def learn_prior(
    network: Network,
    x: Tensor,
    columns: Tensor,
    y: Tensor,
    task: Tensor,
    generator: torch.Generator,
    progress: bool | None,
) -> SharedPrior:
    """Train copies of a network on folds of the tasks, and calibrate them on the tasks that each has not seen.

    Args:
        network: One member.
        x: Its inputs, N rows.
        columns: Standardised float64 columns ``(N, D)``, in which distance makes sense.
        y: Standardised float64 targets, ``(N,)``.
        task: Each row's, numbered from 0. There are two or more.
        generator: The source of all draws.
        progress: Whether to show a bar.
    """
    num_tasks = int(task.max()) + 1
    rows, task_of_piece = _cut(task, generator)
    is_real, rows = rows >= 0, rows.clamp_min(0)
    of_kernel = rows[:10][is_real[:10]].unique()
    kernel, targets = rbf_kernel(columns), y[of_kernel, None]
    signal, _ = fit_kernel(
        kernel, columns[of_kernel], targets, torch.ones_like(targets), generator, tasks=task[of_kernel]
    )
    block = fourier_features(kernel, _NUM_FEATURES, generator)
    draws = fill_normal(block.frequency.new_empty(_NUM_FEATURES // 2, _DEGREES_OF_FREEDOM), generator)
    block.frequency *= _SHORTENING * draws.square().mean(-1, keepdim=True).rsqrt()
    grams = [(values := block(columns[part])) @ values.mT for part in rows.split(_NUM_PIECES)]
    pieces = _Pieces(rows, is_real, y[rows], torch.cat(grams))

    folds = Folds.draw(torch.ones_like(pieces.y[:, 0]), _NUM_MEMBERS, generator, groups=task_of_piece)
    held_out = [part[permutation(len(part), part.device, generator)[: _NUM_PIECES // 2]] for part in folds.parts()]
    like = x.new_empty(0, dtype=network.dtype)
    members = [_Member(network, like, generator) for _ in held_out]
    num_steps = round(max(_LEAST_STEPS, 5 * math.sqrt(len(y))))
    _train(members, x, pieces, folds.train, held_out, generator, progress, num_steps)

    with torch.no_grad():
        predictions = [member(x, rows[part]) for member, part in zip(members, held_out, strict=True)]
    mean, root = map(torch.cat, zip(*predictions, strict=True))
    sharpness, widening, variances = _calibrate(
        pieces.take(torch.cat(held_out)), mean, root, _OWN_FLOOR * min(signal.item(), 1)
    )
    margin = (num_tasks + 1) / (num_tasks - 1)  # A new draw's variance round the mean of a few, as in Student's t.
    widening, variances = widening * margin**0.5, variances * margin
    own = [
        FullRank(sharpness * each.mean.detach(), widening * lower_root(each.root.detach().double())) for each in members
    ]
    weights = mix(own, y.new_full((len(own),), 1 / len(own)))
    return SharedPrior(Concatenated(each.network for each in members).eval(), weights, block, *variances)


def _cut(task: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the pieces' row numbers in random order, filled with -1, and each one's task."""
    pieces: list[Tensor] = []
    while len(pieces) < _NUM_PIECES:
        order = permutation(len(task), task.device, generator)
        for rows in order[task[order].argsort(stable=True)].split(task.bincount().tolist()):
            pieces += rows.tensor_split(math.ceil(len(rows) / _PIECE_ROWS))
    rows = pad_sequence(pieces, batch_first=True, padding_value=-1)[permutation(len(pieces), task.device, generator)]
    return rows, task[rows[:, 0]]


def _variances(logarithms: Tensor, least_own: float = 0.0) -> Tensor:
    return logarithms.exp() + logarithms.new_tensor([least_own, 0, LEAST_NOISE])


def _train(
    members: list[_Member],
    x: Tensor,
    pieces: _Pieces,
    training: Tensor,
    held_out: list[Tensor],
    generator: torch.Generator,
    progress: bool | None,
    num_steps: int,
) -> None:
    """Leave the members in eval mode, as they were when their held-out tasks had the most evidence."""
    module, num_checks = nn.ModuleList(members), math.ceil(num_steps / _STEPS_PER_CHECK)
    optimizer = torch.optim.Adam([each for each in module.parameters() if each.requires_grad], fused=True)
    schedule = OneCycleLR(optimizer, 0.03, num_checks * _STEPS_PER_CHECK + 1, pct_start=0.1, cycle_momentum=False)
    stepper = Stepper(module, [optimizer], schedule)

    def batches(epoch: int) -> Iterator[tuple[Tensor, int]]:
        for _ in range(_STEPS_PER_CHECK):
            yield training[:, permutation(training.size(-1), x.device, generator)[:_PIECES_PER_STEP]], 1

    def loss(chosen: Tensor) -> Tensor:
        batch = pieces.take(chosen)  # (K, P, n)
        outputs = [member(x, rows) for member, rows in zip(members, batch.rows, strict=True)]
        mean, root = map(torch.stack, zip(*outputs, strict=True))
        return batch.loss(mean, root, _variances(torch.stack([member.log_variances for member in members]))).mean()

    # Each member is scored on as many of its pieces as all have.
    checked = torch.stack([part[: min(map(len, held_out))] for part in held_out])
    loop = Loop(module, stepper, batches, partial(stepper.step, loss), score=partial(loss, checked), averages=True)
    loop.run(num_checks, progress)


def _calibrate(pieces: _Pieces, mean: Tensor, root: Tensor, least_own: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the factors on Φμ and on ΦL, and the three variances, under which held-out tasks are most probable."""

    def unpack(raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return 1 + raw[0], raw[1].exp(), _variances(2 * raw[2:] - 2, least_own)

    def loss(raw: Tensor) -> Tensor:
        sharpness, widening, variances = unpack(raw)
        return pieces.loss(sharpness * mean, widening * root, variances).sum() + 0.5 * raw.square().sum()

    return unpack(minimize(loss, pieces.y.new_zeros(5)))
