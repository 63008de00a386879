"""Rows are known by their places, and none that a model has trained on counts as held out."""

import copy

import numpy as np
import pytest
import torch
from gpytorch.constraints import Interval
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from gpytorch.variational import (
    MeanFieldVariationalDistribution,
    NaturalVariationalDistribution,
    TrilNaturalVariationalDistribution,
)
from helpers import scramble, sliding_windows
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler, default_collate

from gpytorch_dekl import (
    DEKL,
    CategoricalLikelihood,
    LowRankVariationalDistribution,
    MLPEnsemble,
    cross_fit,
    fit,
    load_refined,
    merge,
    parameter_groups,
    refine,
)
from gpytorch_dekl.inference import _refine
from gpytorch_dekl.training import FitRecord, _epochs
from gpytorch_dekl.variational import widen


@pytest.fixture(autouse=True)
def _less_patience(monkeypatch):
    monkeypatch.setattr(_epochs, "_PATIENCE", _epochs._PATIENCE._replace(steps=60))


def rows(num_rows, width=3):
    x = torch.randn(num_rows, width)
    return x, x[:, 0].sin() + 0.5 * x[:, 1] + 0.3 * torch.randn(num_rows)


def fitted(data, num_rows, width=3, pair=None, **options):
    model, likelihood = pair or (DEKL(MLPEnsemble(width, (16,))), GaussianLikelihood())
    fit(VariationalELBO(likelihood, model, num_rows), data, **options)
    return model, likelihood


def briefly(history):
    return len(history) == 2


def held_out(pair):
    return FitRecord.of(pair[0]).split.is_held_out


@torch.no_grad()
def errors_and_deviations(pair, x, y):
    prediction = pair[1](pair[0](x))
    return prediction.mean - torch.as_tensor(y), prediction.stddev


def coverage(pair, x, y):
    errors, stddev = errors_and_deviations(pair, x, y)
    return (errors.abs() < 1.96 * stddev).float().mean().item()


class Jittered(TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + 0.01 * torch.randn_like(x), y


def in_reverse(batch):
    return default_collate(batch[::-1])


LOADERS = {
    "augmented": lambda x, y: DataLoader(Jittered(x, y), 16, shuffle=True),
    "reordered": lambda x, y: DataLoader(Jittered(x, y), 16, shuffle=True, collate_fn=in_reverse),
    "own batches": lambda x, y: DataLoader(Jittered(x, y), batch_sampler=torch.randperm(60).view(-1, 12).tolist()),
    "balanced": lambda x, y: DataLoader(Jittered(x, y), 16, sampler=WeightedRandomSampler(y.exp(), 60)),
}


@pytest.fixture
def calibrated_on(monkeypatch):
    """A list that gains the sorted targets of each refinement's held-out rows."""
    found, infer = [], _refine.infer

    def noting(tables, is_held_out, *arguments, **options):
        found.append(tables.y[is_held_out, 0].sort().values)
        return infer(tables, is_held_out, *arguments, **options)

    monkeypatch.setattr(_refine, "infer", noting)
    return found


@pytest.mark.parametrize("groups", [None, torch.arange(60) % 15])
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.usefixtures("few_features", "rough_fits")
def test_every_loader_holds_out_the_rows_that_tensors_do(kind, groups, calibrated_on):
    x, y = rows(60)
    expected = held_out(fitted((x, y), 60, groups=groups, callback=briefly))
    assert groups is None or set(groups[expected].tolist()).isdisjoint(groups[~expected].tolist())
    pair = fitted(LOADERS[kind](x, y), 60, groups=groups, callback=briefly)
    assert torch.equal(held_out(pair), expected)
    refine(*pair, LOADERS[kind](x, y), groups=groups)
    assert torch.equal(calibrated_on[0], y[expected].sort().values)


@pytest.mark.usefixtures("few_features")
def test_rows_in_another_order_are_known_by_their_values(calibrated_on):
    (x, y), order = rows(60), torch.randperm(60)
    pair = fitted((x, y), 60, callback=briefly)
    refine(*pair, (x[order], y[order]))
    assert torch.equal(calibrated_on[0], y[held_out(pair)].sort().values)


@pytest.mark.parametrize("kind", ["appended", "shuffled", "augmented"])
def test_later_fits_hold_out_no_row_that_an_earlier_one_trained_on(kind):
    (x, y), pair, was_seen = rows(100), None, torch.zeros(100, dtype=torch.bool)
    for size in (60, 80, 100):
        order = torch.randperm(size) if kind == "shuffled" else torch.arange(size)
        data = LOADERS[kind](x[order], y[order]) if kind == "augmented" else (x[order], y[order])
        pair = fitted(data, size, pair=pair, callback=briefly)
        assert held_out(pair).sum() >= size // 6
        assert not was_seen[order[held_out(pair)]].any()
        was_seen[order[~held_out(pair)]] = True
        assert was_seen[size - 20 : size].sum() >= 10


def test_rows_in_other_units_are_not_taken_for_new_ones():
    x, y = rows(80)
    pair = fitted((x[:60], y[:60]), 60, callback=briefly)
    assert FitRecord.of(fitted((1.01 * x, 1.01 * y), 80, pair=pair, callback=briefly)[0]).split is None


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_small_batches_score_all_the_held_out_rows(batch_size):
    (x, y), losses = rows(20), []
    for data in ((x, y), DataLoader(TensorDataset(x, y), batch_size, shuffle=True)):
        torch.manual_seed(1)
        mll = VariationalELBO(GaussianLikelihood(), DEKL(MLPEnsemble(3)), 20)
        losses.append(fit(mll, data, lr=1e-9, callback=briefly).validation_loss)
    assert_close(*losses, rtol=0, atol=1e-5)


@pytest.mark.usefixtures("few_features")
def test_refine_keeps_subjects_whole_whichever_call_was_given_them(calibrated_on):
    (x, y), groups = rows(60), torch.arange(60) % 10
    pair = fitted((x, y), 60, groups=groups, callback=briefly)
    assert_close(*(refine(*pair, (x, y), groups=given)[0](x).variance for given in (groups, None)))
    refine(*fitted((x, y), 60, callback=briefly), (x, y), groups=groups)
    assert set(groups[torch.isin(y, calibrated_on[-1])].bincount().tolist()) <= {0, 6}


def test_each_model_of_a_batch_keeps_its_own_bounds():
    bounds = Interval(torch.tensor([[0.01], [2.0]]), torch.tensor([[1.0], [3.0]]))
    pair = DEKL(MLPEnsemble(3, batch_shape=[2])), GaussianLikelihood(batch_shape=[2], noise_constraint=bounds)
    first, second = fitted(rows(200), 200, pair=pair)[1].noise
    assert 0.05 < first < 0.25
    assert 2 < second < 2.3


def test_a_loaded_model_whose_rows_are_unknown_gets_no_less_noise():
    (x, y), loaded = rows(80, 20), nn.ModuleList([DEKL(MLPEnsemble(20, (16,))), GaussianLikelihood()])
    first = nn.ModuleList(fitted((x[:60], y[:60]), 60, width=20))
    loaded.load_state_dict(first.state_dict())
    fitted((x, y), 80, pair=tuple(loaded))
    assert loaded[1].noise >= 0.999 * first[1].noise
    assert FitRecord.of(loaded[0]).split is None


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def test_a_stream_is_asked_for_validation_data_before_it_trains():
    stream = DataLoader(Stream(*rows(60)), 20)
    with pytest.raises(ValueError, match="Pass validation="):
        fitted(stream, 60, callback=pytest.fail)
    assert fitted(stream, 60, validation=rows(20), callback=briefly)[0].covar_module.units is not None


def test_a_streams_checkpoint_of_format_3_goes_on_with_validation_data(tmp_path):
    stream, path = DataLoader(Stream(*rows(60)), 20), tmp_path / "run.pt"
    fitted(stream, 60, validation=rows(20), callback=briefly, checkpoint=path)
    content = torch.load(path)
    content["settings"] |= {"use of validation": False, "data": [("None batches", "none")]}
    torch.save({key: value for key, value in content.items() if key != "held_out"} | {"format_version": 3}, path)
    epochs = []
    fitted(stream, 60, validation=rows(20), callback=lambda past: epochs.append(len(past)) or True, checkpoint=path)
    assert epochs == [3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: fitted(data, 60, group=torch.arange(60)), "passed as groups="),
        (lambda data: refine(nn.Linear(3, 1), GaussianLikelihood(), data, group=[0] * 60), "passed as groups="),
        (lambda data: fitted(data, 60, groups=torch.arange(59)), r"shape \(60,\)"),
        (lambda data: fitted(data, 60, groups=torch.zeros(60)), "2 or more distinct rows or groups"),
        (lambda data: fitted(data, 60, groups=torch.arange(60), epochs=1), "holds none out"),
    ],
)
def test_bad_groups(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(rows(60))


def subjects(num_subjects):
    """Five rows of each, whose traits are their first three columns."""
    groups = torch.arange(num_subjects).repeat(5)
    x = torch.cat([torch.randn(num_subjects, 3)[groups], torch.randn(len(groups), 1)], dim=-1)
    return x, x[:, 0] + x[:, 3] + torch.randn(num_subjects)[groups] + 0.1 * torch.randn(len(groups)), groups


def test_groups_give_the_error_bars_of_new_subjects():
    (x, y, groups), (*new, _) = subjects(80), subjects(400)
    pair = fitted((x, y), 400, width=4, groups=groups)
    assert 0.85 < coverage(pair, *new) < 0.995
    assert 0.85 < coverage(refine(*pair, (x, y), groups=groups), *new) < 0.995
    assert coverage(refine(*fitted((x, y), 400, width=4), (x, y)), *new) < 0.8


def test_sliding_windows_give_the_error_bars_of_later_ones():
    found = []
    for _ in range(3):
        x, y = sliding_windows(2000, 24)
        pair = fitted((x[:400], y[:400]), 400, width=24)
        found.append([coverage(each, x[500:], y[500:]) for each in (pair, refine(*pair, (x[:400], y[:400])))])
    assert (np.mean(found, 0) > 0.85).all()
    assert (np.mean(found, 0) < 0.995).all()


@pytest.mark.parametrize("column", [1, 2])
def test_a_far_x_in_a_row_that_would_be_held_out_changes_little(column):
    (x, y), new = rows(300), rows(1000)
    x[held_out(fitted((x, y), 300, callback=briefly)).nonzero()[0], column] = 9999
    errors, stddev = errors_and_deviations(fitted((x, y), 300), *new)
    assert errors.std() < 0.4
    assert 0.27 < stddev.median() < 0.5


@pytest.mark.parametrize(("x_offset", "y_offset"), [(1.7e9, 0), (0, 1e9)])
@pytest.mark.usefixtures("few_features", "rough_fits")
def test_large_offsets_are_not_rounded_away_even_by_loading(x_offset, y_offset):
    x, y = (part.double().numpy() for part in rows(700))
    x, y = 50 * x + x_offset, y + y_offset
    pair = fitted((x[:200], y[:200]), 200)
    refined = refine(*pair, (x[:200], y[:200]))
    for each in (pair, refined):
        assert errors_and_deviations(each, x[200:], y[200:])[0].square().mean().sqrt() < 0.45
    loaded = DEKL(MLPEnsemble(3, (16,)))
    loaded.load_state_dict(pair[0].state_dict())
    assert torch.equal(loaded(x).mean, pair[0](x).mean)
    loaded = load_refined(DEKL(MLPEnsemble(3, (16,))), refined[0].state_dict())
    assert torch.equal(loaded(x).mean, refined[0](x).mean)

    members = DEKL(MLPEnsemble(3, batch_shape=[2]))
    with pytest.raises(ValueError, match=r"varies too little.*\.double\(\)"):
        cross_fit(members, GaussianLikelihood(), (x, y))
    pooled = cross_fit(members.double(), GaussianLikelihood(), (x[:200], y[:200]), num_steps=30)
    assert errors_and_deviations(pooled, x[200:], y[200:])[0].square().mean().sqrt() < 0.45


@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_under_known_noise_the_latent_variance_holds_the_error(batch_shape):
    x = torch.randn(1300, 3)
    f = (2 * x[:, 0]).sin() * x[:, 1]
    pair = DEKL(MLPEnsemble(3, batch_shape=batch_shape)), FixedNoiseGaussianLikelihood(torch.full((300,), 1e-4))
    latent = fitted((x[:300], f[:300] + 0.01 * torch.randn(300)), 300, pair=pair)[0](x[300:])
    covered = ((latent.mean - f[300:]).abs() < 1.96 * latent.stddev).float().mean(-1)
    assert ((covered > 0.8) & (covered < 0.995)).all()


FAMILIES = [
    None,
    MeanFieldVariationalDistribution,
    LowRankVariationalDistribution,
    NaturalVariationalDistribution,
    TrilNaturalVariationalDistribution,
]


@pytest.mark.parametrize("family", [*FAMILIES, "merged"])
def test_widening_multiplies_each_outputs_variance_and_keeps_its_mean(family):
    model = DEKL(MLPEnsemble(3), num_outputs=2, variational_family=None if family == "merged" else family).double()
    model = merge([model, scramble(copy.deepcopy(model))]) if family == "merged" else model
    x, factor = torch.randn(6, 3).double(), torch.tensor([4.0, 0.5]).double()
    before = model(x)
    mean, variance = before.mean.clone(), before.variance.clone()
    widen(model, factor)
    assert_close((model(x).mean, model(x).variance), (mean, factor * variance))


def test_cross_fit_counts_each_row_once_under_a_balancing_sampler():
    x = torch.randn(400, 2)
    y = (torch.rand(400) < (x[:, 0] - 2.5).sigmoid()).long()
    loader = DataLoader(TensorDataset(x, y), 50, sampler=WeightedRandomSampler(1 / y.bincount()[y], 400))
    members = DEKL(MLPEnsemble(2, batch_shape=[3]), num_outputs=2)
    found = [cross_fit(members, CategoricalLikelihood(2), data, num_steps=10)[0](x).mean for data in (loader, (x, y))]
    assert_close(*found)


class Bag(nn.Embedding):
    def forward(self, x):
        return super().forward(x["ids"]).sum(1)


def test_cross_fit_takes_batches_that_are_padded_to_their_own_lengths():
    def padded(batch):
        ids, targets = zip(*batch, strict=True)
        return {"ids": pad_sequence(ids, batch_first=True)}, torch.stack(targets)

    texts = [(torch.randint(1, 9, (2 + number // 3,)), torch.randn(())) for number in range(40)]
    members = [DEKL(Bag(9, 4, padding_idx=0), num_features=4) for _ in range(2)]
    found = [
        cross_fit(members, GaussianLikelihood(), data, num_steps=5)[0](padded(texts)[0]).mean
        for data in (DataLoader(texts, 8, collate_fn=padded), padded(texts))
    ]
    assert_close(*found)


def trunk():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers).double()


@pytest.mark.usefixtures("few_features")
def test_images_give_what_their_flat_rows_do():
    images, y, network = torch.randn(40, 3, 6, 6).double(), torch.randn(40).double(), trunk()

    def results(x, front):
        torch.manual_seed(1)
        model = DEKL(nn.Sequential(front, copy.deepcopy(network)), num_features=4)
        members = [copy.deepcopy(model), copy.deepcopy(model)]
        _, likelihood = fitted((x, y), 40, pair=(model, GaussianLikelihood().double()), epochs=2)
        others = model.condition(x, y, noise=0.1), merge([model, model])
        refined, _ = refine(model, likelihood, (x[:30], y[:30]), validation=(x[30:], y[30:]), keep_mean=True)
        assert cross_fit(members, GaussianLikelihood(), (x, y), num_steps=2)[0](x).mean.shape == (40,)
        exported = torch.export.export(model.to_module(), (x,), strict=False).module()
        draws = model.sample_functions(2, generator=torch.Generator())(x)
        return (
            [each(x).variance for each in (model, *others)],
            model(x.numpy()).mean,
            refined(x).mean,
            exported(x),
            draws,
        )

    assert_close(results(images, nn.Identity()), results(images.flatten(1), nn.Unflatten(-1, (3, 6, 6))))


def test_a_wide_full_rank_posterior_fine_tunes_as_quickly_as_a_diagonal_one():
    centres, y = torch.randn(6, 32), torch.randint(6, (900,))
    x, accuracies = centres[y] + 1.5 * torch.randn(900, 32), []
    for family in FAMILIES[:2]:
        network = nn.Sequential(nn.Linear(32, 256), nn.BatchNorm1d(256), nn.Softplus())
        model = DEKL(network, num_features=256, num_outputs=6, variational_family=family)
        mll = VariationalELBO(CategoricalLikelihood(6), model, num_data=400)
        groups = parameter_groups(mll)
        rates = [{"params": groups["learners"], "lr": 1e-3}, {"params": groups["variational"], "lr": 1e-2}]
        fit(mll, (x[:400], y[:400]), epochs=4, batch_size=32, optimizer=torch.optim.Adam(rates))
        accuracies.append((model(x[400:]).mean.argmax(-1) == y[400:]).float().mean())
    assert accuracies[0] > accuracies[1] - 0.05 > 0.8


def test_lazy_layers_take_the_default_rate():
    model = DEKL(nn.Sequential(nn.LazyLinear(8), nn.Tanh()), num_features=8)
    errors, _ = errors_and_deviations(fitted(rows(200), 200, pair=(model, GaussianLikelihood())), *rows(500))
    assert errors.std() < 0.4
