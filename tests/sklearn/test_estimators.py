"""The scikit-learn estimators, with short training."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from estimators import classifier, regressor, table
from helpers import calls
from scipy.stats import norm
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpytorch_dekl import DEKL
from gpytorch_dekl.sklearn import DEKLRegressor
from gpytorch_dekl.variational import posterior_weights


@pytest.fixture(scope="module", params=[1, 2], ids=["one target", "two targets"])
def fitted(request):
    X, y = table()
    return regressor().fit(X, y if request.param == 1 else np.c_[y, 1000 * (y + X[:, 1]) + 5])


@parametrize_with_checks(
    [regressor(num_steps=2), classifier(num_steps=2)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "The folds are random, and a repeated row can be in several."
        for kind in ("dense", "sparse")
    },
)
@pytest.mark.usefixtures("few_features", "rough_fits")
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_defaults_learn_a_curve_its_noise_and_its_gap():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 3, 400) * rng.choice([-1, 1], 400)
    model = DEKLRegressor(random_state=0).fit(
        x[:, None], np.sin(3 * x) + np.where(x < 0, 0.05, 0.3) * rng.normal(size=400)
    )
    seen, gap = np.array([[-2.5], [-2], [2], [2.5]]), np.linspace(-1, 1, 50)[:, None]
    np.testing.assert_allclose(model.predict(seen), np.sin(3 * seen[:, 0]), atol=0.12)
    np.testing.assert_allclose(model.predict_uncertainty(seen)[1], [0.05, 0.05, 0.3, 0.3], rtol=0.35)
    lower, upper = model.predict_interval(gap)
    assert np.mean((lower < np.sin(3 * gap[:, 0])) & (np.sin(3 * gap[:, 0]) < upper)) >= 0.85


def test_classifier_learns_true_probabilities():
    X, _ = table(1500)
    truth = torch.tensor(np.c_[2 * X, np.zeros(len(X))]).softmax(-1)
    labels = np.array(["a", "b", "c"])[torch.multinomial(truth, 1)[:, 0]]
    model = classifier(num_steps=200).fit(X, labels)
    assert np.abs(model.predict_proba(X) - truth.numpy()).mean() < 0.04
    assert model.predict([[2, -2], [-2, 2], [-2, -2]]).tolist() == ["a", "b", "c"]


@pytest.mark.usefixtures("few_features", "rough_fits")
def test_every_form_of_prediction_agrees_with_the_gpytorch_model(fitted):
    X = 2 * table(6, seed=1)[0]
    mean, std = fitted.predict(X, return_std=True)
    model_std, noise_std = fitted.predict_uncertainty(X)
    assert type(fitted.model_) is DEKL
    with torch.no_grad():
        latent = fitted.model_(torch.tensor(X))
    np.testing.assert_allclose((mean, model_std), torch.stack([latent.mean, latent.stddev]), rtol=1e-7)
    np.testing.assert_array_equal(fitted.predict(X), mean)
    np.testing.assert_allclose(std, np.hypot(model_std, noise_std))
    np.testing.assert_allclose(fitted.predict_interval(X, level=0.8), norm.interval(0.8, mean, std))

    covariance = fitted.predict(X, return_cov=True)[1].reshape(6, 6, -1)[..., -1]
    last = latent if mean.ndim == 1 else latent[:, -1]
    np.testing.assert_allclose(
        covariance, last.covariance_matrix.numpy() + np.diag(noise_std.reshape(6, -1)[:, -1] ** 2)
    )
    draws = fitted.sample_y(X, 20_000)
    assert draws.shape == (*mean.shape, 20_000)
    np.testing.assert_allclose((draws.mean(-1) - mean) / std, 0, atol=0.04)
    scale = np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))
    np.testing.assert_allclose(np.cov(draws.reshape(6, -1, 20_000)[:, -1]) / scale, covariance / scale, atol=0.04)


def test_each_target_is_learned_in_its_own_units(fitted):
    X, y = table(300, seed=2)
    mean, std = (part.reshape(300, -1) for part in fitted.predict(X, return_std=True))
    error = np.c_[y, 1000 * (y + X[:, 1]) + 5][:, : mean.shape[1]] - mean
    assert (np.sqrt(np.mean(error**2, 0)) < [0.14, 140][: mean.shape[1]]).all()
    np.testing.assert_allclose(np.sqrt(np.mean((error / std) ** 2, 0)), 1, atol=0.3)


def test_update_is_gaussian_conditioning_with_the_members_disagreement_as_noise(fitted):
    model, X = copy.deepcopy(fitted), 2 * table(7, seed=3)[0]
    mean, covariance = model.predict(X, return_cov=True)
    scatter = (model.model_.feature_network(model.encode(X)) @ posterior_weights(model.model_).factor).detach()
    disagreement = (scatter @ scatter.mT).reshape(-1, 7, 7)[-1].numpy()
    y = mean[:4] + 0.5 * model.predict(X[:4], return_std=True)[1]
    model.update(X[:1], y[:1]).update(X[1:4], y[1:])
    new_mean, new_std = (part.reshape(3, -1)[:, -1] for part in model.predict(X[4:], return_std=True))
    mean, y, covariance = mean.reshape(7, -1)[:, -1], y.reshape(4, -1)[:, -1], covariance.reshape(7, 7, -1)[..., -1]
    covariance = covariance - disagreement * (1 - np.eye(7))
    gain = np.linalg.solve(covariance[:4, :4], covariance[:4, 4:]).T
    np.testing.assert_allclose(new_mean, mean[4:] + gain @ (y - mean[:4]), rtol=1e-6)
    np.testing.assert_allclose(new_std**2, np.diag(covariance[4:, 4:] - gain @ covariance[:4, 4:]), rtol=1e-6)
    with pytest.raises(ValueError, match="but y has 3"):
        model.update(X, np.ones((7, 3)))


@pytest.mark.usefixtures("few_features", "rough_fits")
def test_exported_module_takes_any_number_of_rows(fitted, tmp_path):
    example, shapes = (torch.zeros(4, 2, dtype=torch.float64),), [{0: torch.export.Dim("rows")}]
    torch.export.save(torch.export.export(fitted.to_module(), example, dynamic_shapes=shapes), tmp_path / "a.pt2")
    exported = torch.export.load(tmp_path / "a.pt2").module()
    for num_rows in (1, 2, 300):
        X = table(num_rows)[0]
        mean, std = fitted.predict(X, return_std=True)
        np.testing.assert_allclose(torch.stack(exported(torch.tensor(X))), (mean, std**2), rtol=1e-7)
    assert not any(isinstance(module, gpytorch.models.GP) for module in fitted.to_module().modules())


@pytest.mark.usefixtures("few_features")
def test_prediction_runs_in_chunks():
    model, X = regressor(num_steps=1).fit(*table(20)), table(5000)[0]
    rows = calls(model.model_.feature_network)
    mean = model.predict(X)
    assert sum(rows) == 5000 > 2 * max(rows)
    np.testing.assert_allclose(mean[-3:], model.predict(X[-3:]))


@pytest.mark.parametrize("make", [regressor, classifier])
@pytest.mark.usefixtures("few_features", "rough_fits")
def test_random_state_repeats_a_fit_and_leaves_the_global_ones(make):
    X, y = table(30)

    def states():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            random.getstate(),
        )

    def predictions(random_state):
        model = make(num_steps=3, random_state=random_state).fit(X, y > 0 if make is classifier else y)
        return model.predict_proba(X) if make is classifier else model.sample_y(X)

    before = states()
    first, other, unseeded = predictions(1), predictions(2), predictions(None)
    assert states() == before
    torch.manual_seed(99)
    with torch.inference_mode():
        np.testing.assert_array_equal(predictions(1), first)
    assert not np.allclose(first, other)
    assert not np.allclose(unseeded, predictions(None))


def test_offsets_scales_and_odd_columns():
    X, y = table()
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1].round().astype(int), "c": X[:, 1] > 0, "d": 0.1})
    moved = frame.assign(a=frame["a"] + 1e8, b=frame["b"] * 1e-9, d=-1e8).to_numpy(dtype=float).tolist()
    mean, std = regressor().fit(frame, y).predict(frame, return_std=True)
    far_mean, far_std = regressor().fit(moved, 1e8 + y / 100).predict(moved, return_std=True)
    np.testing.assert_allclose((100 * (far_mean - 1e8), 100 * far_std), (mean, std), atol=0.01)
    assert np.std(mean - y) < 0.13


def test_an_outlying_input_does_not_flatten_its_column():
    X, y = table()
    X[0, 0] = 1e7
    assert regressor().fit(X, y).score(*table(seed=1)) > 0.9


@pytest.mark.parametrize("num_rows", [2, 3, 5])
def test_a_handful_of_rows_gives_wide_intervals(num_rows):
    X, y = table(num_rows)
    mean, std = regressor().fit(X, y).predict(table(seed=1)[0], return_std=True)
    assert np.isfinite(mean).all()
    assert (std > 0.1 * y.std()).all()


def test_sample_weights():
    X, y = table(200)
    both, shifted = np.r_[X, X], np.r_[y, y + 1]
    dropped = regressor().fit(both, shifted, sample_weight=np.repeat([5, 0], 200)).predict(X)
    np.testing.assert_array_equal(dropped, regressor().fit(X, y).predict(X))
    mean = regressor(num_steps=100).fit(both, shifted, sample_weight=np.repeat([1, 4], 200)).predict(X)
    assert np.mean(mean - y) == pytest.approx(0.8, abs=0.07)
    classes = classifier(num_steps=100).fit(both, np.repeat([0, 1], 200), sample_weight=np.repeat([1, 4], 200))
    assert classes.predict_proba(X)[:, 1].mean() == pytest.approx(0.8, abs=0.07)


def test_a_row_of_almost_no_weight_does_not_set_the_scale():
    X, y = table()
    model = regressor().fit(X, np.r_[1e6, y[1:]], sample_weight=np.r_[1e-16, np.ones(119)])
    assert model.score(*table(seed=1)) > 0.95


@pytest.mark.usefixtures("few_features")
def test_a_column_of_rounding_errors_is_constant():
    X, y = table()
    noisy, exact = (np.c_[X, np.resize(values, len(X))] for values in ([0.3, 0.1 + 0.2], [0.3]))
    predictions = (regressor().fit(table, y).predict(table.astype(np.float32)) for table in (noisy, exact))
    np.testing.assert_allclose(*predictions, atol=1e-3)


def test_missing_labels_are_reported():
    X, _ = table(10)
    with pytest.raises(ValueError, match="None at row 1"):
        classifier().fit(X[:3], ["a", None, "b"])


def test_the_learners_grow_with_the_targets():
    X, y = table(60)
    Y = y[:, None] + X[:, 1:] * np.linspace(-1, 1, 9)
    model = regressor().fit(X, Y)
    # Members, linear, kernel, trends and extrapolation.
    assert model.model_.num_features == 6 * 2 * 18 + 3 + 192 + 64 + 9 + 2
    assert regressor(hidden_sizes=None, num_steps=1).fit(X, Y).hidden_sizes_ == (36, 36)
    assert model.score(X, Y) > 0.95


@pytest.mark.usefixtures("few_features", "rough_fits")
def test_pipelines_and_searches():
    X, y = table()
    X[0, 1] = np.nan
    pipeline = make_pipeline(SimpleImputer(), regressor())
    assert cross_validate(pipeline, X, y, cv=2)["test_score"].min() > 0.9
    assert pipeline.fit(X, y).predict(X, return_std=True)[1].shape == y.shape
    grid = {"num_steps": np.array([1, 40])}
    search = GridSearchCV(classifier(), grid, cv=2, scoring="neg_log_loss").fit(X[1:], y[1:] > 0)
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    assert search.best_score_ > -0.2


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"X": [[1, 1, 1], [2, np.inf, 1]]}, "Column 1 of X holds infinity"),
        ({}, {"y": [1, np.nan]}, "y holds NaN, first at row 1"),
        ({}, {"groups": [1, None]}, "no label at row 1"),
        ({}, {"y": pd.Series(pd.to_timedelta([1, None]))}, "y must hold numbers, but holds durations"),
        ({}, {"sample_weight": [1, -1]}, "Negative"),
        ({"num_steps": 0}, {}, "num_steps must be at least 1"),
        ({"hidden_sizes": 8}, {}, "hidden_sizes must be a sequence"),
        ({"lr": -1}, {}, "lr must be positive"),
        ({"device": "gpu"}, {}, "device must be"),
    ],
)
@pytest.mark.usefixtures("few_features", "rough_fits")
def test_a_refused_fit_keeps_the_earlier_one(options, arguments, message):
    X, y = table(10)
    model = regressor(num_steps=1).fit(X, y)
    before = model.predict(X)
    with pytest.raises((TypeError, ValueError), match=message):
        model.set_params(**options).fit(**{"X": np.ones((2, 3)), "y": [0, 1], **arguments})
    np.testing.assert_array_equal(model.predict(X), before)


def test_progress_bar_and_device(capsys, device):
    model = clone(regressor(num_steps=3, progress=True, device=device)).fit(*table(20))
    assert "3/3" in capsys.readouterr().err
    assert next(model.model_.parameters()).device.type == device.type


@pytest.mark.parametrize("make", [regressor, classifier])
@pytest.mark.usefixtures("few_features", "rough_fits")
def test_another_threads_draws_do_not_change_a_seeded_fit(make):
    X, y = table(60)
    predict = "predict_proba" if make is classifier else "predict"
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(make(num_steps=5).fit, X, y > 0)
        while not job.done():
            torch.rand(100_000)
    alone = make(num_steps=5).fit(X, y > 0)
    np.testing.assert_array_equal(getattr(job.result(), predict)(X), getattr(alone, predict)(X))


@pytest.mark.usefixtures("few_features")
def test_concurrent_updates_lose_no_rows():
    model, (X, y) = regressor().fit(*table(30)), table(8, seed=1)
    expected = copy.deepcopy(model).update(X, y).predict(X)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: model.update(X[[row]], y[[row]]), range(8)))
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-9)
