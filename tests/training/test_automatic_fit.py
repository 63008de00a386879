"""fit with no epochs: its held-out rows, its noise, and the units that a DEKL takes."""

import copy

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import likelihoods, means
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from helpers import Exact, state
from torch import nn
from torch.testing import assert_close
from torch.utils.data import (
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

from gpytorch_dekl import (
    DEKL,
    CountLikelihood,
    DEKLKernel,
    ExactLogEvidence,
    HeteroscedasticGaussianLikelihood,
    MixedFeatures,
    MLPEnsemble,
    fit,
    log_evidence,
    merge,
)
from gpytorch_dekl.botorch import DEKLSurrogate
from gpytorch_dekl.training import _epochs, _purity
from gpytorch_dekl.training._steps import Stepper


@pytest.fixture(autouse=True)
def _less_patience(monkeypatch):
    monkeypatch.setattr(_epochs, "_PATIENCE", _epochs._PATIENCE._replace(steps=40))


def rows(num_rows, width=3, dtype=torch.float32):
    x = torch.randn(num_rows, width, dtype=dtype)
    return x, x[:, 0].sin() + 0.5 * x[:, 1] + 0.3 * torch.randn(num_rows, dtype=dtype)


def after(num_epochs):
    return lambda history: len(history) == num_epochs


def coverage(prediction, y):
    return ((prediction.mean - y).abs() < 1.96 * prediction.stddev).float().mean(-1)


def network(**options):
    return MLPEnsemble(3, (8,), **options)


OBJECTIVES = {
    "ELBO": lambda x, y: VariationalELBO(GaussianLikelihood(), DEKL(MLPEnsemble(8)), len(y)),
    "batch": lambda x, y: VariationalELBO(
        GaussianLikelihood(batch_shape=[2]), DEKL(MLPEnsemble(8, batch_shape=[2])), len(y)
    ),
    "evidence": lambda x, y: ExactLogEvidence(GaussianLikelihood(), DEKL(MLPEnsemble(8))),
    "exact": lambda x, y: ExactMarginalLogLikelihood(
        noise := GaussianLikelihood(), Exact(x, y, noise, DEKLKernel(MLPEnsemble(8)))
    ),
}


@pytest.mark.parametrize("kind", OBJECTIVES)
def test_the_intervals_cover_new_rows_although_each_row_is_there_twice(kind):
    (x, y), test = rows(250, 8), rows(2000, 8)
    mll = OBJECTIVES[kind](x := x.repeat(2, 1), y := y.repeat(2))
    assert len(fit(mll, (x, y))) < 1000
    prediction = mll.likelihood(mll.model(test[0]))
    assert (coverage(prediction, test[1]) > 0.88).all()
    assert (prediction.stddev.mean(-1) < 0.55).all()
    assert kind != "exact" or torch.equal(mll.model.train_targets, y)


def by_target(rows):
    return default_collate(sorted(rows, key=lambda row: float(row[1])))


class Jittered(TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + 1e-3 * torch.rand(()), y


def on_disk(x, y, folder):
    np.save(folder / "x.npy", x.numpy())
    return np.load(folder / "x.npy", mmap_mode="r"), y.numpy()


SOURCES = {
    "tensors": lambda x, y, _: (x, y),
    "on disk": on_disk,
    "shuffled": lambda x, y, _: DataLoader(TensorDataset(x, y), 25, shuffle=True),
    "augmented": lambda x, y, _: DataLoader(Jittered(x, y), 25, shuffle=True),
    "replacement": lambda x, y, _: DataLoader(TensorDataset(x, y), 25, sampler=RandomSampler(y, replacement=True)),
    "subset": lambda x, y, _: DataLoader(
        TensorDataset(torch.cat([x, x + 500]), y.repeat(2)), 25, sampler=SubsetRandomSampler(torch.arange(100))
    ),
    "sorted batches": lambda x, y, _: DataLoader(TensorDataset(x, y), 25, shuffle=True, collate_fn=by_target),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_fifth_of_the_rows_is_validated_and_never_trained_on(kind, tmp_path):
    seen, is_started = {True: set(), False: set()}, []

    class Noting(nn.Module):
        def forward(self, x):
            if is_started:
                seen[self.training].update(x[:, 0].round().tolist())
            return x / 100

    def callback(history):
        is_started.append(True)
        if len(history) == 14:
            is_started.clear()
            return True

    model = DEKL(nn.Sequential(Noting(), nn.Linear(1, 2)), num_features=2)
    data = SOURCES[kind](torch.arange(100.0)[:, None], torch.randn(100), tmp_path)
    with pytest.warns(UserWarning, match="column 0 of x"):  # The network does its own scaling.
        fit(VariationalELBO(GaussianLikelihood(), model, 100), data, callback=callback)
    assert seen[True].isdisjoint(seen[False])
    assert seen[True] | seen[False] == set(range(100))
    assert len(seen[False]) == 21


MODELS = {
    "plain": lambda: (DEKL(network()), GaussianLikelihood()),
    "own layers": lambda: (DEKL(nn.Sequential(nn.Linear(3, 4), nn.Tanh()), num_features=4), GaussianLikelihood()),
    "constant mean": lambda: (DEKL(network(), mean_module=means.ConstantMean()), GaussianLikelihood()),
    "linear mean": lambda: (DEKL(network(), mean_module=means.LinearMean(3)), GaussianLikelihood()),
    "Student": lambda: (DEKL(network()), likelihoods.StudentTLikelihood()),
    "batch": lambda: (DEKL(network(batch_shape=[2])), GaussianLikelihood(batch_shape=[2])),
    "heteroscedastic": lambda: (DEKL(network(), num_outputs=2), HeteroscedasticGaussianLikelihood()),
}


@pytest.mark.parametrize("kind", MODELS)
def test_other_units_give_the_same_fit_and_a_state_that_loads(kind):
    (x, y), x_scale, y_scale = (
        rows(60, dtype=torch.float64),
        10 ** (4 * torch.randn(3).double()),
        10 ** (4 * torch.randn(()).double()),
    )
    first = nn.ModuleList(MODELS[kind]()).double()
    second, loaded = copy.deepcopy(first), nn.ModuleList(MODELS[kind]()).double().eval()
    other_x, other_y = (x + 30) * x_scale, (y - 20) * y_scale
    for (model, likelihood), data in ((first, (x, y)), (second, (other_x, other_y))):
        fit(VariationalELBO(likelihood, model, 60), data, callback=after(10))
    loaded.load_state_dict(second.state_dict())
    for model, likelihood in (second, loaded):
        expected = first[1].log_marginal(y, first[0](x)) - y_scale.log()
        assert_close(likelihood.log_marginal(other_y, model(other_x)), expected, rtol=0, atol=1e-4)
    loaded.load_state_dict((fresh := nn.ModuleList(MODELS[kind]()).double()).state_dict())
    assert_close(loaded[0](x).mean, fresh[0](x).mean)


def test_outputs_in_different_units_serve_every_use_of_a_model():
    (x, y), scale = rows(200, dtype=torch.float64), torch.tensor([1e3, 1e-2]).double()
    x, y = 100 * x + 500, (torch.stack([y, -y], dim=-1) + 7) * scale
    model, likelihood = DEKL(network(), num_outputs=2).double(), likelihoods.MultitaskGaussianLikelihood(2).double()
    fit(VariationalELBO(likelihood, model, 200), (x, y))
    noise, latent = likelihood.noise + likelihood.task_noises, model(x)
    assert_close(noise.sqrt() / scale, torch.full_like(scale, 0.35), rtol=0.35, atol=0)
    merged, fresh = merge([model, model]), merge([DEKL(network(), num_outputs=2).double()] * 2)
    fresh.load_state_dict(merged.state_dict())
    posterior = DEKLSurrogate(model, likelihood).posterior(x)
    for other in (merged(x), fresh(x), posterior):
        assert_close((other.mean, other.variance), (latent.mean, latent.variance))
    assert_close(model.to_module()(x), (latent.mean, latent.variance))
    draws = model.sample_functions(2000)(x)
    assert ((draws.mean(0) - latent.mean) / latent.stddev).abs().max() < 0.2
    assert_close(draws.std(0), latent.stddev, rtol=0.1, atol=0)
    exact = model.condition(x, y, noise=noise[None], from_prior=True)
    assert ((exact(x).mean - latent.mean) / scale).std() < 0.1
    assert_close(log_evidence(model, (x, y), noise=noise[None]), likelihood(model(x, prior=True)).log_prob(y))


def test_large_counts_start_at_their_level():
    x = torch.randn(200, 3)
    model = DEKL(network())
    fit(
        VariationalELBO(CountLikelihood(dispersion=None), model, 200),
        (x, torch.poisson((9 + 0.3 * x[:, 0]).exp())),
        callback=after(60),
    )
    assert (model(x).mean - 9 - 0.3 * x[:, 0]).abs().mean() < 0.1


def test_codes_frozen_trunks_and_trained_models_keep_their_inputs():
    x, y = rows(60)
    x[:, 2] = torch.arange(60) % 3
    mixed = MixedFeatures(3, num_levels={2: 3})
    trained = DEKL(network())
    fit(VariationalELBO(GaussianLikelihood(), trained, 60), (x, y), epochs=5, lr=0.01)
    coded = DEKL(nn.Sequential(mixed, nn.Linear(mixed.out_features, 2)), num_features=2)
    for model, columns in (
        (coded, [2]),
        (DEKL(nn.Linear(3, 2).requires_grad_(False)), [0, 1, 2]),
        (trained, [0, 1, 2]),
    ):
        fit(VariationalELBO(GaussianLikelihood(), model, 60), (x, y), callback=after(1))
        model.feature_network.register_forward_pre_hook(
            lambda _, given, own=columns: assert_close(given[0][:, own], x[:, own])
        )
        model(x)


def test_known_noise_follows_its_rows():
    (x, y), noise = rows(100), 0.05 + 0.1 * torch.rand(100)
    likelihood = likelihoods.FixedNoiseGaussianLikelihood(noise)
    model = Exact(x, y, likelihood, DEKLKernel(network()))
    fit(ExactMarginalLogLikelihood(likelihood, model), (x, y), callback=after(30))
    assert torch.equal(likelihood.noise, noise)
    assert (model(x + 0.01).mean - y).std() < 0.5


@pytest.mark.parametrize("kind", ["tensors", "shuffled"])
def test_a_run_resumes_exactly_and_a_callback_sees_a_plain_likelihood(kind, tmp_path):
    x, y = rows(100)
    data, saved = SOURCES[kind](50 * x, 1e3 * y, tmp_path), GaussianLikelihood()

    def run(seed, num_epochs, checkpoint):
        def callback(history):
            saved.load_state_dict(mll.likelihood.state_dict())
            assert_close(saved.noise, mll.likelihood.noise)
            return len(history) == num_epochs

        torch.manual_seed(seed)
        mll = VariationalELBO(GaussianLikelihood(), DEKL(network()), 100)
        fit(mll, data, batch_size=25, callback=callback, checkpoint=checkpoint)
        return state(mll)

    run(0, 3, tmp_path / "run.pt")
    assert_close(run(1, 8, tmp_path / "run.pt"), run(0, 8, None), rtol=0, atol=0)


def test_a_checkpoint_of_a_fixed_schedule_resumes_on_that(tmp_path):
    first, data = VariationalELBO(GaussianLikelihood(), DEKL(network()), 60), rows(60)
    second, resumed = copy.deepcopy(first), copy.deepcopy(first)
    fit(first, data, epochs=2, checkpoint=tmp_path / "run.pt")
    fit(resumed, data, callback=after(4), checkpoint=tmp_path / "run.pt")
    fit(second, data, epochs=4)
    assert_close(state(resumed), state(second), rtol=0, atol=0)


def test_the_step_stays_pure_from_epoch_to_epoch(monkeypatch):
    found, step = [], Stepper.step

    def noting(stepper, *arguments):
        loss = step(stepper, *arguments)
        found.append(_purity.constants(mll, stepper))
        return loss

    monkeypatch.setattr(Stepper, "step", noting)
    mll = VariationalELBO(GaussianLikelihood(), DEKL(network()), 60)
    fit(mll, rows(60), callback=after(3))
    assert found[0] is not None
    assert found[0] == found[2]


def test_one_distinct_row_is_refused_with_advice_that_works():
    mll, data = VariationalELBO(GaussianLikelihood(), DEKL(network()), 1), rows(1)
    with pytest.raises(ValueError, match="Pass epochs="):
        fit(mll, data)
    assert len(fit(mll, data, epochs=1)) == 1


def test_missing_targets_are_left_out_of_the_noise():
    x = 2 * torch.rand(300, 3) - 1
    y = x[:, 0] + 0.3 * torch.randn(300)
    y[::3] = torch.nan
    likelihood = GaussianLikelihood()
    with gpytorch.settings.observation_nan_policy("fill"):
        fit(VariationalELBO(likelihood, DEKL(network()), 300), (x, 100 * y), callback=after(60))
    assert 25 < likelihood.noise.sqrt() < 50
