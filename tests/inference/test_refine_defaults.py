"""refine with no options is honest, and gives the same result for the same data."""

import copy

import gpytorch
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from helpers import Exact, Variational
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, RandomSampler, TensorDataset, WeightedRandomSampler

from gpytorch_dekl import (
    DEKL,
    CategoricalLikelihood,
    CountLikelihood,
    DEKLKernel,
    MLPEnsemble,
    cross_fit,
    fit,
    refine,
)
from gpytorch_dekl.inference import _features
from gpytorch_dekl.training import FitRecord


def rows(num_rows, width=6):
    x = torch.randn(num_rows, width)
    return x, x[:, 0].sin() + 0.5 * x[:, 1] + 0.3 * torch.randn(num_rows)


def trained(model, likelihood, data, epochs=300):
    is_exact = isinstance(model, gpytorch.models.ExactGP)
    mll = (
        ExactMarginalLogLikelihood(likelihood, model) if is_exact else VariationalELBO(likelihood, model, len(data[1]))
    )
    fit(mll, data, epochs=epochs, lr=0.03)
    return model, likelihood


def head(width, **options):
    return DEKL(nn.Identity(), num_features=width, **options)


@torch.no_grad()
def moments(pair, x):
    prediction = pair[1](pair[0](x))
    return prediction.mean, prediction.stddev


def coverage(pair, x, y):
    mean, stddev = moments(pair, x)
    return ((mean - y).abs() < 1.96 * stddev).float().mean()


def test_an_overfitted_network_is_no_surer_than_the_evidence_even_as_a_frozen_trunk():
    data, test = rows(100), rows(2000)
    model, likelihood = trained(DEKL(MLPEnsemble(6)), GaussianLikelihood(), data)
    assert coverage((model, likelihood), *test) < 0.6
    refined = refine(model, likelihood, data)
    assert 0.88 < coverage(refined, *test) < 0.995
    assert_close(moments(refine(model.requires_grad_(False), likelihood, data), test[0]), moments(refined, test[0]))
    assert coverage(refine(DEKL(model.feature_network), likelihood, data), *test) > 0.88


@pytest.mark.parametrize("kind", ["labels", "counts"])
def test_overfitted_labels_and_counts_score_nearly_as_the_truth_does(kind):
    x = torch.randn(2100, 6)
    if kind == "labels":
        truth, likelihood = torch.distributions.Categorical(logits=x[:, :2]), CategoricalLikelihood(2)
    else:
        truth, likelihood = torch.distributions.Poisson((1 + 0.5 * x[:, 0]).exp()), CountLikelihood()
    y, model = truth.sample(), DEKL(MLPEnsemble(6), num_outputs=2 if kind == "labels" else None)
    start, best = trained(model, likelihood, (x[:100], y[:100])), truth.log_prob(y)[100:].mean()
    before, after = (
        each(own(x[100:])).log_prob(y[100:]).mean() for own, each in (start, refine(*start, (x[:100], y[:100])))
    )
    assert before < best - 0.4
    assert after > best - 0.3


def test_the_rows_that_fit_held_out_serve_as_validation_until_training_goes_on():
    (x, y), model, likelihood = rows(100), DEKL(MLPEnsemble(6, (8,))), GaussianLikelihood()
    mll = VariationalELBO(likelihood, model, 100)
    fit(mll, (x, y), callback=lambda history: len(history) == 30)
    assert FitRecord.of(model).split.is_held_out.sum() == 21
    loaded = DEKL(MLPEnsemble(6, (8,)))
    loaded.load_state_dict(model.state_dict())
    assert not torch.allclose(*(refine(each, likelihood, (x, y))[1].noise for each in (model, loaded)), rtol=0.01)
    by_hand = copy.deepcopy(model)
    next(by_hand.feature_network.parameters()).data.add_(0.01)
    assert FitRecord.of(by_hand).split is None
    fit(mll, (x, y), epochs=1)
    fit(mll, (x, y), callback=lambda _: True)
    assert FitRecord.of(model).split is None


REPEATS = {
    "copies": lambda x, y: tuple(torch.cat([part, part[torch.arange(200) % 37]]) for part in (x, y)),
    "long epoch": lambda x, y: DataLoader(TensorDataset(x, y), 30, sampler=RandomSampler(y, num_samples=500)),
    "balanced": lambda x, y: DataLoader(TensorDataset(x, y), 30, sampler=WeightedRandomSampler(0.1 + y, 50)),
    "dropped": lambda x, y: DataLoader(TensorDataset(x, y), 30, shuffle=True, drop_last=True),
}


@pytest.mark.parametrize("kind", REPEATS)
@pytest.mark.parametrize("likelihood", [GaussianLikelihood(), BernoulliLikelihood()])
def test_repeats_are_not_more_data(kind, likelihood):
    x, y = rows(80, 3)
    data, new = (x.double(), (y > 0.5).double()), torch.randn(20, 3).double()
    once, repeated = (refine(head(3).double(), likelihood, each) for each in (data, REPEATS[kind](*data)))
    assert_close(moments(repeated, new), moments(once, new), rtol=1e-3, atol=1e-4)


def test_the_cells_of_a_grid_are_more_data():
    x = torch.randint(2, (2000, 2)).float()
    risk = 0.1 + 0.6 * x[:, 0]
    assert (moments(refine(head(2), BernoulliLikelihood(), (x, risk.bernoulli())), x)[0] - risk).abs().max() < 0.1


class Physics(gpytorch.means.Mean):
    def forward(self, x):
        return 3 * x[..., 0] ** 2


def own_model():
    model = Variational(DEKLKernel(MLPEnsemble(1, (8,))), 5)
    model.mean_module = Physics()
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda *_: DEKL(MLPEnsemble(1, (8,)), mean_module=Physics()),
        lambda *_: own_model(),
        lambda *data: Exact(*data, DEKLKernel(MLPEnsemble(1, (8,))), Physics()),
    ],
)
def test_a_known_mean_is_kept_whole(build):
    x, far, likelihood = 2 * torch.rand(80, 1) - 1, torch.tensor([[-10.0], [10.0]]), GaussianLikelihood()
    data = x, Physics()(x) + 0.1 * torch.randn(80)
    model, _ = refine(*trained(build(*data, likelihood), likelihood, data, epochs=30), data)
    assert_close(model(far).mean, Physics()(far), rtol=0.02, atol=0)
    assert_close(model.to_module()(far)[0], model(far).mean)


def by_refine(likelihood, outputs, data):
    return refine(*trained(DEKL(MLPEnsemble(2, (8,)), num_outputs=outputs), likelihood, data, epochs=30), data)


def by_cross_fit(likelihood, outputs, data):
    return cross_fit(DEKL(MLPEnsemble(2, (8,), batch_shape=[3]), num_outputs=outputs), likelihood, data, num_steps=60)


@pytest.mark.parametrize("method", [by_refine, by_cross_fit])
@pytest.mark.parametrize(("likelihood", "outputs"), [(CategoricalLikelihood(2), 2), (BernoulliLikelihood(), None)])
def test_a_classifier_falls_back_on_the_base_rate_only_in_columns_that_matter(method, likelihood, outputs):
    x = torch.randn(400, 2)
    labels = (x[:, 0] + 0.2 * torch.randn(400) > 0.7).long()
    model, likelihood = method(likelihood, outputs, (x, labels))
    points = torch.tensor([[40.0, 0], [-1e5, 0], [2, 0], [2, 6]])
    risk = likelihood(model(points)).probs.view(4, -1)[:, -1]
    assert_close(risk[:2], labels.float().mean().expand(2), rtol=0, atol=0.05)
    assert risk[2:].min() > 0.8


@pytest.mark.parametrize("width", [70, 150])
def test_a_wide_head_is_the_same_in_any_units(width, monkeypatch):
    monkeypatch.setattr(_features, "_MAX_HEAD_FEATURES", 100)
    (x, y), scale = (part.double() for part in rows(120, width)), 10 ** (2 * torch.randn(width).double())
    plain, scaled = (
        refine(head(width).double(), GaussianLikelihood(), (each[:100], y[:100])) for each in (x, (x + 5) * scale)
    )
    assert_close(moments(scaled, (x + 5) * scale), moments(plain, x), rtol=0, atol=1e-3)


def test_botorchs_transforms_are_honoured():
    x, y = (part.double() for part in rows(300, 3))
    x, y = 350 + 10 * x, 1000 + 50 * y
    model = SingleTaskGP(
        x[:100], y[:100, None], covar_module=DEKLKernel(MLPEnsemble(3, (8,))), input_transform=Normalize(3)
    )
    refined, _ = refine(model, model.likelihood, (x[:100], y[:100]))
    assert_close(refined.mean_module.function(x)[0], model.posterior(x).mean[:, 0])
    assert (refined(x[100:]).mean - y[100:]).std() < 22


def test_a_handful_of_new_rows_leaves_a_trained_model_as_it_is():
    model, likelihood = trained(DEKL(MLPEnsemble(6, (8,))), GaussianLikelihood(), rows(100), epochs=20)
    few, new = rows(5), rows(20)[0]
    model = model.condition(*few, noise=likelihood.noise, from_prior=True)
    refined = refine(model, likelihood, few)
    assert_close(moments(refined, new), moments((model, likelihood), new))
    assert set(refined[0].parameters()).isdisjoint(model.parameters())


def test_a_second_refinement_is_refused():
    model, likelihood = refine(head(6), GaussianLikelihood(), rows(40))
    with pytest.raises(ValueError, match="refined already"):
        refine(model.condition(*rows(5), noise=likelihood.noise), likelihood, rows(40))


def test_trials_of_a_rare_event_that_came_out_alike_are_no_copies():
    x, labels = torch.randn(60, 20).repeat(15, 1), (torch.rand(900) < 0.03).float()
    risk, _ = moments(refine(head(20), BernoulliLikelihood(), (x, labels)), x)
    assert risk.mean().item() == pytest.approx(labels.mean().item(), rel=0.3)


@pytest.mark.parametrize("seed", range(3))
def test_beyond_the_data_the_intervals_allow_for_a_network_that_runs_straight_on(seed):
    torch.manual_seed(seed)
    x = torch.cat([4 * torch.rand(300, 1) - 2, 2 + 2 * torch.rand(300, 1)])
    y = (2 * x[:, 0]).sin() + 0.1 * torch.randn(600)
    model, likelihood = DEKL(MLPEnsemble(1)), GaussianLikelihood()
    fit(VariationalELBO(likelihood, model, 300), (x[:300], y[:300]), callback=lambda history: len(history) == 100)
    model, likelihood = refine(model, likelihood, (x[:300], y[:300]))
    prediction = likelihood(model(x[300:]))
    # It is one extrapolation, whose errors all go one way. An exact GP's reach about 1.7 of its deviations.
    assert 0.5 < ((prediction.mean - y[300:]) / prediction.stddev).square().mean().sqrt() < 2
