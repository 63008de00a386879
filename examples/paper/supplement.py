"""The training that both experiments from the DKL supplement give to every model."""

import time

import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import MarginalLogLikelihood, VariationalELBO
from torch import Tensor, nn

from gpytorch_dekl import DeepEnsemble, EnsembleLogLikelihood, fit, parameter_groups

Rows = tuple[Tensor, Tensor]


def train(
    model: nn.Module, data: Rows, validation: Rows, *, epochs: int, batch_size: int
) -> tuple[MarginalLogLikelihood, float]:
    """Train with Adam on a cosine schedule, and return the objective at its best epoch and the seconds taken."""
    likelihood = GaussianLikelihood()
    likelihood.noise = 0.1
    if isinstance(model, DeepEnsemble):
        mll = EnsembleLogLikelihood(likelihood, model)
    else:
        mll = VariationalELBO(likelihood, model, num_data=len(data[1]))
    groups = parameter_groups(mll.to(data[0]))
    rates = [
        {"params": groups["learners"], "lr": 1e-3},
        {"params": groups["prior"] + groups["variational"], "lr": 1e-2},
    ]
    optimizer = torch.optim.Adam(rates, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    clock = time.perf_counter if data[0].is_cuda else time.process_time  # Processor time ignores other programs.
    start = clock()
    options = {"epochs": epochs, "batch_size": batch_size, "optimizer": optimizer}
    fit(mll, data, validation=validation, callback=lambda _: schedule.step(), **options)
    return mll, clock() - start
