"""The BoTorch surrogate, against dense algebra and BoTorch's own exact GP."""

import copy
import subprocess
import sys

import pytest
import torch
from botorch import acquisition
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import ExpectationPosteriorTransform, ScalarizedPosteriorTransform
from botorch.acquisition.risk_measures import VaR
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.fit import fit_gpytorch_mll
from botorch.generation import MaxPosteriorSampling
from botorch.models import SingleTaskGP
from botorch.models.transforms import Log, Normalize, Standardize
from botorch.models.transforms.input import ChainedInputTransform, InputPerturbation
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise.posterior_samplers import get_matheron_path_model
from gpytorch import likelihoods
from gpytorch.means import ZeroMean
from gpytorch.mlls import ExactMarginalLogLikelihood
from helpers import LargestTensor, dense_gp, gaussian, gram, network, state
from torch.testing import assert_close

from gpytorch_dekl import DEKL, DEKLKernel, FourierFeatures
from gpytorch_dekl.botorch import DEKLSurrogate, fit_surrogate

BOUNDS = torch.tensor([[-2.0, 10.0], [2.0, 20.0]], dtype=torch.float64)
NOISE = 0.05


def points(*shape):
    return BOUNDS[0] + (BOUNDS[1] - BOUNDS[0]) * torch.rand(*shape, 2, dtype=torch.float64)


def outcomes(X, m=1):
    return torch.stack([100 + 30 * X[..., 0].sin() + X[..., 1], -X[..., 0].square()], -1)[..., :m]


def twins(m=1):
    """Return a surrogate, BoTorch's exact GP with the same kernel, data and transforms, and the points."""
    X, features = points(8), FourierFeatures(2, 40, lengthscale=0.4, dtype=torch.float64)
    normalize, standardize = Normalize(2, bounds=BOUNDS), Standardize(m)
    y = standardize(outcomes(X, m))[0]
    model = DEKL(features, num_outputs=m if m > 1 else None).double()
    model = model.condition(normalize(X), y, noise=NOISE, from_prior=True)
    surrogate = DEKLSurrogate(model, gaussian(NOISE), input_transform=normalize, outcome_transform=standardize)
    parts = {"covar_module": DEKLKernel(features), "mean_module": ZeroMean(), "likelihood": gaussian(NOISE)}
    return surrogate, SingleTaskGP(X, outcomes(X, m), input_transform=Normalize(2, bounds=BOUNDS), **parts), X


def moments(posterior):
    """Return the mean, and the covariance with each point's outputs side by side."""
    normal = posterior.distribution
    covariance = normal.covariance_matrix
    if not getattr(normal, "_interleaved", True):
        order = torch.arange(covariance.size(-1)).view(normal.num_tasks, -1).T.flatten()
        covariance = covariance[..., order[:, None], order]
    return posterior.mean, covariance


def assert_same(ours, theirs):
    assert_close(moments(ours), moments(theirs), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize("shape", [(1,), (3,), (4, 2, 3)])
def test_posterior_equals_the_exact_gps(m, shape):
    (surrogate, gp, _), X = twins(m), points(*shape)
    transform = ScalarizedPosteriorTransform(torch.tensor([2.0, -3.0][:m], dtype=torch.float64))
    noise = torch.rand(*shape, m, dtype=torch.float64)
    for options in ({}, {"observation_noise": True}, {"observation_noise": noise}, {"posterior_transform": transform}):
        assert_same(surrogate.posterior(X, **options), gp.posterior(X, **options))
    assert_close(surrogate.posterior(X, output_indices=[m - 1]).variance, gp.posterior(X).variance[..., [m - 1]])


def test_a_nonlinear_outcome_transform():
    model, X = twins()[0].model, torch.rand(3, 2, dtype=torch.float64)
    surrogate, latent = DEKLSurrogate(model, gaussian(NOISE), outcome_transform=Log()), model(X)
    assert_close(surrogate.posterior(X).mean[:, 0], (latent.mean + latent.variance / 2).exp())
    updated = surrogate.condition_on_observations(X, X[:, :1].exp())
    assert_close(updated.model(X).mean, model.condition(X, X[:, 0], noise=NOISE)(X).mean)
    with pytest.raises(ValueError, match="nan"):
        surrogate.condition_on_observations(X, -X[:, :1])


@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize(("x_batch", "y_batch"), [((), ()), ((), (3,)), ((2,), (3, 2))])
def test_conditioning_equals_dense_algebra(m, x_batch, y_batch):
    (surrogate, _, seen), test = twins(m), points(4)
    X, Y = points(*x_batch, 3), outcomes(points(*y_batch, 3), m)
    before = surrogate.posterior(test).mean
    updated = surrogate.condition_on_observations(X[..., :2, :], Y[..., :2, :])
    updated = updated.condition_on_observations(X[..., 2:, :], Y[..., 2:, :], noise=X.new_full((1, 1), 0.3))
    assert updated.batch_shape == y_batch
    assert_close(surrogate.posterior(test).mean, before)

    x = torch.cat([part.expand(*y_batch, -1, -1) for part in (seen, X, test)], -2)
    y, standardize = torch.cat([outcomes(seen, m).expand(*y_batch, -1, -1), Y], -2), surrogate.outcome_transform
    covariance = gram(surrogate.model.feature_network(surrogate.input_transform(x))).unsqueeze(-3)
    _, mean, covariance = dense_gp(covariance, standardize(y)[0].mT, x.new_tensor([NOISE] * 10 + [0.3]))
    posterior = updated.posterior(test)
    expected = standardize.untransform(mean.mT, covariance.diagonal(dim1=-2, dim2=-1).mT)
    assert_close((posterior.mean, posterior.variance), expected)


def test_fantasies_equal_the_exact_gps():
    (surrogate, gp, _), X, test = twins(), points(3, 2), points(5, 3, 2)
    ours, theirs = (model.fantasize(X, SobolQMCNormalSampler(torch.Size([5]), seed=0)) for model in (surrogate, gp))
    assert_close(ours.posterior(test).variance, theirs.posterior(test).variance)
    # The law of total variance.
    many = surrogate.fantasize(X, SobolQMCNormalSampler(torch.Size([2048]), seed=0)).posterior(X)
    assert_close(many.mean.var(0) + many.variance.mean(0), surrogate.posterior(X).variance, rtol=0.02, atol=0)
    assert_same(surrogate.fantasize(points(0), SobolQMCNormalSampler(torch.Size([5]))).posterior(X), gp.posterior(X))


@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize("source", ["rsample", "sampler", "paths", "fantasy paths"])
def test_samples_have_the_posteriors_moments(m, source):
    surrogate, X, shape = twins(m)[0], points(2)[[0, 1, 1]], torch.Size([2**14])
    if source == "fantasy paths":
        surrogate = surrogate.condition_on_observations(X[:1].requires_grad_(), outcomes(X[:1], m))
    posterior = surrogate.posterior(X)
    if source.endswith("paths"):
        samples = get_matheron_path_model(surrogate, shape)(X)
    else:
        samples = posterior.rsample(shape) if source == "rsample" else SobolQMCNormalSampler(shape)(posterior)
    mean, covariance = moments(posterior)
    scale = posterior.variance.sqrt().flatten()
    z = (samples - mean).flatten(1) / scale
    assert_close((z.mean(0), z.T.cov()), (0 * scale, covariance / scale.outer(scale)), atol=0.04, rtol=0)


def test_thompson_sampling_over_many_candidates_builds_no_square_matrix():
    surrogate, candidates = twins()[0], points(3000)
    with LargestTensor() as largest:
        assert MaxPosteriorSampling(surrogate)(candidates, num_samples=2).shape == (2, 2)
    assert largest.numel < 3000 * 100


@pytest.mark.parametrize("m", [None, 2])
def test_botorchs_global_settings_do_not_make_a_density_dense(m):
    model, X = DEKL(network(2), num_outputs=m), points(500)
    likelihood = likelihoods.MultitaskGaussianLikelihood(m).double() if m else gaussian(NOISE)
    prediction = likelihood(model(X))
    with LargestTensor() as largest:
        value = prediction.log_prob(prediction.mean)
    assert largest.numel < 500 * 100
    assert_close(value, -0.5 * (2 * torch.pi * prediction.covariance_matrix).logdet())


def sampler():
    return SobolQMCNormalSampler(torch.Size([16]), seed=0)


ACQUISITIONS = {
    "LogEI": (1, 1, lambda model, X: acquisition.LogExpectedImprovement(model, outcomes(X).max())),
    "UCB": (1, 1, lambda model, X: acquisition.UpperConfidenceBound(model, beta=2.0)),
    "qLogEI": (1, 2, lambda model, X: acquisition.qLogExpectedImprovement(model, outcomes(X).max(), sampler())),
    "qLogNEI": (1, 2, lambda model, X: acquisition.qLogNoisyExpectedImprovement(model, X, sampler())),
    "qKG": (1, 2, lambda model, X: acquisition.qKnowledgeGradient(model, num_fantasies=4)),
    "qLogNEHVI": (2, 2, lambda model, X: qLogNoisyExpectedHypervolumeImprovement(model, [50, -5], X, sampler())),
    "Thompson": (1, 2, lambda model, X: PathwiseThompsonSampling(model)),
}


@pytest.mark.parametrize("name", ACQUISITIONS)
def test_acquisitions_have_correct_gradients_and_are_optimised(name, monkeypatch):
    # BoTorch would spend minutes compiling an optional C++ kernel.
    monkeypatch.setattr(acquisition.multi_objective.logei, "_load_attempted", True, raising=False)
    m, q, make = ACQUISITIONS[name]
    surrogate, _, seen = twins(m)
    function = make(surrogate, seen)
    X = points(2, q + (4 if name == "qKG" else 0)).requires_grad_()
    assert torch.autograd.gradcheck(function, X, atol=1e-4, rtol=1e-3, fast_mode=True)
    best, value = optimize_acqf(function, BOUNDS, q, num_restarts=2, raw_samples=32, options={"maxiter": 20})
    assert best.shape == (q, 2)
    assert value > function(X).min()


@pytest.mark.parametrize("name", ["LogEI", "qKG", "Thompson"])
@pytest.mark.parametrize("kind", ["fitted", "float64", "float32"])
def test_float32_points_leave_the_posterior_as_it_was(name, kind):
    X, offset = points(12), 1e6 if kind == "fitted" else 0
    if kind == "fitted":
        surrogate = fit_surrogate(X, offset + outcomes(X), bounds=BOUNDS, num_steps=1)
    else:
        X = X.to(getattr(torch, kind))
        surrogate = DEKLSurrogate(DEKL(network(2, X.dtype)), gaussian(NOISE, X.dtype))
    before, (_, q, make) = state(surrogate), ACQUISITIONS[name]
    function = make(surrogate.condition_on_observations(X[:1].float(), (offset + outcomes(X[:1])).float()), X)
    best, value = optimize_acqf(function, BOUNDS.float(), q, num_restarts=1, raw_samples=8, options={"maxiter": 3})
    assert best.dtype == torch.float32
    assert value.isfinite()
    function.float()
    assert_close(state(surrogate), before, rtol=0, atol=0)


def test_the_kernel_trains_in_a_single_task_gp():
    X, test = points(40), points(50)
    gp = SingleTaskGP(X, outcomes(X), covar_module=DEKLKernel(network(2)), input_transform=Normalize(2, bounds=BOUNDS))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(gp.likelihood, gp), optimizer_kwargs={"options": {"maxiter": 100}})
    assert (gp.posterior(test).mean - outcomes(test)).std() < 0.2 * outcomes(test).std()
    best, _ = optimize_acqf(acquisition.PosteriorMean(gp), BOUNDS, q=1, num_restarts=2, raw_samples=32)
    assert outcomes(best) > 140


@pytest.mark.parametrize("m", [1, 2])
def test_fit_surrogate_interpolates_and_doubts_what_it_has_not_seen(m):
    X, test = points(12), points(200)
    surrogate = fit_surrogate(X, outcomes(X, m), bounds=BOUNDS)
    scale, seen, unseen = outcomes(test, m).std(0), surrogate.posterior(X), surrogate.posterior(test)
    assert ((seen.mean - outcomes(X, m)).abs() < 0.15 * scale).all()
    assert ((unseen.mean - outcomes(test, m)).abs() < 2 * unseen.variance.sqrt()).float().mean() > 0.85
    assert (surrogate.posterior(X + 20).variance.sqrt() > 0.5 * scale).all()

    other = fit_surrogate(X[:3], outcomes(X[:3], m), num_steps=1)
    updated = surrogate.condition_on_observations(test[:2], outcomes(test[:2], m))
    other.load_state_dict(updated.state_dict())
    for same in (other, copy.deepcopy(updated)):
        assert_same(
            same.posterior(test[:5], observation_noise=True), updated.posterior(test[:5], observation_noise=True)
        )


def test_fit_surrogate_learns_the_noise_in_the_outcomes_units():
    X = points(150)
    surrogate = fit_surrogate(X.float(), 1e-6 * (outcomes(X) + 3 * torch.randn(150, 1)).float(), num_steps=30)
    assert surrogate.likelihood.noise.sqrt().item() == pytest.approx(3e-6, rel=0.2)
    assert surrogate.posterior(X.float()).rsample().dtype == torch.float32


def test_a_discrete_design_with_rounded_replicates():
    X = torch.arange(10).repeat(20)[:, None]
    Y = (0.3 * X + 0.3 * torch.randn(200, 1)).round()
    with torch.inference_mode():
        surrogate = fit_surrogate(X, Y, num_steps=10)
    assert surrogate.likelihood.noise.item() == pytest.approx(Y.view(20, 10).var(0).mean().item(), rel=0.15)
    new = torch.tensor([[15]])
    updated = surrogate.condition_on_observations(new, torch.tensor([[0.9]]), noise=torch.tensor([[1e-6]]))
    assert updated.posterior(new).mean.item() == pytest.approx(0.9, abs=1e-3)


def test_loading_a_state_leaves_conditioned_relatives_alone():
    (surrogate, _, X), other = twins(), twins()[0]
    relative = surrogate.condition_on_observations(X[:1], outcomes(X[:1]))
    before = relative.posterior(X)
    surrogate.load_state_dict(other.state_dict())
    assert_same(relative.posterior(X), before)
    assert_same(surrogate.posterior(X), other.posterior(X))


def test_a_state_brings_its_own_fantasies():
    (surrogate, _, X), other = twins(), twins()[0]
    fantasy = surrogate.condition_on_observations(X[:2] + 0.5, outcomes(points(3, 2)))
    for source in (fantasy.condition_on_observations(X[2:3] + 0.5, outcomes(X[:1])), fantasy, surrogate):
        other.load_state_dict(source.state_dict())
        other.load_state_dict({}, strict=False)
        assert other.batch_shape == source.batch_shape
        assert_same(other.posterior(X), source.posterior(X))


@pytest.mark.parametrize("case", ["repeated", "constant", "single"])
def test_degenerate_data_gives_a_usable_surrogate(case):
    X = {"repeated": points(2).repeat(5, 1), "constant": points(8), "single": points(1)}[case]
    Y = torch.full_like(X[:, :1], 3) if case == "constant" else outcomes(X)
    surrogate = fit_surrogate(X, Y, bounds=BOUNDS)
    assert_close(surrogate.posterior(X).mean, Y, rtol=0.01, atol=0)
    function = acquisition.qLogNoisyExpectedImprovement(surrogate, X, sampler())
    best, value = optimize_acqf(function, BOUNDS, q=1, num_restarts=1, raw_samples=16, options={"maxiter": 5})
    assert value.isfinite()
    assert torch.cdist(best, X).min() > 0.05


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, X, Y: fit_surrogate(X, Y.index_fill(0, torch.tensor(2), torch.inf)), "inf at row 2"),
        (lambda s, X, Y: fit_surrogate(X, Y * torch.nan), "Column 0 of Y is all nan"),
        (lambda s, X, Y: fit_surrogate(X, Y, train_Yvar=-Y), "positive"),
        (lambda s, X, Y: fit_surrogate(X, Y, train_Yvar=Y[:3]), r"broadcast to \(..., 8, 1\)"),
        (lambda s, X, Y: fit_surrogate(X, Y, cat_dims=[2]), "among the 2 columns"),
        (lambda s, X, Y: fit_surrogate(X, Y, cat_dims=[1]), "Column 1 is in cat_dims, but holds"),
        (lambda s, X, Y: fit_surrogate((1e4 * X).round(), Y, cat_dims=[1]), "limit is 1,000"),
        (lambda s, X, Y: fit_surrogate(X.round(), Y, bounds=BOUNDS, cat_dims=[0]).posterior(X + 9), "levels -2 to 2"),
        (lambda s, X, Y: fit_surrogate(X * torch.nan, Y), "nan at row 0"),
        (lambda s, X, Y: fit_surrogate(X, Y[:, 0]), "unsqueeze"),
        (lambda s, X, Y: fit_surrogate(X, Y[:3]), r"8 rows.*\(3, 1\)"),
        (lambda s, X, Y: fit_surrogate(X[None], Y[None]), "one data set"),
        (lambda s, X, Y: fit_surrogate(X, Y, bounds=BOUNDS.flip(0)), r"lower ends first.*\[2.0, -2.0\]"),
        (lambda s, X, Y: fit_surrogate(X, Y, bounds=BOUNDS[:, :1]), r"shape \(2, 2\)"),
        (lambda s, X, Y: s.posterior(X * torch.nan), "nan at row 0"),
        (lambda s, X, Y: s.posterior(X, observation_noise=Y[:, 0]), r"broadcast to \(..., 8, 1\)"),
        (lambda s, X, Y: s.condition_on_observations(X, Y.repeat(1, 2)), r"8, 1\); got \(8, 2\)"),
        (lambda s, X, Y: s.condition_on_observations(X, Y, noise=-Y), "positive"),
        (lambda s, X, Y: DEKLSurrogate(s.model, likelihoods.StudentTLikelihood()), "StudentTLikelihood"),
        (lambda s, X, Y: DEKLSurrogate(s, s.likelihood), "takes a DEKL model"),
    ],
)
def test_bad_input(call, message):
    surrogate, _, X = twins()
    with pytest.raises((TypeError, ValueError), match=message):
        call(surrogate, X, outcomes(X))


def test_adapters_load_only_on_demand_and_name_their_extra():
    script = (
        "import sys, gpytorch_dekl\n"
        "assert not {'botorch', 'matplotlib', 'gpytorch_dekl.sklearn'} & set(sys.modules)\n"
        "sys.modules['botorch'] = None\n"
        "import gpytorch_dekl.botorch"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install "gpytorch-dekl[botorch]"' in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("m", [1, 2])
def test_perturbed_inputs_work_as_in_the_exact_gp(m):
    (surrogate, gp, seen), X = twins(m), points(3, 2)
    perturbation = InputPerturbation(0.1 * torch.randn(3, 2, dtype=torch.float64))
    for model in (surrogate, gp.eval()):
        model.input_transform = ChainedInputTransform(perturb=perturbation, scale=model.input_transform).eval()
    average = ExpectationPosteriorTransform(3)
    assert_same(surrogate.posterior(X, posterior_transform=average), gp.posterior(X, posterior_transform=average))

    risk = VaR(0.7, 3, preprocessing_function=lambda samples: samples.sum(-1))
    options = {"objective": risk, "prune_baseline": False}
    values = [
        acquisition.qLogNoisyExpectedImprovement(model, seen, SobolQMCNormalSampler(torch.Size([512])), **options)(X)
        for model in (surrogate, gp)
    ]
    assert_close(*(value.exp() for value in values), rtol=0.1, atol=0.1)
