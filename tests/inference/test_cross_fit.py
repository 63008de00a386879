"""cross_fit, against known truths."""

import copy

import numpy as np
import pytest
import torch
from gpytorch import likelihoods
from gpytorch.means import LinearMean
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_dekl import (
    DEKL,
    CategoricalLikelihood,
    CountLikelihood,
    HeteroscedasticGaussianLikelihood,
    MixedFeatures,
    MLPEnsemble,
    cross_fit,
)


def members(width=2, **options):
    return DEKL(MLPEnsemble(width, (16,), num_learners=2, features_per_learner=3, batch_shape=[4]), **options)


def points(num_rows):
    x = 4 * torch.rand(num_rows, 2) - 2
    return x, x[:, 0].sin() + 0.3 * x[:, 1].abs()


@torch.no_grad()
def z_scores(model, likelihood, x, y):
    prediction = likelihood(model(x))
    return (y - prediction.mean) / prediction.stddev


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_raw_units_give_a_calibrated_model_that_knows_distance(dtype):
    x, f = (part.to(dtype) for part in points(1300))
    x, y = x * x.new_tensor([100, 0.01]) + 5, 3e4 + 500 * (f + 0.1 * torch.randn_like(f))
    given, given_likelihood = members().to(dtype), likelihoods.GaussianLikelihood()
    before = copy.deepcopy([given.state_dict(), given_likelihood.state_dict()])
    model, likelihood = cross_fit(given, given_likelihood, (x[:300], y[:300]), num_steps=100)
    assert_close([given.state_dict(), given_likelihood.state_dict()], before, rtol=0, atol=0)
    assert type(model) is DEKL
    assert (model(x[300:]).mean - y[300:]).std() < 57
    assert z_scores(model, likelihood, x[300:], y[300:]).std().item() == pytest.approx(1, abs=0.12)
    assert model(x.new_tensor([[1500, 5]])).stddev > 10 * model(x).stddev.median()

    updated = model.condition(x[300:], y[300:], noise=likelihood.noise)
    assert (updated(x).variance < model(x).variance).all()
    assert_close(model.to_module()(x[:5])[0], model(x[:5]).mean)
    fresh, _ = cross_fit(members().to(dtype), given_likelihood, (x[:9], y[:9]), num_steps=1)
    fresh.load_state_dict(model.state_dict())
    assert_close(fresh(x[:5]).variance, model(x[:5]).variance)


def test_the_noise_follows_the_inputs():
    x, f = points(1600)
    stddev = torch.where(x[:, 1] < 0, 5.0, 40.0)
    y = 100 * f + stddev * torch.randn(1600)
    model, likelihood = cross_fit(
        members(num_outputs=2), HeteroscedasticGaussianLikelihood(), (x[:600], y[:600]), num_steps=200
    )
    noise = likelihood.expected_noise(model(torch.tensor([[0, -1.0], [0, 1]]))).sqrt()
    assert noise.tolist() == pytest.approx([5, 40], rel=0.35)
    assert z_scores(model, likelihood, x[600:], y[600:]).std().item() == pytest.approx(1, abs=0.12)


def test_several_targets_from_a_loader():
    x, f = points(800)
    y = torch.stack([f, -50 * x[:, 1]], dim=-1) + torch.randn(800, 2) * torch.tensor([0.1, 20])
    loader = DataLoader(TensorDataset(x[:300], y[:300]), batch_size=64, shuffle=True)
    fitted = cross_fit(members(num_outputs=2), likelihoods.MultitaskGaussianLikelihood(2), loader, num_steps=60)
    assert z_scores(*fitted, x[300:], y[300:]).std(0).tolist() == pytest.approx([1, 1], abs=0.15)


@pytest.mark.parametrize("num_classes", [None, 3])
def test_labels_get_their_true_chances(num_classes):
    x, f = points(1000)
    truth = torch.stack([3 * f - 3, 0 * f, x[:, 1] - 1][: num_classes or 2], dim=-1).softmax(-1)
    labels = torch.multinomial(truth, 1)[:, 0]
    likelihood = CategoricalLikelihood(3) if num_classes else likelihoods.BernoulliLikelihood()
    model, likelihood = cross_fit(members(num_outputs=num_classes), likelihood, (x, labels.float()), num_steps=100)
    assert (likelihood(model(x)).probs - (truth if num_classes else truth[:, 1])).abs().mean() < 0.045
    assert model(torch.tensor([[-9.0, 9]])).variance.mean() > 10 * model(x).variance.mean()


def test_counts_get_their_rate_and_dispersion():
    x, f = points(600)
    rate = 300 * f.exp()
    counts = torch.poisson(rate * torch.distributions.Gamma(5.0, 5.0).sample((600,)))
    model, likelihood = cross_fit(members(), CountLikelihood(), (x, counts), num_steps=100)
    assert (likelihood(model(x)).mean / rate).log().abs().mean() < 0.08
    assert likelihood.dispersion.item() == pytest.approx(0.2, rel=0.25)


class Reader(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.words, self.out_features = nn.EmbeddingBag(20, 4), width
        self.layers = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.SiLU(), nn.Linear(16, width))

    def forward(self, x):
        return self.layers(torch.cat([self.words(x["words"]), x["size"][:, None]], dim=-1))


def test_a_sequence_of_unlike_networks_on_dicts():
    x = {"words": torch.randint(20, (900, 1)), "size": torch.randn(900)}
    y = torch.randn(20)[x["words"][:, 0]] + x["size"] + 0.2 * torch.randn(900)
    train, test = ({name: part[rows] for name, part in x.items()} for rows in (slice(500), slice(500, None)))
    models = [DEKL(Reader(width)) for width in (1, 3, 6)]
    model, likelihood = cross_fit(models, likelihoods.GaussianLikelihood(), (train, y[:500]), num_steps=150)
    assert (model(test).mean - y[500:]).std() < 0.27
    assert z_scores(model, likelihood, test, y[500:]).std().item() == pytest.approx(1, abs=0.25)


def test_codes_missing_values_and_groups():
    subject = torch.arange(400) // 8
    traits = torch.randn(1050, 3)[torch.cat([subject, 50 + torch.arange(1000)])]
    x = torch.cat([traits[:, :2], torch.randint(3, (1400, 1)), torch.randn(1400, 1)], dim=-1)
    y = traits[:, 0] + traits[:, 2] + x[:, 2]
    x[::9, 3] = torch.nan
    mixed = MixedFeatures(4, {2: 3}, batch_shape=[6])
    models = DEKL(
        nn.Sequential(mixed, MLPEnsemble(mixed.out_features, (16,), batch_shape=[6])), num_features=5, batch_shape=[6]
    )
    names = np.array([f"s{number}" for number in subject])
    fitted = cross_fit(
        models, likelihoods.GaussianLikelihood(), (x[:400].numpy(), y[:400].numpy()), groups=names, num_steps=100
    )
    assert z_scores(*fitted, x[400:], y[400:]).std().item() == pytest.approx(1, abs=0.25)


def test_a_call_repeats_and_shows_progress(capsys):
    given, data, state = members(), points(40), torch.get_rng_state()
    first, second = (
        cross_fit(given, likelihoods.GaussianLikelihood(), data, num_steps=3, progress=True)[0] for _ in "12"
    )
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"models": DEKL(MLPEnsemble(2))}, "2 or more members"),
        (lambda: {"models": members(mean_module=LinearMean(2))}, "zero or constant mean"),
        (lambda: {"likelihood": likelihoods.HadamardGaussianLikelihood(2)}, "task indices"),
        (lambda: {"likelihood": likelihoods.GaussianLikelihood(batch_shape=[4])}, "no batch_shape"),
        (lambda: {"likelihood": CategoricalLikelihood(3)}, "takes num_outputs=3"),
        (lambda: {"groups": [0] * 20}, "2 or more distinct rows or groups"),
        (lambda: {"groups": ["a", None] * 10}, "no label at row 1"),
        (lambda: {"groups": [0, 1]}, "one label per row"),
        (lambda: {"data": (torch.rand(20, 2), torch.full((20,), torch.nan))}, "(?i)nan"),
    ],
)
def test_bad_input_is_refused(change, message):
    arguments = {"models": members(), "likelihood": likelihoods.GaussianLikelihood(), "data": points(20)}
    with pytest.raises((TypeError, ValueError), match=message):
        cross_fit(**arguments | change())


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_members_may_keep_a_computed_weight():
    x, layers = torch.randn(40, 3), [torch.nn.utils.weight_norm(torch.nn.Linear(3, 4)) for _ in range(2)]
    model, _ = cross_fit([DEKL(layer) for layer in layers], likelihoods.GaussianLikelihood(), (x, x[:, 0]), num_steps=5)
    assert (model(x).mean - x[:, 0]).abs().max() < 0.1
