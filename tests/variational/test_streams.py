"""Exact inference on more rows than memory holds."""

import weakref

import numpy as np
import pytest
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.means import ConstantMean
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import GammaPrior
from helpers import Exact, LargestTensor, elbo, gaussian, network, regression_data, scramble
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_dekl import DEKL, ExactLogEvidence, fit, log_evidence


def as_source(kind, x, y, folder):
    if kind == "loader":
        return DataLoader(TensorDataset(x, y), batch_size=17, shuffle=True)
    for name, part in {"x": x, "y": y}.items():
        np.save(folder / f"{name}.npy", part.numpy())
    return tuple(np.load(folder / f"{name}.npy", mmap_mode="r") for name in "xy")


@pytest.mark.parametrize("kind", ["loader", "memmap"])
@pytest.mark.parametrize("weight_prior", ["identity", "optimal"])
def test_streams_equal_one_pass_in_memory(kind, weight_prior, tmp_path):
    (x, y), likelihood = regression_data(), gaussian(0.1)
    model = scramble(DEKL(network(batch_shape=[2]), weight_prior=weight_prior, mean_module=ConstantMean()).double())
    source, parameters = as_source(kind, x, y, tmp_path), [*model.parameters(), *likelihood.parameters()]
    values = [
        log_evidence(model, data, noise=likelihood.noise, chunk_size=size)
        for data, size in ((source, 7), ((x, y), None))
    ]
    assert_close(*values)
    weights = x.new_tensor([1, -3])
    assert_close(*(torch.autograd.grad(weights @ value, parameters, materialize_grads=True) for value in values))
    posterior = model.condition(*([source] if kind == "loader" else source), noise=0.1, chunk_size=7)
    assert_close(posterior.state_dict(), model.condition(x, y, noise=0.1).state_dict())


def test_no_chunk_outlives_its_turn():
    made, alive, (x, y) = [], [], regression_data(2000)

    def collate(rows):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(batch := x[rows]))
        return batch, y[rows]

    with LargestTensor() as largest:
        log_evidence(DEKL(network()), DataLoader(range(2000), 50, collate_fn=collate), noise=0.1).backward()
    assert len(made) == 80
    assert max(alive) <= 2
    assert largest.numel <= 50 * 5 * 8


@pytest.mark.parametrize("own_generator", [False, True])
def test_dropout_under_a_shuffle_is_replayed_or_refused(own_generator):
    model = DEKL(nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 2)).double(), num_features=2)
    generator = torch.Generator() if own_generator else None
    loader = DataLoader(TensorDataset(*regression_data()), 16, shuffle=True, generator=generator)

    def evidence(_):
        torch.manual_seed(1)
        return log_evidence(model, loader, noise=0.1)

    if own_generator:
        with pytest.raises(RuntimeError, match="second pass"):
            evidence(None).backward()
    else:
        assert torch.autograd.gradcheck(evidence, model.feature_network[0].bias)


def test_a_gradient_to_a_loaders_rows_is_refused():
    x, y = regression_data()
    with pytest.raises(ValueError, match="No gradient can reach"):
        log_evidence(DEKL(network()), DataLoader(TensorDataset(x.requires_grad_(), y), 30), noise=0.1).backward()


def test_a_learned_noise_adds_no_work_of_the_size_of_the_data():
    data, noise = regression_data(3000), torch.tensor([0.1], dtype=torch.float64, requires_grad=True)
    value = log_evidence(DEKL(network()), data, noise=noise, chunk_size=1000)
    with torch.profiler.profile() as profile:
        value.backward()
    assert noise.grad != 0
    assert not [event for event in profile.events() if event.name == "aten::slice_backward"]


def test_a_change_between_the_passes_is_refused():
    model = DEKL(nn.Sequential(nn.Linear(3, 2), nn.Dropout()).double(), num_features=2)
    value = log_evidence(model, regression_data(), noise=0.1, chunk_size=10)
    model.eval()
    with pytest.raises(RuntimeError, match="second pass"):
        value.backward()


def test_the_objective_equals_an_exact_gps():
    (x, y), model = regression_data(), DEKL(network())
    likelihood = GaussianLikelihood(noise_prior=GammaPrior(2.0, 3.0)).double()
    gp = Exact(x, y, likelihood, model.covar_module)
    values = (
        ExactLogEvidence(likelihood, model, chunk_size=9)((x, y)),
        ExactMarginalLogLikelihood(likelihood, gp)(gp(x), y),
    )
    assert_close(*values)
    assert_close(*(torch.autograd.grad(value, list(gp.parameters())) for value in values))


@pytest.mark.parametrize(("kind", "num_outputs"), [("loader", None), ("memmap", 2)])
def test_fit_on_the_evidence_leaves_the_exact_posterior(kind, num_outputs, tmp_path):
    (x, y), model = regression_data(), DEKL(network(), num_outputs=num_outputs)
    likelihood = MultitaskGaussianLikelihood(2).double() if num_outputs else gaussian(1.0)
    y = torch.stack([y, x[:, 1]], -1) if num_outputs else y
    source = as_source(kind, x, y, tmp_path)
    history = fit(ExactLogEvidence(likelihood, model), source, validation=source, epochs=25, lr=0.1)
    assert history.train_loss[-1] < history.train_loss[0] - 0.5
    noise = likelihood.noise + getattr(likelihood, "task_noises", 0)
    assert_close(model.state_dict(), model.condition(x, y, noise=noise, from_prior=True).state_dict())


def test_minibatches_from_disk_equal_those_from_memory(tmp_path):
    data, results = regression_data(), []
    for source in (data, as_source("memmap", *data, tmp_path)):
        torch.manual_seed(0)
        results.append(fit(elbo(), source, epochs=2, batch_size=16).train_loss)
    assert_close(*results)


def test_objectives_that_cannot_be_exact_are_refused():
    with pytest.raises(ValueError, match="'optimal'"):
        ExactLogEvidence(gaussian(1.0), DEKL(network(), weight_prior="optimal"))
    with pytest.raises(TypeError, match="known noise"):
        ExactLogEvidence(FixedNoiseGaussianLikelihood(torch.ones(3)), DEKL(network()))
