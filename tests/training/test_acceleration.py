"""Compiled learners, autocast, device synchronisation, and many learners."""

from functools import partial

import pytest
import torch
from gpytorch.variational import MeanFieldVariationalDistribution
from helpers import LargestTensor, Reads, elbo, network, regression_data, scramble
from torch import nn
from torch.testing import assert_close

from gpytorch_dekl import DEKL, Ensemble, LowRankVariationalDistribution, MLPEnsemble, fit, log_evidence

LEARNERS = {
    "stacked": lambda: network(dtype=torch.float32),
    "batch": lambda: network(dtype=torch.float32, batch_shape=[2]),
    "modules": lambda: Ensemble([nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1)) for _ in range(3)]),
}


@pytest.mark.parametrize("kind", LEARNERS)
def test_learners_compile_to_one_graph_with_the_same_gradients(kind):
    learners, (x, y) = LEARNERS[kind](), regression_data(dtype=torch.float32)
    results = []
    for module in (learners, torch.compile(learners, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(0)
        mll = elbo(DEKL(module), dtype=torch.float32)
        results.append(torch.autograd.grad(mll(mll.model(x), y).sum(), list(mll.parameters())))
    assert_close(*results)
    assert fit(mll, (x, y), epochs=3, lr=0.01).train_loss.diff(dim=0).max() < 0


@pytest.mark.parametrize("kind", LEARNERS)
def test_autocast_halves_only_the_learners(kind, device):
    model, (x, y) = scramble(DEKL(LEARNERS[kind]())), regression_data(dtype=torch.float32)
    head = DEKL(nn.Identity(), num_features=model.num_features, batch_shape=model.covar_module.batch_shape)
    head.variational_strategy.load_state_dict(model.variational_strategy.state_dict())
    with torch.autocast(device.type, torch.bfloat16):
        features, prediction = model.feature_network(x), model(x)
        found = prediction.mean, prediction.variance, log_evidence(model, (x, y), noise=0.1, chunk_size=60)
    found[-1].sum().backward()
    assert features.dtype == torch.bfloat16
    expected = head(features.float())
    assert_close(found, (expected.mean, expected.variance, log_evidence(head, (features.float(), y), noise=0.1)))


@pytest.mark.parametrize("kind", ["stacked", "modules"])
def test_fit_under_autocast_learns_as_without(kind, device):
    data, losses = regression_data(dtype=torch.float32), []
    for enabled in (False, True):
        torch.manual_seed(0)
        mll = elbo(DEKL(LEARNERS[kind]()), dtype=torch.float32)
        with torch.autocast(device.type, torch.bfloat16, enabled):
            losses.append(fit(mll, data, validation=data, epochs=20, batch_size=30, lr=0.02).validation_loss)
    assert_close(*losses, atol=0.01, rtol=0)


def test_the_number_of_reads_does_not_depend_on_the_number_of_steps():
    counts = []
    for batch_size in (30, 3):
        with Reads() as reads:
            fit(elbo(), regression_data(), epochs=2, batch_size=batch_size)
        counts.append(reads.count)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("family", [MeanFieldVariationalDistribution, partial(LowRankVariationalDistribution, rank=2)])
def test_a_thousand_learners_need_no_square_matrix(family):
    data = regression_data(20)
    with LargestTensor() as largest:
        mll = elbo(DEKL(MLPEnsemble(3, (2,), num_learners=1000, dtype=torch.float64), variational_family=family))
        history = fit(mll, data, validation=data, epochs=3)
        mll.model.sample_functions(2)(data[0])
    assert history.train_loss[-1] < history.train_loss[0]
    assert largest.numel <= 1000 * 2 * 20
