"""Agreement with GPyTorch, BoTorch and torch where a plugin can quietly differ."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import pytest
import torch
from gpytorch import likelihoods, settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import AddedLossTerm, ExactMarginalLogLikelihood
from gpytorch.priors import GammaPrior
from helpers import (
    Exact,
    LargestTensor,
    Reads,
    Variational,
    collinear_problem,
    dense_gp,
    dense_normal,
    elbo,
    gaussian,
    gram,
    network,
    regression_data,
    scramble,
)
from torch import nn
from torch.testing import assert_close

import gpytorch_dekl as dekl
from gpytorch_dekl import DEKL, DEKLKernel


def test_a_fantasy_model_is_differentiable_in_its_rows():
    model, test = Exact(*regression_data(8), gaussian(0.1), DEKLKernel(network())).eval(), regression_data(2)[0]
    model(test)

    def predict(x, y):
        prediction = model.get_fantasy_model(x, y)(test)
        return prediction.mean, prediction.variance

    assert torch.autograd.gradcheck(predict, [part.requires_grad_() for part in regression_data(2)])


@pytest.mark.parametrize("kind", ["DEKL", "own model"])
def test_a_prediction_switches_no_setting_of_the_process(kind, monkeypatch):
    kernel = gpytorch.kernels.ScaleKernel(DEKLKernel(network(2), active_dims=[0, 1])) + DEKLKernel(network())
    model, (x, y) = (DEKL(network()) if kind == "DEKL" else Variational(kernel, 10)).double().eval(), regression_data()
    likelihood, expected = gaussian(0.1), model(x).mean
    for flag in (settings.lazily_evaluate_kernels, settings.fast_computations.log_prob):
        monkeypatch.setattr(flag, "__enter__", lambda _: pytest.fail("switched a setting"))
    with ThreadPoolExecutor(2) as pool:
        predictions = list(pool.map(lambda _: likelihood(model(x)), range(4)))
    for prediction in predictions:
        assert_close(prediction.mean, expected)
        assert_close(prediction.log_prob(y), dense_normal(expected, prediction.covariance_matrix).log_prob(y))
    monkeypatch.undo()


@pytest.mark.parametrize("form", ["latent scaled", "noisy scaled", "sum"])
def test_a_scaled_or_summed_multi_output_prediction_stays_exact(form):
    latent = scramble(DEKL(network(), num_outputs=2))(regression_data(401)[0])
    likelihood = likelihoods.MultitaskGaussianLikelihood(2).double()
    prediction = {
        "latent scaled": lambda: likelihood(latent * 2.0),
        "noisy scaled": lambda: likelihood(latent) / 3,
        "sum": lambda: likelihood(latent + latent) + likelihood(latent),
    }[form]()
    draws = prediction.sample(torch.Size([50]))
    assert ((draws - prediction.mean).square() / prediction.variance).mean().item() == pytest.approx(1, abs=0.1)
    dense = dense_normal(prediction.loc, prediction.covariance_matrix)
    assert_close(prediction.log_prob(draws[:2]), dense.log_prob(draws[:2].flatten(1)))


@pytest.mark.parametrize(("num_rows", "noisy"), [(401, True), (401, False), (3, False)])
def test_multi_output_base_samples_give_the_covariance(num_rows, noisy):
    prediction = scramble(DEKL(network(), num_outputs=2))(regression_data(num_rows)[0])
    prediction = likelihoods.MultitaskGaussianLikelihood(2).double()(prediction) if noisy else prediction
    unit_vectors = torch.eye(2 * num_rows, dtype=torch.float64).view(-1, *prediction.get_base_samples().shape)
    root = (prediction.rsample(base_samples=unit_vectors) - prediction.mean).flatten(1)
    assert_close(root.T @ root, prediction.covariance_matrix)


def test_features_and_noise_of_different_batch_shapes_index_and_sample():
    x, noise = regression_data(20)[0], torch.rand(20, dtype=torch.float64) + 0.1
    batch_of_models = likelihoods.FixedNoiseGaussianLikelihood(noise)(DEKL(network(batch_shape=[2]))(x))
    batch_of_noises = likelihoods.GaussianLikelihood(batch_shape=torch.Size([2])).double()(DEKL(network())(x))
    for prediction in (batch_of_models, batch_of_noises):
        dense = prediction.lazy_covariance_matrix.to_dense()
        assert_close(prediction.lazy_covariance_matrix[1].to_dense(), dense[1])
        assert_close(prediction.lazy_covariance_matrix[..., :5, :5].to_dense(), dense[..., :5, :5])
        assert prediction.lazy_covariance_matrix.zero_mean_mvn_samples(5).shape == (5, 2, 20)


class BehindAnExtractor(Exact):
    def forward(self, x):
        return super().forward(self.extractor(x))


def test_a_sum_with_active_dims_stays_in_weight_space_behind_a_trained_extractor():
    (x, y), test = regression_data(801), regression_data(4)[0]
    kernel = DEKLKernel(network(1), active_dims=[0]) + DEKLKernel(network(2), active_dims=[1, 2])
    model = BehindAnExtractor(x, y, gaussian(1e-3), kernel)
    model.extractor = nn.Linear(3, 3).double()
    rows = model.extractor(torch.cat([x, test]))
    evidence, mean, covariance = dense_gp(
        sum(gram(term.features(rows)) for term in kernel.kernels), y, model.likelihood.noise
    )
    assert_close(801 * ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y), evidence)
    prediction = model.eval()(test)
    assert_close((prediction.mean, prediction.covariance_matrix), (mean, covariance))


def test_a_second_import_does_not_wrap_gpytorch_again():
    from gpytorch_dekl._gpytorch import wrappers

    stock = gpytorch.kernels.AdditiveKernel.forward.__wrapped__
    importlib.reload(wrappers).keep_low_rank(DEKLKernel)
    assert gpytorch.kernels.AdditiveKernel.forward.__wrapped__ is stock


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, gpytorch.kernels.ScaleKernel])
def test_collinear_float32_features_under_the_settings_that_botorch_makes(wrap):
    features, y = collinear_problem(num_test=0)
    model = Exact(features, y, gaussian(1e-4, torch.float32), wrap(DEKLKernel(nn.Identity())))
    with settings.fast_computations(False, False, False), settings.max_cholesky_size(4096), LargestTensor() as largest:
        value = ExactMarginalLogLikelihood(model.likelihood, model)(model(features), y)
    covariance = gram(features) * getattr(model.covar_module, "outputscale", 1)
    assert_close(900 * value.double(), dense_gp(covariance, y, 1e-4)[0], rtol=1e-3, atol=0)
    assert largest.numel < 900 * 100


class Constant(AddedLossTerm):
    def loss(self, *_):
        return torch.tensor(120.0)


def with_term(model):
    model.register_added_loss_term("constant")
    model.update_added_loss_term("constant", Constant())
    return model


def test_the_evidence_counts_added_terms_as_an_exact_gp_does():
    (x, y), model, likelihood = regression_data(), with_term(DEKL(network())), gaussian(0.1)
    gp = with_term(Exact(x, y, likelihood, model.covar_module))
    assert_close(dekl.ExactLogEvidence(likelihood, model)((x, y)), ExactMarginalLogLikelihood(likelihood, gp)(gp(x), y))
    model.feature_network.register_forward_hook(lambda *_: model.update_added_loss_term("constant", Constant()))
    with pytest.raises(ValueError, match="only the last chunk"):
        dekl.ExactLogEvidence(likelihood, model)((x, y))


def test_the_ensembles_objective_counts_priors_and_added_terms_as_the_elbo_does():
    (x, y), model, prior = regression_data(), dekl.DeepEnsemble(network()), GammaPrior(50.0, 1.0)
    likelihood = likelihoods.GaussianLikelihood(noise_prior=prior).double()
    bare = likelihood(model(x)).log_prob(y).mean()
    value = dekl.EnsembleLogLikelihood(likelihood, with_term(model), num_data=600)(model(x), y)
    assert_close(value, bare - 120 + prior.log_prob(likelihood.noise).sum() / 600)


@pytest.mark.parametrize("make", [lambda: dekl.FourierFeatures(3, 8), nn.Identity])
def test_a_kernel_without_parameters_reports_its_dtype(make):
    x = regression_data(3)[0]
    assert MultivariateNormal(x[:, 0], DEKLKernel(make()).double()(x)).sample().dtype == torch.float64


class Moments(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        prediction = self.model(x)
        return prediction.mean, prediction.variance


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.*")
def test_gpytorchs_recipe_for_torchscript():
    wrapped, x = Moments(scramble(DEKL(network()))).eval(), regression_data(18)[0]
    with torch.no_grad(), settings.trace_mode():
        assert_close(torch.jit.trace(wrapped, x[:9])(x[9:]), wrapped(x[9:]))


@pytest.mark.parametrize(
    "family", [gpytorch.variational.MeanFieldVariationalDistribution, dekl.LowRankVariationalDistribution]
)
def test_no_family_reads_a_value_in_each_step(family):
    counts = []
    for batch_size in (30, 6):
        with Reads() as reads:
            dekl.fit(
                elbo(DEKL(network(), variational_family=family)), regression_data(), epochs=1, batch_size=batch_size
            )
        counts.append(reads.count)
    assert counts[0] == counts[1]
