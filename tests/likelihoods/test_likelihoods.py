"""Every likelihood and objective learns a known signal through fit."""

import copy

import gpytorch
import pytest
import torch
from gpytorch import likelihoods, mlls, variational
from helpers import Exact, Variational, gaussian, network, regression_data, scramble, state
from posteriors import WRAPPERS
from torch import distributions
from torch.nn.functional import softplus
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_dekl import DEKL, DEKLKernel, HeteroscedasticGaussianLikelihood, MLPEnsemble, fit

pytestmark = pytest.mark.usefixtures("device")


def inputs(num_rows=600):
    return 4 * torch.rand(num_rows, 1) - 2


def signal(x):
    return 1.5 * (2 * x[:, 0]).sin()


def train(likelihood, data, *, objective=mlls.VariationalELBO, validation=None, epochs=60, **options):
    model = DEKL(MLPEnsemble(1, (16,), dtype=data[0].dtype), **options)
    mll = objective(likelihood, model, num_data=len(data[0]))
    history = fit(mll, data, validation=validation or data, epochs=epochs, lr=0.03)
    assert history.validation_loss.isfinite().all()
    return model


def relative_error(actual, expected):
    return ((actual - expected).square().mean() / expected.var()).sqrt().item()


def with_outliers(f):
    return f + 0.1 * torch.randn_like(f) + 1000 * (torch.rand_like(f) < 0.1)


ONE_LATENT = {
    likelihoods.GaussianLikelihood: (lambda f: f, lambda mean: mean + 0.3 * torch.randn_like(mean)),
    likelihoods.StudentTLikelihood: (lambda f: f, with_outliers),
    likelihoods.LaplaceLikelihood: (lambda f: f, with_outliers),
    likelihoods.BetaLikelihood: (torch.sigmoid, lambda mean: distributions.Beta(20 * mean, 20 - 20 * mean).sample()),
    likelihoods.BernoulliLikelihood: (torch.special.ndtr, lambda mean: torch.bernoulli(mean).bool()),
    likelihoods.PoissonLikelihood: (lambda f: softplus(3 * f), lambda mean: torch.poisson(mean).long()),
    likelihoods.NegativeBinomialLikelihood: (
        lambda f: softplus(3 * f),
        lambda mean: distributions.NegativeBinomial(mean, probs=0.5).sample(),
    ),
}


@pytest.mark.parametrize("kind", ONE_LATENT, ids=lambda kind: kind.__name__)
def test_one_latent(kind):
    (link, draw), x, likelihood = ONE_LATENT[kind], inputs(), kind().to(torch.get_default_device())
    model = train(likelihood, (x, draw(link(signal(x)))))
    assert relative_error(likelihood(model(x).mean).mean, link(signal(x))) < 0.25


@pytest.mark.parametrize("objective", [mlls.PredictiveLogLikelihood, mlls.GammaRobustVariationalELBO])
def test_other_objectives(objective):
    x = inputs().double()
    model = train(gaussian(0.5), (x, signal(x) + 0.3 * torch.randn(600)), objective=objective)
    assert relative_error(model(x).mean, signal(x)) < 0.15


@pytest.mark.parametrize("family", ["Natural", "TrilNatural", "MeanField", "Delta"])
def test_other_families_with_the_default_optimisers(family):
    x, family = inputs(), getattr(variational, f"{family}VariationalDistribution")
    model = train(likelihoods.GaussianLikelihood(), (x, signal(x) + 0.3 * torch.randn(600)), variational_family=family)
    assert relative_error(model(x).mean, signal(x)) < 0.15


def test_a_sequence_of_optimisers_all_step():
    (x, y), model = regression_data(), DEKL(network(), variational_family=variational.NaturalVariationalDistribution)
    mll, exact = (
        mlls.VariationalELBO(gaussian(0.1), model, num_data=60),
        model.condition(x, y, noise=0.1, from_prior=True),
    )
    natural = gpytorch.optim.NGD(model.variational_parameters(), num_data=60, lr=1)
    fit(mll, (x, y), epochs=1, optimizer=[natural, torch.optim.Adam(mll.likelihood.parameters())])
    assert_close(model(x).covariance_matrix, exact(x).covariance_matrix)
    assert mll.likelihood.noise.item() != pytest.approx(0.1)


def test_known_noise_follows_its_rows_through_shuffled_minibatches():
    x, noise = inputs(), torch.tensor([0.01, 400.0]).repeat(300)
    y, likelihood = signal(x) + noise.sqrt() * torch.randn(600), likelihoods.FixedNoiseGaussianLikelihood(noise)
    model = train(likelihood, (x, y), validation=(x[:100], y[:100], noise[:100]))
    assert relative_error(model(x).mean, signal(x)) < 0.1
    assert_close(likelihood.noise, noise)
    with pytest.raises(ValueError, match=r"Pass \(x, y, noise\)"):
        train(likelihood, (x, y), validation=(x, y))


@pytest.mark.parametrize("use_loader", [False, True])
def test_known_noise_keeps_the_learned_additional_noise(use_loader):
    (x, y), noise = regression_data(), torch.rand(60).double() + 0.1
    likelihood = likelihoods.FixedNoiseGaussianLikelihood(noise, learn_additional_noise=True).double()
    mll = mlls.VariationalELBO(likelihood, DEKL(network()), num_data=60)
    data = DataLoader(TensorDataset(x, y, noise), batch_size=16) if use_loader else (x, y)
    history = fit(mll, data, epochs=1, batch_size=16, optimizer=torch.optim.SGD(mll.parameters(), lr=0))
    assert_close(history.train_loss[0], -mll(mll.model(x), y).cpu())


@pytest.mark.filterwarnings("ignore:GaussianLikelihoodWithMissingObs")
@pytest.mark.parametrize("policy", ["ignore", "mask", "fill"])
def test_missing_targets(policy):
    x = inputs()
    y = (signal(x) + 0.1 * torch.randn(600)).masked_fill(torch.rand(600) < 0.4, torch.nan)
    likelihood = (
        likelihoods.GaussianLikelihoodWithMissingObs() if policy == "ignore" else likelihoods.GaussianLikelihood()
    )
    with gpytorch.settings.observation_nan_policy(policy):
        model = train(likelihood, (x, y))
    assert relative_error(model(x).mean, signal(x)) < 0.1


@pytest.mark.parametrize("policy", ["mask", "fill"])
def test_missing_tasks(policy):
    x = inputs()
    truth = torch.stack([signal(x), x[:, 0].abs()], dim=-1)
    y = (truth + 0.1 * torch.randn(600, 2)).masked_fill(torch.rand(600, 2) < 0.4, torch.nan)
    with gpytorch.settings.observation_nan_policy(policy):
        model = train(likelihoods.MultitaskGaussianLikelihood(2), (x, y), num_outputs=2)
    assert relative_error(model(x).mean, truth) < 0.1


def test_hadamard_noise_in_an_exact_gp():
    task = torch.arange(200) % 2
    x = torch.cat([inputs(200), task[:, None]], dim=-1)
    y = signal(x) + torch.tensor([0.1, 0.6])[task] * torch.randn(200)
    likelihood = likelihoods.HadamardGaussianLikelihood(2, task_feature_index=1)
    model = Exact(x, y, likelihood, DEKLKernel(MLPEnsemble(1, (16,)), active_dims=[0]))
    fit(mlls.ExactMarginalLogLikelihood(likelihood, model), (x, y), epochs=150, lr=0.08)
    assert likelihood.noise.sqrt().tolist() == pytest.approx([0.1, 0.6], rel=0.3)
    test_x = torch.cat([inputs(50), torch.zeros(50, 1)], dim=-1)
    assert relative_error(model(test_x).mean, signal(test_x)) < 0.15


def three_classes(x):
    return torch.bucketize(signal(x), torch.tensor([-0.7, 0.7]))


@pytest.mark.parametrize("mixing_weights", [False, True])
def test_softmax(mixing_weights):
    x, likelihood = inputs(), likelihoods.SoftmaxLikelihood(3, 3, mixing_weights=mixing_weights)
    model = train(likelihood, (x, three_classes(x)), num_outputs=3)
    assert (likelihood(model(x)).probs.mean(0).argmax(-1) == three_classes(x)).float().mean() > 0.9


@pytest.mark.filterwarnings("error::DeprecationWarning")
@pytest.mark.parametrize(("num_rows", "batch_size"), [(3, 128), (9, 3), (11, 4)])
def test_softmax_batch_with_as_many_rows_as_classes(num_rows, batch_size):
    x, y = regression_data(num_rows)[0], torch.arange(num_rows) % 3
    model = scramble(DEKL(network(), num_outputs=3, variational_family=variational.DeltaVariationalDistribution))
    mll = mlls.VariationalELBO(likelihoods.SoftmaxLikelihood(num_classes=3, mixing_weights=False), model, num_data=20)
    frozen = torch.optim.SGD(mll.parameters(), lr=0)
    history = fit(mll, (x, y), validation=(x[:3], y[:3]), epochs=1, batch_size=batch_size, optimizer=frozen)
    losses = torch.nn.functional.cross_entropy(model(x).mean, y, reduction="none")
    assert_close(history.train_loss[0], (losses.mean() + model.variational_strategy.kl_divergence() / 20).cpu())
    assert_close(history.validation_loss[0], losses[:3].mean().cpu())


def test_dirichlet():
    x = inputs()
    likelihood = likelihoods.DirichletClassificationLikelihood(three_classes(x), learn_additional_noise=True)
    data = x, likelihood.transformed_targets
    model = train(likelihood, data, validation=(*data, likelihood.noise_covar.noise), batch_shape=[3], epochs=150)
    assert (model(x).mean.argmax(0) == three_classes(x)).float().mean() > 0.9


@pytest.mark.parametrize("batch_size", [3, 20])
def test_dirichlet_from_a_loader(batch_size):
    (x, _), labels = regression_data(), torch.arange(60) % 3
    likelihood = likelihoods.DirichletClassificationLikelihood(labels, dtype=torch.float64)
    mll, y = (
        mlls.VariationalELBO(likelihood, scramble(DEKL(network(), batch_shape=[3])), 60),
        likelihood.transformed_targets,
    )
    loader = DataLoader(TensorDataset(x, y.T, likelihood.noise.T), batch_size=batch_size)
    history = fit(mll, loader, epochs=1, optimizer=torch.optim.SGD(mll.parameters(), lr=0))
    assert_close(history.train_loss[0], -mll(mll.model(x), y).cpu())


@pytest.mark.parametrize("num_held_out", [20, 60])
def test_exact_gp_with_known_noise_validates_its_own_posterior(num_held_out):
    (x, y), (test_x, test_y) = regression_data(), regression_data(num_held_out)
    likelihood = likelihoods.FixedNoiseGaussianLikelihood(torch.tensor([0.01, 25.0]).double().repeat(30))
    model, noise = Exact(x, y, likelihood, DEKLKernel(network())), torch.full_like(test_y, 0.3)
    history = fit(
        mlls.ExactMarginalLogLikelihood(likelihood, model), (x, y), validation=(test_x, test_y, noise), epochs=1
    )
    expected = distributions.Normal(model(test_x).mean, (model(test_x).variance + noise).sqrt()).log_prob(test_y)
    assert_close(history.validation_loss[0], -expected.mean().cpu())


def test_heteroscedastic_learns_the_mean_and_the_noise():
    x, likelihood = inputs(1000), HeteroscedasticGaussianLikelihood()
    stddev = 0.3 * (0.7 * x[:, 0]).exp()
    latent = train(likelihood, (x, signal(x) + stddev * torch.randn(1000)), num_outputs=2)(x)
    assert relative_error(likelihood(latent).mean, signal(x)) < 0.15
    assert (likelihood.expected_noise(latent).sqrt() / stddev).log().abs().mean() < 0.15


@pytest.mark.parametrize("correlated", [False, True])
def test_heteroscedastic_formulas_equal_monte_carlo(correlated):
    (x, y), likelihood = regression_data(4), HeteroscedasticGaussianLikelihood()
    if correlated:
        model = scramble(Variational(DEKLKernel(network()), 5, batch_shape=[2], wrap=WRAPPERS["lmc"]).double())
        model.variational_strategy.lmc_coefficients.data = torch.tensor([[1.0, 0.6], [0.3, -0.2]]).double()
    else:
        model = scramble(DEKL(network(), num_outputs=2))
    latent, y = model(x), y + 1
    draws = distributions.MultivariateNormal(latent.loc, latent.covariance_matrix).sample((400_000,)).view(-1, 4, 2)
    given = distributions.Normal(draws[..., 0], (draws[..., 1] / 2).exp())
    tolerance = {"rtol": 0.01, "atol": 0.01}
    assert_close(likelihood.expected_log_prob(y, latent), given.log_prob(y).mean(0), **tolerance)
    assert_close(likelihood.log_marginal(y, latent), given.log_prob(y).exp().mean(0).log(), **tolerance)
    assert_close(likelihood(latent).covariance_matrix, given.sample().T.cov(), **tolerance)
    assert_close(likelihood(draws).scale, given.scale)


@pytest.mark.parametrize("num_outputs", [None, 3])
def test_heteroscedastic_needs_two_latents(num_outputs):
    mll = mlls.VariationalELBO(HeteroscedasticGaussianLikelihood(), DEKL(network(), num_outputs=num_outputs), 60)
    before = copy.deepcopy(state(mll))
    with pytest.raises(ValueError, match="num_outputs=2"):
        fit(mll, regression_data())
    assert_close(state(mll), before)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize(("log_noise", "its_variance"), [(-70, 46), (-1e4, 1), (1e4, 1), (0, 1e4)])
def test_a_wild_log_noise_overflows_nothing(beta, log_noise, its_variance):
    mean = torch.tensor([[0.0, 0], [0, log_noise]], requires_grad=True)
    variance = torch.tensor([0.1, 0.1, 0.1, its_variance], requires_grad=True)
    latents = gpytorch.distributions.MultitaskMultivariateNormal(mean, variance.diag())
    likelihood, y = HeteroscedasticGaussianLikelihood(beta=beta), torch.ones(2)
    gradients = torch.autograd.grad(likelihood.expected_log_prob(y, latents).sum(), (mean, variance))
    predictions = likelihood.log_marginal(y, latents), likelihood(latents).variance, likelihood(mean).log_prob(y)
    assert all(value.isfinite().all() for value in (*predictions, *(gradient.square() for gradient in gradients)))
    assert log_noise > 0 or gradients[0][1, 1] > 0  # A noise that is too small is still pulled up.
