"""The estimator's public ingredients: periodic and Fourier features, merging, and the weighted likelihood."""

import math

import gpytorch
import pytest
import torch
from gpytorch.means import ConstantMean, LinearMean, MultitaskMean
from gpytorch.variational import MeanFieldVariationalDistribution
from helpers import gram, network, regression_data, scramble
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from gpytorch_dekl import (
    DEKL,
    FourierFeatures,
    HeteroscedasticGaussianLikelihood,
    PeriodicFeatures,
    fit_fourier,
    merge,
)
from gpytorch_dekl._data.folds import Folds
from gpytorch_dekl.inference._muon import orthogonalize
from gpytorch_dekl.training._free_energy import free_energy, has_free_energy


@pytest.mark.parametrize(("batch_shape", "x_batch"), [((), ()), ((), (4,)), ((2,), ()), ((2,), (5, 1))])
def test_periodic_features_are_the_columns_and_their_cosines(batch_shape, x_batch):
    periodic, x = PeriodicFeatures(3, 2, scale=5, batch_shape=batch_shape), torch.randn(*x_batch, 7, 3)
    waves = [
        torch.cos(2 * math.pi * x * periodic.frequency[..., [k], :] + periodic.phase[..., [k], :]) for k in range(2)
    ]
    torch.testing.assert_close(periodic(x), torch.cat([x.expand_as(waves[0]), *waves], -1), atol=1e-4, rtol=0)


def test_fourier_features_approach_the_rbf_kernel():
    x, lengthscale = torch.randn(20, 2), [0.5, 2.0]
    features = FourierFeatures(2, 40_000, lengthscale=lengthscale, outputscale=3.0)
    expected = torch.from_numpy(3 * kernels.RBF(lengthscale)(x.numpy()))
    torch.testing.assert_close(gram(features(x)), expected, atol=0.08, rtol=0)
    assert not list(features.parameters())


def test_fit_fourier_finds_the_exact_gp(device):
    x, y = regression_data(150)
    model, noise = fit_fourier(x, y)
    kernel = 1.0 * kernels.RBF([1.0] * 3, (0.1, 30)) + kernels.WhiteKernel(0.1)
    with pytest.warns(match="upper bound"):  # The two columns that do not matter.
        reference = GaussianProcessRegressor(kernel).fit(x.cpu(), y.cpu())
    assert noise.item() == pytest.approx(reference.kernel_.k2.noise_level, rel=0.1)
    torch.testing.assert_close(model(x).mean, x.new_tensor(reference.predict(x.cpu())), atol=0.06, rtol=0)
    assert model(x + 100).stddev.min() > 10 * model(x).stddev.median()


def moments_by_output(model, x):
    prediction = model(x)
    parts = [prediction] if model.num_outputs is None else [prediction[..., t] for t in range(model.num_outputs)]
    mean, covariance = (torch.stack([getattr(part, name) for part in parts]) for name in ("mean", "covariance_matrix"))
    return mean.view(len(parts), -1, len(x)), covariance.view(len(parts), -1, len(x), len(x))


@pytest.mark.parametrize("num_outputs", [None, 1, 2])
@pytest.mark.parametrize("weights", [None, [3, 0, 1, 2, 1, 1, 2, 5]])
def test_merged_model_has_the_moments_of_the_mixture(num_outputs, weights, device):
    outputs = () if num_outputs is None else (num_outputs,)
    constant = ConstantMean(batch_shape=(2, *outputs))
    torch.nn.init.normal_(constant.raw_constant)
    linear = LinearMean(3) if num_outputs is None else MultitaskMean(LinearMean(3), num_outputs)
    options = [
        ({"batch_shape": (2, 2)}, {}),
        ({"batch_shape": (2,), "num_learners": 2}, {"mean_module": constant}),
        ({"num_learners": 3}, {"mean_module": linear, "variational_family": MeanFieldVariationalDistribution}),
        ({}, {"weight_prior": "optimal"}),
    ]
    models = [scramble(DEKL(network(**net), num_outputs=num_outputs, **own).double()) for net, own in options]
    x = regression_data(6)[0]
    means, covariances = (torch.cat(part, 1) for part in zip(*(moments_by_output(m, x) for m in models), strict=True))
    shares = x.new_tensor(weights or [1] * 8)
    shares /= shares.sum()
    mean = torch.einsum("k,tkn->tn", shares, means)
    second = torch.einsum("k,tknm->tnm", shares, covariances + means[..., None] * means[..., None, :])

    merged = merge(models, shares=weights)
    found_mean, found_covariance = moments_by_output(merged, x)
    torch.testing.assert_close(found_mean[:, 0], mean)
    torch.testing.assert_close(found_covariance[:, 0], second - mean[..., None] * mean[..., None, :])
    torch.testing.assert_close(merged(x.view(2, 3, 3)).mean.flatten(), merged(x).mean.flatten())


def test_shares_may_differ_by_output():
    models, x = [scramble(DEKL(network(), num_outputs=2)) for _ in range(2)], regression_data(5)[0]
    merged = merge(models, shares=torch.eye(2))(x)
    for t, model in enumerate(models):
        torch.testing.assert_close(merged.mean[:, t], model(x).mean[:, t])
        torch.testing.assert_close(merged.variance[:, t], model(x).variance[:, t])


class OwnForward(DEKL):
    def forward(self, x):
        return super().forward(2 * x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: merge([]), "at least one"),
        (lambda: merge([network()]), "MLPEnsemble"),
        (lambda: merge([DEKL(network()), DEKL(network(), num_outputs=2)]), "same num_outputs"),
        (lambda: merge(DEKL(network(batch_shape=[3])), shares=[1, 2]), "3 members"),
        (lambda: merge(DEKL(network(batch_shape=[2])), shares=[1, -1]), "not negative"),
        (lambda: merge(OwnForward(network())), "its own forward"),
        (lambda: merge(DEKL(network()).condition(*regression_data(batch_shape=[2]), noise=1)), "larger batch"),
        (lambda: FourierFeatures(3, 5), "even"),
        (lambda: FourierFeatures(3, lengthscale=[1, 2]), "one number or 3"),
        (lambda: PeriodicFeatures(3, scale=0), "positive"),
        (lambda: PeriodicFeatures(3)(torch.ones(2, 4)), r"N, 3\)"),
        (lambda: fit_fourier(*regression_data(batch_shape=[2])), "one data set"),
        (lambda: HeteroscedasticGaussianLikelihood(beta=2), "between 0 and 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_beta_of_one_trains_the_mean_by_least_squares():
    latents, y = torch.randn(9, 2, dtype=torch.float64, requires_grad=True), torch.randn(9, dtype=torch.float64)
    distribution = gpytorch.distributions.MultitaskMultivariateNormal(latents, 1e-9 * torch.eye(18).double())
    HeteroscedasticGaussianLikelihood(beta=1).expected_log_prob(y, distribution).sum().backward()
    torch.testing.assert_close(latents.grad[:, 0], (y - latents[:, 0]) / latents[:, 1].exp().mean())


@pytest.mark.parametrize("beta", [0, 0.5])
def test_heteroscedastic_fast_path_equals_the_stock_elbo(beta):
    model = scramble(DEKL(network(batch_shape=[3]), num_outputs=2, batch_shape=[2, 1]))
    mll = gpytorch.mlls.VariationalELBO(HeteroscedasticGaussianLikelihood(beta=beta), model, num_data=99, beta=0.7)
    x, y = regression_data(batch_shape=[3])
    assert has_free_energy(mll)
    losses = free_energy(mll, x, y), -mll(model(x), y)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), list(mll.parameters())) for loss in losses))


@pytest.mark.parametrize("num_rows", [2, 3, 7, 13, 100])
def test_folds_hold_out_every_row_and_never_train_on_it(num_rows):
    folds = Folds.draw(torch.ones(num_rows, dtype=torch.float64), 6, torch.Generator())
    assert set(folds.held_out.flatten().tolist()) == set(range(num_rows))
    assert (torch.cat([folds.train, folds.padded], -1).sort().values == torch.arange(num_rows)).all()
    first, second = folds.shared_rows()
    assert (folds.held_out.flatten()[first] == folds.held_out.flatten()[second]).all()
    assert (first // folds.padded.size(1) != second // folds.padded.size(1)).all()


def squared_error(outputs, targets):
    return (outputs - targets).square()


def test_the_merged_loss_is_that_of_the_members_average():
    folds = Folds.draw(torch.ones(20_000, dtype=torch.float64), 6, torch.Generator().manual_seed(0))
    targets = torch.randn(20_000, dtype=torch.float64)[folds.held_out]
    outputs = 0.5 * torch.randn_like(targets)  # Independent errors, of which an average of six keeps a sixth.
    assert folds.merged_loss(squared_error, outputs, targets).item() == pytest.approx(1 + 0.25 / 6, abs=0.04)


def test_easy_shared_rows_do_not_hide_a_mistake_on_another_row():
    folds = Folds.draw(torch.ones(120, dtype=torch.float64), 6, torch.Generator().manual_seed(0))
    first, second = folds.shared_rows()
    outputs = torch.zeros_like(folds.weight)
    outputs[first], outputs[second] = 1e-3, -1e-3
    outputs[(outputs == 0).nonzero()[0]] = 10
    loss = folds.merged_loss(squared_error, outputs, torch.zeros_like(outputs))
    assert loss.item() == pytest.approx(100 / len(outputs), rel=1e-3)


@pytest.mark.parametrize("shape", [(3, 4, 9), (3, 9, 4)])
def test_muon_steps_along_the_polar_factor(shape):
    matrices = torch.randn(shape)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalize(1000 * matrices) @ right.mT
    values = core.diagonal(dim1=-2, dim2=-1)
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-4, rtol=0)
    assert ((values > 0.6) & (values < 1.3)).all()
