"""Work on a device gives the CPU's results, while new tensors start on the CPU as they do for a user."""

import copy

import numpy as np
import pytest
import torch
from estimators import classifier, regressor, table
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from helpers import network, regression_data
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_dekl as dekl
from gpytorch_dekl import DEKL, fit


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
    "refined": refined(GaussianLikelihood(), lambda y: y),
    "refined classes": refined(dekl.CategoricalLikelihood(3), lambda y: y.sign().long() + 1, num_outputs=3),
}


@pytest.mark.parametrize("name", WORK)
def test_models(name, accelerator):
    data, results = regression_data(), []
    for device in (accelerator, torch.device("cpu")):
        torch.manual_seed(1)
        results.append(WORK[name](device, *(part.to(device) for part in data)))
    assert results[0].device.type == accelerator.type
    assert_close(results[0].cpu(), results[1], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("make", "method"), [(regressor, "sample_y"), (classifier, "predict_proba")])
def test_estimators(make, method, accelerator, tmp_path):
    X, y = table(30)
    model = make(num_steps=2, device=accelerator).fit(X, y > 0)
    model.save(tmp_path / "model.pt")
    for device in ("cpu", accelerator):
        loaded = type(model).load(tmp_path / "model.pt", device=device)
        np.testing.assert_allclose(getattr(loaded, method)(X), getattr(model, method)(X), atol=1e-8)


def test_the_device_refuses_to_mix_with_the_cpu(accelerator):
    if accelerator.type == "cpu":
        pytest.skip("needs a GPU, or --mock-device")
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(2).to(accelerator) + torch.ones(2)
