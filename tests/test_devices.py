"""Work on a device gives the CPU's results, while new tensors start on the CPU as they do for a user."""

import copy

import gpytorch
import numpy as np
import pytest
import torch
from estimators import classifier, regressor, table
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import VariationalELBO
from helpers import Exact, network, regression_data, scramble
from torch.testing import assert_close
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import gpytorch_dekl as dekl
from gpytorch_dekl import DEKL, fit
from gpytorch_dekl.botorch import fit_surrogate
from gpytorch_dekl.inference import _tasks


def trained(likelihood, make_targets, **options):
    def work(device, x, y):
        model = DEKL(network(), **options)
        mll = VariationalELBO(copy.deepcopy(likelihood).double(), model, len(y)).to(device)
        data = x, make_targets(y)
        fit(mll, data, validation=data, epochs=2, batch_size=30, max_grad_norm=1.0, generator=torch.Generator())
        return mll.likelihood.log_marginal(data[1], model(x))

    return work


def from_the_cpu(make_data):
    def work(device, x, y):
        mll = VariationalELBO(GaussianLikelihood().double(), DEKL(network()), len(y)).to(device)
        data = make_data(x.cpu(), y.cpu())
        fit(mll, data, epochs=1)
        return dekl.log_evidence(mll.model, data, noise=0.1)

    return work


def merged(device, x, y):
    fourier, _ = dekl.fit_fourier(x, y, num_features=8, generator=torch.Generator())
    model = dekl.merge([DEKL(network(batch_shape=[2])).to(device), fourier]).condition(x, y, noise=0.1, chunk_size=25)
    return model.sample_functions(2, generator=torch.Generator())(x)


def refined(likelihood, make_targets, **options):
    def work(device, x, y):
        head = DEKL(torch.nn.Identity(), num_features=x.size(-1), **options).double().to(device)
        model, _ = dekl.refine(head, likelihood, (x[:25], make_targets(y[:25])))
        return model(x).variance

    return work


def automatic(likelihood, make_targets, **options):
    def work(device, x, y):
        mll = VariationalELBO(copy.deepcopy(likelihood).double(), DEKL(network(), **options), len(y)).to(device)
        data, groups = (x, make_targets(y)), torch.arange(len(y)).to(device) // 2
        fit(mll, data, groups=groups, callback=lambda history: len(history) == 2, generator=torch.Generator())
        model, _ = dekl.refine(mll.model, mll.likelihood, data, groups=groups)
        return torch.stack([mll.model(x).variance, model(x).variance])

    return work


def cross_fitted(likelihood, make_targets, **options):
    def work(device, x, y):
        members = DEKL(network(batch_shape=[2]), **options).to(device)
        return dekl.cross_fit(members, likelihood, (x, make_targets(y)), num_steps=2)[0](x).variance

    return work


def with_prior(device, x, y):
    tasks = list(zip(x.split(15), y.split(15), strict=True))
    return dekl.fit_prior(DEKL(network()).to(device), GaussianLikelihood(), tasks)[0](x).variance


def surrogate(device, x, y):
    return fit_surrogate(x[:12], y[:12, None]).posterior(x).variance


def with_loaded_base_rates(device, x, y):
    likelihood = dekl.CategoricalLikelihood(2).to(device)
    likelihood.load_state_dict(dekl.CategoricalLikelihood(2, base_rates=[1, 3]).state_dict())
    return likelihood(DEKL(network(), num_outputs=2).to(device)(x)).probs


class Packed(torch.nn.Module):
    """Torch wants the lengths of a packed sequence on the CPU."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2).double()

    def forward(self, x):
        if x["lengths"].device.type != "cpu":
            raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
        return self.layer(x["steps"]) * x["lengths"][:, None].to(x["steps"])


def with_lengths(device, x, y):
    mll = VariationalELBO(GaussianLikelihood().double(), DEKL(Packed(), num_features=2), len(y)).to(device)
    inputs = {"steps": x, "lengths": 1 + torch.arange(len(y)) % 3}
    fit(mll, (inputs, y), callback=lambda history: len(history) == 2, batch_size=20, generator=torch.Generator())
    loader = DataLoader(StackDataset(StackDataset(**{name: part.cpu() for name, part in inputs.items()}), y.cpu()), 30)
    fit(mll, loader, epochs=1)
    likelihood = MultitaskGaussianLikelihood(2)
    targets = torch.stack([y, -y], dim=-1)
    loader = DataLoader(StackDataset(loader.dataset.datasets[0], targets.cpu()), 30)
    return dekl.refine(mll.model.feature_network, likelihood, loader)[0](inputs).mean


def with_a_kernel(device, x, y):
    season = gpytorch.kernels.PeriodicKernel(active_dims=[0])
    model = Exact(x, y, GaussianLikelihood(), dekl.DEKLKernel(network()) + season).double().to(device)
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=2, active_dims=[1, 2]))
    refined, _ = dekl.refine(model, model.likelihood, (x, y), kernel=kernel)
    return dekl.load_refined(model, refined.state_dict())(x).mean


def with_more_labels(likelihood, targets):
    def work(device, x, y):
        model = scramble(DEKL(network(num_learners=8), num_outputs=2)).to(device)
        for rows in (slice(5), slice(5, None)):
            model = model.condition(x[rows], targets(y)[rows], likelihood=likelihood)
        return dekl.evaluate(model, likelihood, (x, targets(y))).nll * model(x).variance

    return work


def tags(y):
    return torch.stack([y > 0, y.abs() > 0.5], dim=-1).double()


def indexed(device, x, y):
    return dekl.DEKLKernel(network(batch_shape=[2])).to(device)(x)[torch.tensor([1, 0]).to(device)].to_dense()


WORK = {
    "gaussian": trained(GaussianLikelihood(), lambda y: y, variational_family=dekl.LowRankVariationalDistribution),
    "heteroscedastic": trained(dekl.HeteroscedasticGaussianLikelihood(), lambda y: y, num_outputs=2),
    "categorical": trained(dekl.CategoricalLikelihood(2), lambda y: (y > 0).long(), num_outputs=2),
    "count": trained(dekl.CountLikelihood(), lambda y: y.exp().round()),
    "loader": from_the_cpu(lambda x, y: DataLoader(TensorDataset(x, y), 30)),
    "arrays": from_the_cpu(lambda x, y: (x.numpy(), y.numpy())),
    "merged": merged,
    "indexed": indexed,
    "automatic": automatic(GaussianLikelihood(), lambda y: y),
    "automatic classes": automatic(dekl.CategoricalLikelihood(2), lambda y: (y > 0).long(), num_outputs=2),
    "cross-fitted": cross_fitted(GaussianLikelihood(), lambda y: y),
    "cross-fitted classes": cross_fitted(dekl.CategoricalLikelihood(2), lambda y: (y > 0).long(), num_outputs=2),
    "prior": with_prior,
    "surrogate": surrogate,
    "base rates": with_loaded_base_rates,
    "lengths": with_lengths,
    "kernel": with_a_kernel,
    "more classes": with_more_labels(dekl.CategoricalLikelihood(2), lambda y: (y > 0).long()),
    "more tags": with_more_labels(dekl.LogisticLikelihood(), tags),
    "refined tags": refined(dekl.LogisticLikelihood(), tags, num_outputs=2),
    "refined": refined(GaussianLikelihood(), lambda y: y),
    "refined classes": refined(dekl.CategoricalLikelihood(3), lambda y: y.sign().long() + 1, num_outputs=3),
}


@pytest.fixture
def other_device(accelerator):
    if accelerator.type == "cpu":
        pytest.skip("needs a GPU, or --mock-device")
    return accelerator


@pytest.mark.parametrize("name", WORK)
def test_models(name, other_device, few_features, monkeypatch):
    monkeypatch.setattr(_tasks, "_LEAST_STEPS", 1)
    monkeypatch.setattr(_tasks, "_STEPS_PER_CHECK", 1)
    data, results = regression_data(), []
    for device in (other_device, torch.device("cpu")):
        torch.manual_seed(1)
        results.append(WORK[name](device, *(part.to(device) for part in data)))
    assert results[0].device.type == other_device.type
    assert_close(results[0].cpu(), results[1], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("make", "method"), [(regressor, "sample_y"), (classifier, "predict_proba")])
def test_estimators(make, method, accelerator, tmp_path):
    X, y = table(30)
    model = make(num_steps=2, device=accelerator).fit(X, y > 0)
    model.save(tmp_path / "model.pt")
    for device in ("cpu", accelerator):
        loaded = type(model).load(tmp_path / "model.pt", device=device)
        np.testing.assert_allclose(getattr(loaded, method)(X), getattr(model, method)(X), atol=1e-8)


def test_the_device_refuses_to_mix_with_the_cpu(other_device):
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(2).to(other_device) + torch.ones(2)
