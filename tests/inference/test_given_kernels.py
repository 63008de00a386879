"""A kernel that the user passes to refine, and the terms that a model's own kernel adds to its network."""

import copy
import math
import pickle

import gpytorch
import pytest
import torch
from gpytorch import kernels
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from helpers import Exact, Variational, dense_gp, state
from torch import nn
from torch.testing import assert_close

from gpytorch_dekl import DEKL, CountLikelihood, DEKLKernel, MLPEnsemble, evaluate, fit, load_refined, refine
from gpytorch_dekl._gpytorch.kernels import KernelSum, centred, gram
from gpytorch_dekl.models import KernelFeatures

NOISE = 0.15


def season(t):
    return (2 * math.pi * t / 12).sin() + 0.4 * (4 * math.pi * t / 12).cos()


def months(trend=0.0, unit=1.0, origin=0.0, dtype=None):
    """Return 180 months and the next 48, with time in some unit."""
    t = torch.arange(228.0, dtype=dtype)
    x, y = (t[:, None] - origin) * unit, trend * (t - 90) + season(t) + NOISE * torch.randn(228)
    return (x[:180], y[:180]), (x[180:], y[180:])


def periodic(period=12.0, **options):
    kernel = PeriodicKernel(**options)
    kernel.period_length = period
    return kernel


def head(width=1, **options):
    return DEKL(nn.Identity(), num_features=width, **options)


def trained(rows):
    model, likelihood = DEKL(MLPEnsemble(rows[0].size(-1), (16,))), GaussianLikelihood()
    model, likelihood = model.to(rows[0].dtype), likelihood.to(rows[0].dtype)
    fit(VariationalELBO(likelihood, model, num_data=len(rows[1])), rows, callback=lambda history: len(history) == 40)
    return model, likelihood


def assert_forecasts(model, likelihood, future, limit=1.35):
    scores = evaluate(model, likelihood, future)
    assert scores.rmse < limit * NOISE
    assert scores.coverage > 0.85
    assert scores.nll < math.log(2 * NOISE) + 1.42  # It beats the truth with twice its deviation.


class Tanimoto(kernels.Kernel):
    def forward(self, x1, x2, diag=False, **params):
        if diag:
            return (x1 * x2).sum(-1) / (x1 + x2 - x1 * x2).sum(-1)
        shared = x1 @ x2.mT
        return shared / (x1.sum(-1)[..., None] + x2.sum(-1)[..., None, :] - shared)


def bits(num_rows):
    x = (torch.rand(num_rows, 40) < 0.3).float()
    x[:, 0] = 1
    root = torch.linalg.cholesky(Tanimoto().forward(x, x).double() + 0.01 * torch.eye(num_rows))
    return x, (root @ torch.randn(num_rows).double()).float()


@pytest.mark.parametrize(("unit", "origin"), [(1e-3, 0), (1.0, 90), (1e4, 0), (1 / 12, -24_000), (3600.0, -480_000)])
def test_a_trend_and_a_season_are_forecast_in_any_unit_from_a_rough_period(unit, origin):
    rows, future = months(trend=0.01, unit=unit, origin=origin, dtype=torch.float64 if origin < 0 else None)
    kernel = ScaleKernel(periodic(12.1 * unit) * RBFKernel()) + LinearKernel()
    before = state(kernel)
    assert_forecasts(*refine(*trained(rows), rows, kernel=kernel), future)
    assert_close(state(kernel), before, rtol=0, atol=0)


def test_a_spectral_mixture_moves_to_the_frequencies():
    rows, future = months()
    kernel = kernels.SpectralMixtureKernel(2)
    kernel.mixture_means = torch.tensor([1 / 12.2, 1 / 6.05]).view(2, 1, 1)
    kernel.mixture_scales = torch.full((2, 1, 1), 0.002)
    assert_forecasts(*refine(head(), GaussianLikelihood(), rows, kernel=kernel), future)


def test_a_kernel_of_the_users_own_class_matches_its_exact_gp():
    x, y = bits(800)
    model, likelihood = refine(head(40), GaussianLikelihood(), (x[:250], y[:250]), kernel=Tanimoto())
    _, mean, _ = dense_gp(Tanimoto().forward(x, x), y[:250], 0.01)
    scores = evaluate(model, likelihood, (x[250:], y[250:]))
    assert scores.rmse < 1.03 * (mean - y[250:]).square().mean().sqrt()
    assert 0.88 < scores.coverage < 0.98


@pytest.mark.parametrize("keeps_rows", [False, True])
def test_the_features_have_the_kernels_variance_everywhere_and_its_covariance_in_the_data(keeps_rows):
    x = torch.rand(300, 3, dtype=torch.float64) * torch.tensor([48, 1e3, 1])
    kernel = kernels.AdditiveKernel(periodic(active_dims=[0]) * RBFKernel(active_dims=[2])).double()
    dense = copy.deepcopy(kernel)(x).to_dense().detach()
    assert_close(gram(kernel, x, x), dense)
    generator = torch.Generator().manual_seed(0)
    features = KernelFeatures.of_any(KernelSum([kernel], [3]), x, 1e-3, generator, keeps_rows=keeps_rows)
    assert_close(features(x) @ features(x).mT, centred(dense) + 1, rtol=0, atol=5e-3)
    features.center = None
    assert_close(features(x + 5).square().sum(-1), torch.ones_like(x[:, 0]))
    assert_close(features(x + 5), features(x + torch.tensor([5, torch.nan, 5])))
    assert keeps_rows == bool(torch.isin(features.landmarks, x).any())


def fitted_kernel(model):
    return model.feature_network.kernel_block.features.kernel.kernels[0].kernels[0]


def test_frozen_parameters_priors_and_constraints_hold():
    rows, _ = months()
    frozen, bounded = periodic(11.9), RBFKernel(lengthscale_constraint=gpytorch.constraints.Interval(500, 600))
    frozen.raw_period_length.requires_grad_(False)
    with_prior = RBFKernel(lengthscale_prior=gpytorch.priors.LogNormalPrior(math.log(2), 0.01))
    model, _ = refine(head(), GaussianLikelihood(), rows, kernel=frozen * bounded + with_prior)
    product, with_prior = fitted_kernel(model).kernels
    assert product.kernels[0].period_length.item() == pytest.approx(11.9)
    assert product.kernels[0].lengthscale.item() != pytest.approx(frozen.lengthscale.item(), rel=0.05)
    assert 500 <= product.kernels[1].lengthscale.item() <= 600
    assert with_prior.lengthscale.item() == pytest.approx(2, rel=0.1)
    assert_close(pickle.loads(pickle.dumps(model))(rows[0]).mean, model(rows[0]).mean)


def test_the_network_serves_the_columns_that_the_kernel_does_not_read():
    t, weather = torch.arange(400.0), torch.randn(400)
    x, y = torch.stack([weather, t], dim=-1), season(t) + weather.abs() + NOISE * torch.randn(400)
    rows = x[:350], y[:350]
    refined = refine(*trained(rows), rows, kernel=ScaleKernel(periodic(active_dims=[1])))
    assert_forecasts(*refined, (x[350:], y[350:]), limit=1.7)


@pytest.mark.parametrize("kind", ["labels", "counts"])
def test_a_season_is_forecast_behind_a_link(kind):
    t = torch.arange(480.0)
    truth = torch.special.ndtr(season(t)) if kind == "labels" else (1 + season(t)).exp()
    y, likelihood = (
        (torch.bernoulli(truth), BernoulliLikelihood())
        if kind == "labels"
        else (torch.poisson(truth), CountLikelihood())
    )
    model, likelihood = refine(head(), likelihood, (t[:360, None], y[:360]), kernel=periodic())
    assert (likelihood(model(t[360:, None])).mean - truth[360:]).std() < 0.35 * truth.std()


@pytest.mark.parametrize("is_stock", [True, False])
@pytest.mark.usefixtures("rough_fits")
def test_the_result_conditions_samples_exports_and_reloads(is_stock):
    x, y = bits(80)
    kernel = ScaleKernel(MaternKernel(0.5, ard_num_dims=2, active_dims=[1, 2])) + LinearKernel() * periodic()
    kernel = kernel if is_stock else ScaleKernel(Tanimoto()) + kernel
    network = nn.Sequential(nn.Linear(40, 4), nn.Tanh(), nn.Linear(4, 1))
    model, _ = refine(network, GaussianLikelihood(), (x[:50], y[:50]), kernel=kernel)
    latent = model(x[50:])
    assert_close(model.condition(x[50:55], y[50:55], noise=1e-8)(x[50:55]).mean, y[50:55], rtol=0, atol=1e-3)
    assert_close(model.sample_functions(4000)(x[50:]).var(0), latent.variance, rtol=0.15, atol=0)
    assert_close(model(x[50:].view(3, 10, 40)).variance.flatten(), latent.variance)
    if torch.__version__ >= "2.13":  # Older exporters cannot follow the tangent.
        exported = torch.export.export(model.to_module(), (x[:4],), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
        assert_close(exported.module()(x[50:]), (latent.mean, latent.variance), rtol=1e-4, atol=1e-5)

    other, _ = refine(network, GaussianLikelihood(), (x[:20], y[:20]), kernel=kernel)
    other.load_state_dict(model.state_dict())
    for loaded in (other, load_refined(network, model.state_dict(), kernel=None if is_stock else kernel)):
        assert_close((loaded(x[50:]).mean, loaded(x[50:]).variance), (latent.mean, latent.variance))
    if not is_stock:
        with pytest.raises(ValueError, match="load_refined, as kernel="):
            load_refined(network, model.state_dict())


@pytest.mark.parametrize(
    "make",
    [
        kernels.RQKernel,
        kernels.CosineKernel,
        lambda: kernels.PiecewisePolynomialKernel(q=1),
        lambda: kernels.PolynomialKernel(2),
        lambda: kernels.SpectralMixtureKernel(2),
        lambda: kernels.ConstantKernel() + RBFKernel(),
        lambda: kernels.RFFKernel(16, num_dims=1),
    ],
)
def test_stock_kernels_fit_from_their_defaults_and_reload(make):
    x = torch.rand(40, 1)
    kernel = make()
    model, likelihood = refine(head(), GaussianLikelihood(), (x, x[:, 0] + 0.01 * torch.randn(40)), kernel=kernel)
    assert evaluate(model, likelihood, (x.roll(1) * 0.9, x.roll(1)[:, 0] * 0.9)).rmse < 0.05
    loaded = load_refined(head(), model.state_dict(), kernel=kernel if isinstance(kernel, kernels.RFFKernel) else None)
    assert_close(loaded(x + 1).variance, model(x + 1).variance)


class Indefinite(kernels.Kernel):
    def forward(self, x1, x2, diag=False, **params):
        return torch.ones_like(x1[:, 0]) if diag else 1 - torch.cdist(x1, x2).square()


class WithoutDiagonal(kernels.Kernel):
    def forward(self, x1, x2, **params):
        return (-torch.cdist(x1, x2)).exp()


def test_a_kernel_that_ignores_diag_works_as_it_does_in_gpytorch():
    x = 3 * torch.rand(60, 1)
    assert (
        evaluate(
            *refine(head(), GaussianLikelihood(), (x, x[:, 0].sin()), kernel=WithoutDiagonal()), (x, x[:, 0].sin())
        ).rmse
        < 0.05
    )


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (RBFKernel, "must be a GPyTorch kernel"),
        (RBFKernel(batch_shape=torch.Size([2])), "no batch_shape"),
        (kernels.MultitaskKernel(RBFKernel(), 2), "no tasks"),
        (RBFKernel(active_dims=[3]), "x has 1 column"),
        (RBFKernel(ard_num_dims=3), "x has 1 column"),
        (Indefinite(), "not positive semidefinite"),
        (Tanimoto(), "NaN or infinity"),
    ],
)
def test_a_kernel_that_cannot_serve_is_refused(kernel, message):
    with pytest.raises((TypeError, ValueError), match=message):
        refine(head(), GaussianLikelihood(), months()[0], kernel=kernel)


def test_a_kernel_needs_x_as_one_table():
    network = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    with pytest.raises(TypeError, match="one tensor"):
        refine(network, GaussianLikelihood(), (torch.randn(40, 2, 2), torch.randn(40)), kernel=RBFKernel())


class Harmonics(nn.Module):
    out_features = 4

    def forward(self, x):
        angles = 2 * math.pi * x * x.new_tensor([5, 10])
        return torch.cat([angles.cos(), angles.sin()], dim=-1)


class AddedByHand(Exact):
    def forward(self, x):
        first, second = self.covar_module.kernels[1:]
        return MultivariateNormal(self.mean_module(x), self.covar_module.kernels[0](x) + first(x) + second(60 * x))


def small_network():
    return DEKLKernel(MLPEnsemble(1, (4,), num_learners=2, activation=nn.Tanh))


def fixed_period(period):
    kernel = periodic(period)
    kernel.raw_period_length.requires_grad_(False)
    return kernel


# Time is in units of five years.
STRUCTURES = {
    "finite": lambda: (Exact, ScaleKernel(DEKLKernel(Harmonics())) + LinearKernel()),
    "with a network": lambda: (Exact, small_network() + DEKLKernel(Harmonics()) + LinearKernel()),
    "periodic": lambda: (Exact, small_network() + ScaleKernel(fixed_period(0.2)) + LinearKernel()),
    "scaled sum": lambda: (Exact, ScaleKernel(small_network() + fixed_period(0.2) + LinearKernel())),
    "by hand": lambda: (AddedByHand, small_network() + LinearKernel() + fixed_period(12.0)),
}


def structured(name, rows):
    kind, kernel = STRUCTURES[name]()
    return kind(*rows, GaussianLikelihood(), kernel, gpytorch.means.ConstantMean())


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.usefixtures("few_features")
def test_an_exact_gp_keeps_its_trend_and_its_season(name):
    rows, future = months(trend=0.01, unit=1 / 60, origin=90)
    model = structured(name, rows)
    fit(ExactMarginalLogLikelihood(model.likelihood, model), rows, epochs=60, lr=0.1)
    refined, likelihood = refine(model, model.likelihood, rows)
    assert_forecasts(refined, likelihood, future)
    kept, _ = refine(model, model.likelihood, rows, keep_mean=True)
    assert_close(kept(future[0]).mean, model(future[0]).mean, rtol=0, atol=5e-3)

    loaded = load_refined(structured(name, (rows[0][:3], rows[1][:3])), refined.state_dict())
    latent = refined(future[0])
    assert_close((loaded(future[0]).mean, loaded(future[0]).variance), (latent.mean, latent.variance))
    num_stored = max(
        int(torch.isin(unit * rows[0], value).sum()) for value in state(refined).values() for unit in (1, 60)
    )
    assert num_stored <= (9 if name in ("finite", "with a network") else 128)
    assert_close(refined.mean_module.function(future[0])[0], model(future[0]).mean, rtol=0, atol=0.05)
    if name == "periodic" and torch.__version__ >= "2.13":
        exported = torch.export.export(refined.to_module(), (future[0],))
        assert_close(exported.module()(future[0]), (latent.mean, latent.variance), rtol=1e-3, atol=1e-3)


class Doubling(Variational):
    def __call__(self, x, **options):
        return super().__call__(2 * x, **options)


@pytest.mark.parametrize("kind", [Variational, Doubling])
def test_a_variational_model_keeps_its_own_terms_beside_a_given_kernel(kind):
    rows, future = months(trend=0.01, unit=1 / 60, origin=90)
    model, likelihood = kind(small_network() + LinearKernel(), 3), GaussianLikelihood()
    fit(VariationalELBO(likelihood, model, num_data=180), rows, epochs=50, lr=0.05)
    assert_forecasts(*refine(model, likelihood, rows, kernel=periodic(0.2)), future)


def test_a_network_on_harmonics_still_forecasts():
    rows, future = months(unit=1 / 60, origin=90)
    model, likelihood = DEKL(nn.Sequential(Harmonics(), MLPEnsemble(4, (16,))), num_features=5), GaussianLikelihood()
    fit(VariationalELBO(likelihood, model, num_data=180), rows)
    assert evaluate(*refine(model, likelihood, rows), future).rmse < 1.5 * NOISE


class TwoTasks(Exact):
    def forward(self, x):
        return MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))


def test_several_outputs_keep_their_season():
    rows, future = ((x, torch.stack([y, -y], dim=-1)) for x, y in months(unit=1 / 60, origin=90))
    rows = rows[0], rows[1] + 0.05 * torch.randn(180, 2)
    kernel = kernels.MultitaskKernel(small_network() + fixed_period(0.2), 2)
    mean = gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), 2)
    model = TwoTasks(*rows, MultitaskGaussianLikelihood(2), kernel, mean)
    fit(ExactMarginalLogLikelihood(model.likelihood, model), rows, epochs=15, lr=0.1)
    assert_forecasts(*refine(model, model.likelihood, rows), future)


def test_the_advice_on_a_kernel_that_is_refused_works():
    rows, future = months(unit=1 / 60, origin=90)
    with pytest.raises(TypeError, match="kernel=that_kernel"):
        Variational(small_network() + periodic(0.2), 2)(rows[0])
    with pytest.raises(TypeError, match=r"ProductKernel.*as kernel="):
        refine(Exact(*rows, GaussianLikelihood(), small_network() * periodic(0.2)), GaussianLikelihood(), rows)
    model, likelihood = Variational(small_network(), 2), GaussianLikelihood()
    fit(VariationalELBO(likelihood, model, num_data=180), rows, epochs=20, lr=0.05)
    assert_forecasts(*refine(model, likelihood, rows, kernel=periodic(0.2)), future)
