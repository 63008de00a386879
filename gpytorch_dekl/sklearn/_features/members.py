"""The members of the estimators' cross-fit: for each fold, embeddings of the inputs and then small MLPs."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..._data.folds import NUM_FOLDS, Folds
from ..._utils.checks import check_shape
from ...inference import LatentFit, Network, Problem, Schedule, fit_latent
from ...learners import MixedFeatures, MLPEnsemble
from ...likelihoods import CategoricalLikelihood, adopt_base_rates, response_of
from .._columns.table import Table
from .encoding import Encoding
from .scaling import Clamp, Select

NUM_LEARNERS = 2
# A learner has a feature for each output, up to these, as the merged model costs the square of its features. Real
# targets may all be different functions. Classes are told apart in far fewer dimensions than there are classes.
_MAX_FEATURES, _MAX_FEATURES_FOR_CLASSES = 64, 16
_ACTIVATION = nn.SiLU
# Keeps the first layer of a wide table from outgrowing the others.
_NUM_COSINES, _MAX_COSINES = 4, 128


class Settings(NamedTuple):
    """The sizes of a fit."""

    hidden_sizes: tuple[int, ...]
    schedule: Schedule
    generator: torch.Generator

    @classmethod
    def for_rows(
        cls,
        num_rows: int,
        seed: int,
        *,
        num_targets: int = 1,
        hidden_sizes: Sequence[int] | None = None,
        num_steps: int | None = None,
        lr: float = 0.02,
        progress: bool | None = False,
    ) -> "Settings":
        """Check what is given, and choose the rest from the numbers of rows and of real targets."""
        if hidden_sizes is None:
            hidden_sizes = (32, 32) if num_rows < 3000 else (40, 40, 40) if num_rows < 20_000 else (64, 64, 64)
            num_features = min(2 * num_targets, _MAX_FEATURES)  # A mean and a noise for each.
            hidden_sizes = tuple(max(size, 2 * num_features) for size in hidden_sizes)
        schedule = Schedule.for_rows(num_rows, num_steps, lr, progress)
        return cls(tuple(check_shape("hidden_sizes", hidden_sizes)), schedule, torch.Generator().manual_seed(seed))


def cross_fit_problem(encoding: Encoding, num_outputs: int, folds: Folds, settings: Settings) -> Problem:
    """Return the untrained members, the inputs and the folds, as a cross-fit takes them."""
    width = len(encoding.numbers.columns) + len(encoding.num_codes)
    network = member_network(encoding.inputs[:, :width], encoding.num_codes, num_outputs, settings)
    # What a network makes of a value beyond all that it has seen is an accident, so it gets the nearest one.
    steps = [Clamp.of(encoding.ranges[:, :width].float()), *network.module.children()]
    if width < encoding.inputs.size(-1):
        steps.insert(0, Select(range(width)).to(encoding.inputs.device))
    networks, x = [network._replace(module=nn.Sequential(*steps))], encoding.inputs.float()
    return Problem(networks, x, encoding.columns, folds, settings.schedule, settings.generator, encoding.origins)


def member_network(inputs: Tensor, num_codes: dict[int, int], num_outputs: int, settings: Settings) -> Network:
    """Return one batch of float32 members."""
    options: dict[str, Any] = {"batch_shape": (NUM_FOLDS,), "dtype": torch.float32, "generator": settings.generator}
    embedding: dict[str, Any] = {} if num_codes or inputs.isnan().any() else {"embedding_size": 0}
    mixed = MixedFeatures(
        inputs.size(-1),
        num_codes,
        num_frequencies=min(_NUM_COSINES, _MAX_COSINES // (inputs.size(-1) - len(num_codes))),
        **options | embedding,
    )
    learners = MLPEnsemble(
        mixed.out_features,
        settings.hidden_sizes,
        num_learners=NUM_LEARNERS,
        features_per_learner=min(num_outputs, _MAX_FEATURES),
        activation=_ACTIVATION,
        **options,
    )
    return Network(nn.Sequential(mixed, learners).to(inputs.device), NUM_FOLDS, learners.out_features)


def fit_labels(
    table: Table, encoding: Encoding, labels: Tensor, num_classes: int, folds: Folds, settings: Settings
) -> tuple[LatentFit, Tensor]:
    """Return the cross-fit of the logits, and the log base rates."""
    likelihood = CategoricalLikelihood(num_classes)
    problem = cross_fit_problem(encoding, min(num_classes, _MAX_FEATURES_FOR_CLASSES), folds, settings)
    adopt_base_rates(likelihood, labels, table.weight)
    found = fit_latent(problem, response_of(likelihood), labels[:, None].double(), num_classes)
    return found, cast(Tensor, likelihood.log_base)
