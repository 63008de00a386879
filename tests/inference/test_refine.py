"""refine, against dense algebra and known truths."""

import copy
import gzip
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpytorch
import pytest
import saved_refinements
import torch
from gpytorch import kernels, likelihoods, variational
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from helpers import Exact, LargestTensor, Variational, regression_data, state
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_dekl import (
    DEKL,
    CategoricalLikelihood,
    CountLikelihood,
    DEKLKernel,
    Ensemble,
    MLPEnsemble,
    fit,
    load_refined,
    merge,
    refine,
)
from gpytorch_dekl.botorch import DEKLSurrogate
from gpytorch_dekl.learners import projection_for


def data(num_rows=150):
    return regression_data(num_rows, dtype=torch.float32)


def trained(model, likelihood, rows, epochs=40):
    objective = ExactMarginalLogLikelihood if isinstance(model, gpytorch.models.ExactGP) else VariationalELBO
    sizes = {"num_data": len(rows[1])} if objective is VariationalELBO else {}
    fit(objective(likelihood, model, **sizes), rows, epochs=epochs, lr=0.03)
    return model, likelihood


def head(num_features, **options):
    return DEKL(nn.Identity(), num_features=num_features, **options)


def coverage(prediction, y):
    return ((prediction.mean - y).abs() < 1.96 * prediction.stddev).float().mean()


def refined_regression(**options):
    rows = data()
    return refine(*trained(DEKL(MLPEnsemble(3, (8,))), GaussianLikelihood(), rows, epochs=5), rows, **options)


def test_projecting_keeps_the_inner_products():
    features = torch.randn(40, 4096)
    projected = features @ projection_for(features[:20], 512, torch.Generator())
    assert_close(projected[:20].diff(dim=0).norm(dim=-1), features[:20].diff(dim=0).norm(dim=-1))
    assert_close(projected[20:].norm(dim=-1), features[20:].norm(dim=-1), rtol=0.15, atol=0)


class Preprocessing(Variational):
    def __call__(self, x, **options):
        return super().__call__(x[..., :2], **options)


class TwoOutputs(Exact):
    def forward(self, x):
        return MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))


class Multitask(Exact):
    def forward(self, x):
        return MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))


def kernel(width=3, **options):
    return DEKLKernel(MLPEnsemble(width, (8,)), **options)


TWO = torch.Size([2])
ONE_OUTPUT = {
    "DEKL": lambda *_: DEKL(nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.Tanh()), num_features=8),
    "own call": lambda *_: Preprocessing(kernels.ScaleKernel(kernel(2)), 5),
    "own frozen": lambda *_: Variational(kernel().requires_grad_(False), 5),
    "exact": lambda *rows: Exact(*rows, kernel() + kernels.LinearKernel(), gpytorch.means.ConstantMean()),
}
TWO_OUTPUTS = {
    "DEKL": lambda *_: DEKL(MLPEnsemble(3, (8,)), num_outputs=2),
    "LMC": lambda *_: Variational(
        kernel(), 5, batch_shape=[3], wrap=lambda inner: variational.LMCVariationalStrategy(inner, 2, 3)
    ),
    "exact batch": lambda *rows: TwoOutputs(*rows, kernel(batch_shape=TWO), gpytorch.means.ZeroMean(batch_shape=TWO)),
    "exact tasks": lambda *rows: Multitask(
        *rows, kernels.MultitaskKernel(kernel(), 2), gpytorch.means.MultitaskMean(gpytorch.means.ZeroMean(), 2)
    ),
}


@pytest.mark.parametrize("kind", ONE_OUTPUT)
def test_each_kind_of_model_is_refined_and_left_as_it_was(kind):
    rows, likelihood, (x, y) = data(), GaussianLikelihood(), data(1000)
    model, _ = trained(ONE_OUTPUT[kind](*rows, likelihood), likelihood, rows)
    both = nn.ModuleList([model, likelihood]).train()
    before, needs_gradient, validation = state(both), [each.requires_grad for each in both.parameters()], data()
    random_state = torch.get_rng_state()
    refined, noise = refine(model, likelihood, rows, validation=validation)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(state(both), before)
    assert model.training
    assert [each.requires_grad for each in both.parameters()] == needs_gradient

    assert type(refined) is DEKL
    assert (refined(x).mean - x[:, 0].sin()).std() < 0.07
    assert 0.9 < coverage(noise(refined(x)), y) < 0.99
    assert_close(refined.train()(x[:6].view(2, 3, 3)).mean.flatten(), refined.eval()(x[:6]).mean)
    assert rows[0].numpy().tobytes() not in pickle.dumps(refined)

    mean = refined(x[:6]).mean
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_close(refined(x[:6]).mean, mean)


@pytest.mark.parametrize("kind", TWO_OUTPUTS)
def test_each_output_gets_its_own_noise(kind):
    x, likelihood = torch.randn(500, 3), MultitaskGaussianLikelihood(2)
    y = torch.stack([x[:, 0].sin(), x[:, 1].tanh()], dim=-1) + torch.tensor([0.1, 0.5]) * torch.randn(500, 2)
    model, _ = trained(TWO_OUTPUTS[kind](x[:200], y[:200], likelihood), likelihood, (x[:200], y[:200]), epochs=10)
    model, likelihood = refine(model, likelihood, (x[:200], y[:200]), validation=(x[200:], y[200:]))
    assert_close((likelihood.noise + likelihood.task_noises).sqrt(), torch.tensor([0.1, 0.5]), rtol=0.3, atol=0)
    assert model(x.view(5, 100, 3)).mean.shape == (5, 100, 2)


def test_validation_catches_a_model_that_has_overfitted():
    x = torch.randn(1150, 8)
    rows, validation, test = zip(
        *(part.split([50, 100, 1000]) for part in (x, x[:, 0] + torch.randn(1150))), strict=True
    )
    model, likelihood = trained(DEKL(MLPEnsemble(8)), GaussianLikelihood(), rows, epochs=400)
    assert coverage(likelihood(model(test[0])), test[1]) < 0.6
    refined, noise = refine(model, likelihood, rows, validation=validation)
    assert coverage(noise(refined(test[0])), test[1]) > 0.9
    assert (refined(test[0]).mean - test[1]).std() < 0.95 * (model(test[0]).mean - test[1]).std()


def test_validation_catches_a_classifier_that_has_learned_noise_by_heart():
    x, labels = torch.randn(300, 8), torch.randint(3, (300,))
    start = trained(DEKL(MLPEnsemble(8), num_outputs=3), CategoricalLikelihood(3), (x[:60], labels[:60]), epochs=150)
    model, likelihood = refine(*start, (x[:60], labels[:60]), validation=(x[60:], labels[60:]))
    new = torch.randn(500, 8)
    assert start[1](start[0](new)).probs.amax(-1).mean() > 0.75
    assert likelihood(model(new)).probs.amax(-1).mean() < 0.5


def test_the_variance_grows_in_a_gap():
    x = torch.cat([-1 - 2 * torch.rand(100, 1), 1 + 2 * torch.rand(100, 1)])[torch.randperm(200)]
    y, gap = (3 * x[:, 0]).sin() + 0.1 * torch.randn(200), torch.linspace(-1, 1, 50)
    start = trained(DEKL(MLPEnsemble(1)), GaussianLikelihood(), (x[:160], y[:160]), epochs=100)
    model, likelihood = refine(*start, (x[:160], y[:160]), validation=(x[160:], y[160:]))
    assert coverage(likelihood(model(gap)), (3 * gap).sin()) > 0.85
    assert model(gap).stddev.max() > 0.7 * y.std()
    assert likelihood(model(x)).stddev.mean() < 0.14


def test_a_head_follows_the_units_of_its_data():
    x, y = regression_data(100)
    scale = torch.tensor([1e4, 1, 1e-4])
    plain, plain_noise = refine(head(3).double(), GaussianLikelihood(), (x, y))
    scaled, scaled_noise = refine(head(3).double(), GaussianLikelihood(), (x * scale + 7, 1e-5 * y + 3))
    assert_close(1e5 * (scaled(x * scale + 7).mean - 3), plain(x).mean, rtol=0, atol=1e-3)
    assert_close(1e10 * scaled_noise.noise, plain_noise.noise, rtol=1e-2, atol=0)


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        (BernoulliLikelihood(), None),
        (CategoricalLikelihood(2), 2),
        (likelihoods.SoftmaxLikelihood(num_features=3, num_classes=2), 3),
    ],
)
def test_a_head_finds_the_true_risk(likelihood, outputs):
    x = torch.randn(3000, 2)
    risk = (2 * x[:, 0] + x[:, 1].square() - 3).sigmoid()
    model, likelihood = refine(head(2, num_outputs=outputs), likelihood, (x[:2000], risk[:2000].bernoulli()))
    found = likelihood(model(x[2000:])).probs.view(1000, -1)[:, -1]
    assert (found - risk[2000:]).abs().mean() < 0.035


def test_a_head_finds_the_mean_and_the_dispersion_of_counts():
    x = torch.randn(1500, 2)
    log_mean = 6 + x[:, 0].sin()
    y = torch.distributions.NegativeBinomial(5.0, logits=log_mean - torch.tensor(5.0).log()).sample()
    model, likelihood = refine(head(2), CountLikelihood(), (x, y))
    assert (model(x).mean - log_mean).abs().mean() < 0.06
    assert likelihood.dispersion.item() == pytest.approx(0.2, rel=0.3)


@pytest.mark.parametrize("num_rows", [1, 2, 5])
@pytest.mark.parametrize(
    "kind", [GaussianLikelihood, BernoulliLikelihood, CountLikelihood, likelihoods.PoissonLikelihood]
)
@pytest.mark.usefixtures("few_features")
def test_a_few_equal_targets_give_finite_predictions(kind, num_rows):
    model, likelihood = refine(head(2), kind(), (torch.randn(num_rows, 2), torch.ones(num_rows)))
    prediction = likelihood(model(torch.randn(4, 2)))
    assert prediction.mean.isfinite().all()
    assert (prediction.variance > 0).all()


class Recurrent(nn.Module):
    out_features = 4

    def __init__(self):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(5, 4), nn.GRU(4, 4, batch_first=True)

    def forward(self, x):
        return self.gru(self.embedding(x["tokens"]))[0].mean(1)


def test_a_recurrent_network_on_batches_of_any_length():
    tokens = [torch.randint(5, (60, length)) for length in (3, 4, 5, 6)]
    batches = DataLoader([({"tokens": part}, part.float().mean(1) - 2) for part in tokens], batch_size=None)
    model, _ = refine(DEKL(Recurrent()), GaussianLikelihood(), batches)
    new = torch.randint(5, (30, 4))
    assert (model({"tokens": new}).mean - (new.float().mean(1) - 2)).abs().mean() < 0.2


def convolutions():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 5)]
    return DEKL(Ensemble([nn.Sequential(*layers)], features_per_learner=5, input_shape=(1, 4, 4)), num_outputs=5)


def test_a_convolutional_classifier_gains():
    x = torch.randn(900, 16)
    labels = x[:, :5].argmax(-1)
    start = trained(convolutions(), CategoricalLikelihood(5), (x[:400], labels[:400]), epochs=3)
    model, likelihood = refine(*start, (x[:400], labels[:400]), validation=(x[400:600], labels[400:600]))
    before, after = (-each(own(x[600:])).log_prob(labels[600:]).mean() for own, each in (start, (model, likelihood)))
    assert after < 0.9 * before


@pytest.mark.usefixtures("few_features", "rough_fits")
def test_rows_stream_through_a_file_in_bounded_memory():
    x, y = data(16_000)
    model = DEKL(MLPEnsemble(3, (4,)))
    whole, _ = refine(model, GaussianLikelihood(), (x, y))
    with LargestTensor() as largest:
        streamed, _ = refine(model, GaussianLikelihood(), DataLoader(TensorDataset(x, y), batch_size=500))
    assert largest.numel < len(x) * streamed.num_features / 2
    assert_close(streamed(x[:50]).mean, whole(x[:50]).mean, rtol=0, atol=0.01)


@pytest.mark.usefixtures("rough_fits")
def test_many_classes_hold_no_covariance_each():
    x = torch.randn(600, 70)
    with LargestTensor() as largest:
        model, _ = refine(head(70, num_outputs=200), CategoricalLikelihood(200), (x, torch.arange(600) % 200))
    assert largest.numel < 200 * model.num_features**2 / 5


@pytest.mark.usefixtures("few_features")
def test_the_result_conditions_samples_merges_and_serves_botorch():
    model, likelihood = refined_regression()
    far = torch.tensor([[6.0, 0, 0]])
    updated = model.condition(far.expand(50, -1), torch.full((50,), 2.0), noise=likelihood.noise)
    assert updated(far).mean.item() == pytest.approx(2, abs=0.05)
    assert_close(model.sample_functions(4000)(far).std(0), model(far).stddev, rtol=0.1, atol=0)
    assert_close(merge([model, model])(far).variance.float(), model(far).variance, rtol=1e-3, atol=0)
    points = torch.randn(4, 2, 3, requires_grad=True)
    posterior = DEKLSurrogate(model, likelihood).posterior(points)
    assert_close(posterior.mean.squeeze(-1), model(points).mean)
    assert torch.autograd.grad(posterior.variance.sum(), points)[0].abs().min() > 0


@pytest.mark.usefixtures("few_features", "rough_fits")
def test_a_state_dict_loads_into_another_refinement_of_the_same_architecture():
    (model, likelihood), x, file = refined_regression(), data(5)[0], io.BytesIO()
    torch.save([model.state_dict(), likelihood.state_dict()], file)
    other, _ = refine(DEKL(MLPEnsemble(3, (8,))), GaussianLikelihood(), data(2))
    stock = GaussianLikelihood()
    for module, saved in zip((other, stock), torch.load(io.BytesIO(file.getvalue())), strict=True):
        module.load_state_dict(saved)
    assert_close(stock(other(x)).covariance_matrix, likelihood(model(x)).covariance_matrix)
    assert_close(other(x).mean, copy.deepcopy(model)(x).mean)


@pytest.mark.parametrize("kind", saved_refinements.BUILDERS)
@pytest.mark.usefixtures("rough_fits")
def test_released_states_load_whatever_the_sizes_of_the_blocks(kind):
    file = gzip.decompress(Path(__file__).parents[1].joinpath("saved").joinpath("v2", "refinements.pt.gz").read_bytes())
    saved, model = torch.load(io.BytesIO(file), weights_only=True)[kind], saved_refinements.BUILDERS[kind]()
    other = copy.deepcopy(model)
    model.load_state_dict(saved["state"])
    other.load_state_dict(model.state_dict())
    for loaded in (model, other):
        assert_close(saved_refinements.predict(loaded), saved["predictions"])
        assert loaded.num_features == loaded.feature_network(saved_refinements.X).size(-1)


@pytest.mark.parametrize("kind", [*ONE_OUTPUT, "head"])
@pytest.mark.usefixtures("few_features", "rough_fits")
def test_a_state_loads_from_the_bare_model(kind):
    build, x = ONE_OUTPUT.get(kind, lambda *_: head(3)), data(5)[0]
    model, _ = refine(build(*(rows := data(40)), likelihood := GaussianLikelihood()), likelihood, rows)
    model = model.condition(*data(5), noise=0.1)
    loaded = load_refined(build(*data(2), GaussianLikelihood()), model.state_dict())
    assert_close((loaded(x).mean, loaded(x).variance), (model(x).mean, model(x).variance))


def test_a_released_state_loads_from_the_bare_model():
    file = gzip.decompress(Path(__file__).parents[1].joinpath("saved").joinpath("v2", "refinements.pt.gz").read_bytes())
    saved = torch.load(io.BytesIO(file), weights_only=True)["stock"]
    bare = DEKL(saved_refinements.mlp(), mean_module=gpytorch.means.ConstantMean()).double()
    assert_close(saved_refinements.predict(load_refined(bare, saved["state"])), saved["predictions"])
    with pytest.raises(ValueError, match="not the state dict of a refined model"):
        load_refined(bare, bare.state_dict())


@pytest.mark.usefixtures("few_features", "rough_fits")
def test_a_state_holds_the_network_once_and_says_which_parameters_were_refined():
    def refined(frozen_layer):
        model = DEKL(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), num_features=3)
        model.feature_network[frozen_layer].requires_grad_(False)
        return refine(model, GaussianLikelihood(), data(20))[0]

    model, other, x = refined(0), refined(2), data(5)[0]
    assert sum(name.endswith("feature_network.2.weight") for name in model.state_dict()) == 1
    other.load_state_dict(model.state_dict())
    assert_close(other(x).covariance_matrix, model(x).covariance_matrix)
    with pytest.raises(ValueError, match="both be heads"):
        other.load_state_dict(refine(head(3), GaussianLikelihood(), data(20))[0].state_dict())
    with pytest.raises(ValueError, match="another architecture"):
        other.load_state_dict(refined_regression()[0].state_dict())
    assert_close(other(x).covariance_matrix, model(x).covariance_matrix)


@pytest.mark.parametrize("kind", ["DEKL", "own call", "exact", "head"])
@pytest.mark.usefixtures("few_features", "rough_fits")
def test_the_result_exports(kind):
    rows, likelihood = data(), GaussianLikelihood()
    model, _ = refine(head(3) if kind == "head" else ONE_OUTPUT[kind](*rows, likelihood), likelihood, rows)
    module, x = model.to_module(), data(7)[0]
    if torch.__version__ >= "2.13":  # Older exporters may not follow it, but the module must still run.
        module = torch.export.export(module, (rows[0],), dynamic_shapes=[{0: torch.export.Dim("rows")}]).module()
    assert_close(module(x), (model(x).mean, model(x).variance), rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("few_features", "rough_fits")
def test_threads_and_inference_mode_predict_alike():
    (model, _), x = refined_regression(), data(50)[0]
    with ThreadPoolExecutor(4) as pool:
        means = list(pool.map(torch.inference_mode()(lambda _: model(x).mean), range(40)))
    assert_close(means, [model(x).mean] * 40)


@pytest.mark.parametrize(
    ("model", "likelihood", "error", "message"),
    [
        (torch.sin, GaussianLikelihood(), TypeError, "got builtin"),
        (nn.Linear(3, 2), GaussianLikelihood(), ValueError, "num_outputs=2"),
        (VariationalELBO(GaussianLikelihood(), head(3), 1), GaussianLikelihood(), TypeError, "got VariationalELBO"),
        (head(3), likelihoods.HadamardGaussianLikelihood(2), TypeError, "task indices"),
        (head(3, batch_shape=[2]), GaussianLikelihood(), ValueError, "merge"),
        (head(3), BernoulliLikelihood(), ValueError, "labels 0 and 1"),
        (head(4), GaussianLikelihood(), ValueError, "3 features"),
    ],
)
def test_bad_arguments_are_refused(model, likelihood, error, message):
    with pytest.raises(error, match=message):
        refine(model, likelihood, data())
