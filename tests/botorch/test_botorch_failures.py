"""Failed runs, and far results that are none, against known truths."""

import math

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.models.transforms import Log, Standardize
from botorch.optim import optimize_acqf_discrete
from botorch.test_functions import Rosenbrock
from torch.testing import assert_close

from gpytorch_dekl.botorch import DEKLSurrogate, SingleTaskDEKL, fit_surrogate

SQUARE = torch.tensor([[0.0, 0], [1, 1]], dtype=torch.float64)
EVERYTHING = (-math.inf, math.inf)


def points(count, width=2):
    return torch.rand(count, width, dtype=torch.float64)


def smooth(X):
    return (3 * X[:, :1]).sin() + X[:, 1:2].square()


def yields(X):
    return 90 * (-(X - 0.6).square().sum(-1, keepdim=True) / 0.3).exp()


def mean(surrogate, X):
    return surrogate.posterior(X).mean


def error(surrogate, X, truth=smooth):
    return (mean(surrogate, X) - truth(X)).square().mean(0).sqrt()


def seeded(fit, *args, **options):
    torch.manual_seed(1)
    return fit(*args, bounds=SQUARE, **options)


@pytest.mark.parametrize("penalty", [-999.0, -999999.0, 9999.9, -1e6, 1000.0])
@pytest.mark.parametrize("is_later", [False, True])
def test_a_penalty_does_not_flatten_the_rest(penalty, is_later):
    X, failed, test = points(25) * 0.7, 1 - 0.05 * points(2), points(100) * 0.7
    penalties = X.new_full((2, 1), penalty)
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="penalty for a failed run"):
        surrogate = (
            fit_surrogate(X, smooth(X), bounds=SQUARE).condition_on_observations(failed, penalties)
            if is_later
            else fit_surrogate(torch.cat([X, failed]), torch.cat([smooth(X), penalties]), bounds=SQUARE)
        )
    assert error(surrogate, test) < 0.1 * smooth(test).std()
    hoped = mean(seeded(fit_surrogate, X, smooth(X)), failed)
    worst = smooth(X).max() if penalty > 0 else smooth(X).min()
    assert ((mean(surrogate, failed) - hoped) / (worst - hoped) > 0.5).all()


@pytest.mark.filterwarnings("ignore:Y holds")
def test_a_search_leaves_a_region_that_fails():
    def experiment(X):
        return torch.where(X[:, :1] > 0.6, -999, X[:, :1] - (X[:, 1:] - 0.5).square())

    X, candidates = points(12), points(500)
    for step in range(12):
        if step % 3 == 0:
            surrogate = fit_surrogate(X, experiment(X), bounds=SQUARE)
        new, _ = optimize_acqf_discrete(LogExpectedImprovement(surrogate, experiment(X).max()), 1, candidates)
        surrogate, X = surrogate.condition_on_observations(new, experiment(new)), torch.cat([X, new])
    assert (experiment(X[12:]) == -999).sum() <= 5
    assert experiment(X).max() > 0.53


@pytest.mark.filterwarnings("error:Y holds")
@pytest.mark.parametrize("seed", range(8))
def test_far_results_are_measurements_in_either_direction(seed):
    torch.manual_seed(seed)
    X, far = points(24), [0.0, -1.3e6, 12345.678, -100.0][seed % 4]
    is_far = X[:, :1] <= X[:, 0].kthvalue(1 + seed).values
    Y = torch.where(is_far, far, 90 + smooth(X))
    gap, exact = abs(far - 90), torch.zeros_like(Y)
    for sign in (1, -1):
        fitted = fit_surrogate(X, sign * Y, train_Yvar=exact, bounds=SQUARE)
        assert (mean(fitted, X) - sign * Y).abs().max() < 0.3 * gap

    near, new = ~is_far[:, 0], X.new_tensor([[1.5, 1.5]])
    before = fit_surrogate(X[near], Y[near], bounds=SQUARE)
    after = before.condition_on_observations(new, new.new_tensor([[far]]), noise=exact[:1])
    assert mean(after, new).item() == pytest.approx(far, abs=0.01 * gap)


@pytest.mark.filterwarnings("error:Y holds")
@pytest.mark.parametrize("is_later", [False, True])
def test_nines_among_results_of_their_size_are_measurements(is_later):
    X, new = points(10), 1 + points(1).expand(2, -1)
    Y = torch.cat([smooth(X), X.new_tensor([[990.0], [999]])])
    surrogate = fit_surrogate(X, Y[:10]) if is_later else fit_surrogate(torch.cat([X, new]), Y)
    for row in (10, 11) if is_later else ():
        surrogate = surrogate.condition_on_observations(new[:1], Y[row, None])
    assert mean(surrogate, new[:1]).item() == pytest.approx(995, rel=0.05)


@pytest.mark.filterwarnings("ignore:Y holds")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("seed", range(3))
def test_a_failure_ranks_below_the_best_run_however_promising_it_was(seed, sign):
    torch.manual_seed(seed)
    X, failed = 0.7 * points(15, 2 + seed), 0.9 + 0.1 * points(1, 2 + seed)
    Y, penalty = sign * X.sum(-1, keepdim=True), X.new_tensor([[-999 * sign]])
    refitted = fit_surrogate(torch.cat([X, failed]), torch.cat([Y, penalty]))
    for surrogate in (refitted, fit_surrogate(X, Y).condition_on_observations(failed, penalty)):
        assert sign * mean(surrogate, failed) < (sign * mean(surrogate, X)).max()


@pytest.mark.filterwarnings("ignore:Y holds")
def test_a_penalty_is_the_same_beside_a_gradient():
    X, new, test = points(12), points(2), points(20)
    surrogate, Y = fit_surrogate(X, smooth(X), bounds=SQUARE), torch.cat([smooth(new[:1]), X.new_tensor([[-999]])])
    plain, tracked = (surrogate.condition_on_observations(each, Y) for each in (new, new.clone().requires_grad_()))
    assert_close(mean(tracked, test), mean(plain, test))


@pytest.mark.parametrize("penalty", [-1000, -1e6, -1e30, -999.9])
@pytest.mark.parametrize(("count", "num_failed"), [(4, 1), (6, 4), (15, 1), (15, 5), (60, 20)])
@pytest.mark.parametrize(("sign", "dtype"), [(1, torch.float64), (-1, torch.float32)])
def test_good_runs_stay_apart_and_ahead_of_any_number_of_failures(penalty, count, num_failed, sign, dtype):
    X = points(count)
    X = X[X[:, 0].argsort()]
    Y = yields(X).index_fill(0, torch.arange(num_failed), penalty)
    with pytest.warns(UserWarning, match="at row 0, which is taken for the penalty"):
        surrogate = fit_surrogate(X.to(dtype), sign * Y.to(dtype), bounds=SQUARE)
    found = sign * mean(surrogate, X)
    assert (found - Y)[num_failed:].square().mean().sqrt() < 8
    assert found.argmax() >= num_failed


@pytest.mark.filterwarnings("ignore:Y holds")
def test_a_lone_failure_beside_the_best_run_is_an_accident():
    X = points(20)
    beside = X[yields(X).argmax(), None] + 0.02
    surrogate = fit_surrogate(torch.cat([X, beside]), torch.cat([yields(X), X.new_tensor([[-1e6]])]), bounds=SQUARE)
    assert error(surrogate, points(200), yields) < 8


@pytest.mark.parametrize("unit", [1e-6, -0.37, 1e6])
@pytest.mark.usefixtures("few_features", "rough_fits")
def test_the_warning_of_any_other_far_value_gives_advice_that_works_in_any_units(unit, tmp_path, recwarn):
    X, new = points(15), points(1)
    Y = unit * yields(X).index_fill(0, torch.tensor(3), -12345.6)
    with pytest.warns(UserWarning, match="at row 3 lies so far.*valid_range"):
        believed = fit_surrogate(X, Y, bounds=SQUARE)
    assert error(believed, points(100), lambda X: unit * yields(X)) > 100 * abs(unit)

    seeded(fit_surrogate, X, Y, valid_range=tuple(sorted([0, 100 * unit]))).save(tmp_path / "surrogate.pt")
    found = DEKLSurrogate.load(tmp_path / "surrogate.pt").condition_on_observations(new, new[:, :1] * -unit)
    assert not [each for each in recwarn if "valid_range" in str(each.message)]
    with pytest.warns(UserWarning, match="penalty"):
        expected = seeded(fit_surrogate, X, yields(X).index_fill(0, torch.tensor(3), -999))
    with pytest.warns(UserWarning, match="penalty"):
        expected = expected.condition_on_observations(new, new.new_tensor([[-999]]))
    assert_close(mean(found, X) / unit, mean(expected, X), rtol=0, atol=0.1)


@pytest.mark.filterwarnings("error:.*valid_range")
@pytest.mark.parametrize("value", [999, -1e6])
@pytest.mark.parametrize("fit", [fit_surrogate, SingleTaskDEKL])
def test_a_value_that_looks_like_a_penalty_is_believed_inside_the_valid_range(value, fit):
    X, new = points(15), 1 + points(1)
    Y = smooth(X).index_fill(0, torch.tensor(0), value)
    assert mean(fit(X, Y, train_Yvar=0 * Y, valid_range=EVERYTHING), X)[0].item() == pytest.approx(value, rel=0.01)
    later = fit(X[1:], Y[1:], valid_range=EVERYTHING).condition_on_observations(new, Y[:1], noise=0 * Y[:1])
    assert mean(later, new).item() == pytest.approx(value, rel=0.01)


@pytest.mark.filterwarnings("ignore:The outcome")
@pytest.mark.parametrize("needle", [50, -50, 100, -5e4])
@pytest.mark.parametrize("is_later", [False, True])
def test_a_search_goes_on_beside_a_discovery_in_either_direction(needle, is_later):
    X, candidates = points(15), points(500)
    Y = torch.cat([0.1 * smooth(X[:14]), X.new_tensor([[needle]])])
    known = 14 if is_later else 15
    surrogate = fit_surrogate(X[:known], Y[:known], bounds=SQUARE).condition_on_observations(X[known:], Y[known:])
    assert (mean(surrogate, X) / needle).argmax() == 14
    if not is_later:
        acquisition = LogExpectedImprovement(surrogate, needle, maximize=needle > 0)
        assert (optimize_acqf_discrete(acquisition, 1, candidates)[0] - X[14]).norm() < 0.25


@pytest.mark.filterwarnings("ignore:The outcome")
@pytest.mark.parametrize("count", [6, 30])
def test_a_heavy_tail_is_fitted_as_it_is(count):
    X = points(count)
    Y = -Rosenbrock()(15 * X - 5)[:, None].square()
    plain, believed = seeded(fit_surrogate, X, Y), seeded(fit_surrogate, X, Y, valid_range=EVERYTHING)
    assert_close(mean(plain, X), mean(believed, X), rtol=0, atol=0)


@pytest.mark.parametrize(("reach", "value", "is_penalty"), [(249, 1e3, True), (251, 1e3, False), (1, 100, False)])
def test_a_penalty_is_large_and_three_ranges_away(reach, value, is_penalty, recwarn):
    X = points(4)
    fit_surrogate(X, X.new_tensor([[0], [reach / 2], [reach], [value]]))
    assert any("penalty" in str(each.message) for each in recwarn) == is_penalty


def test_each_outcome_has_its_own_valid_range_whose_ends_are_valid():
    X = points(12).float()
    Y = torch.cat([0.1 * X[:, :1], 50 + X[:, 1:]], dim=-1)
    Y[0] = Y.new_tensor([0.1, 0])  # As a float32, 0.1 is a little larger.
    ends = torch.tensor([[0, 1], [0.1, math.inf]], dtype=torch.float64)
    first, second = mean(fit_surrogate(X, Y, train_Yvar=0 * Y, valid_range=ends), X[:1])[0]
    assert first.item() == pytest.approx(0.1, abs=1e-3)
    assert 50 < second < 51


def test_a_search_whose_runs_have_all_failed_goes_elsewhere():
    X, found = 0.3 * points(4), 0.5 + 0.5 * points(1)
    surrogate = fit_surrogate(X, -torch.ones_like(X[:, :1]), bounds=SQUARE, valid_range=(0, 100))
    chosen, _ = optimize_acqf_discrete(LogExpectedImprovement(surrogate, 0), 1, points(200))
    assert torch.cdist(chosen, X).min() > 0.3
    assert error(surrogate.condition_on_observations(found, yields(found)), found, yields) < 3


@pytest.mark.filterwarnings("ignore:Y holds")
@pytest.mark.parametrize(("penalty", "valid_range"), [(-1e6, None), (-7, (0, 100))])
@pytest.mark.usefixtures("rough_fits")
def test_failures_of_a_related_campaign_are_left_out(penalty, valid_range):
    X, earlier = points(5), points(40)
    found = []
    for value in (penalty, math.nan):
        related = [(earlier, yields(earlier).index_fill(0, torch.arange(10), value))]
        found.append(mean(seeded(fit_surrogate, X, yields(X), related=related, valid_range=valid_range), earlier))
    assert_close(*found)


@pytest.mark.parametrize("transform", [Log, lambda: Standardize(1)])
def test_the_valid_range_is_in_the_untransformed_outcomes(transform):
    X, new = points(15), points(1)
    Y = (200 + yields(X)).index_fill(0, torch.tensor(0), 0)
    model = SingleTaskDEKL(X, Y, outcome_transform=transform(), valid_range=(100, 300))
    model = model.condition_on_observations(new, 0 * new[:, :1])
    assert (mean(model, X) - Y)[1:].abs().median() < 5
    assert mean(model, torch.cat([X[:1], new])).min() > 150


@pytest.mark.parametrize("valid_range", [(1, 0), (0, math.nan), (0, 1, 2), 5, torch.tensor([[0, 0], [1, 1]])])
def test_a_bad_valid_range_is_refused(valid_range):
    X = points(5)
    with pytest.raises(ValueError, match=r"valid_range must be \(low, high\)"):
        fit_surrogate(X, smooth(X), valid_range=valid_range)


def test_a_transform_of_outcomes_that_have_all_failed_is_refused():
    X, Y = torch.rand(4, 2).double(), -torch.ones(4, 1).double()
    with pytest.raises(ValueError, match="nothing to fit outcome_transform to"):
        SingleTaskDEKL(X, Y, valid_range=(0, 100), outcome_transform=Standardize(1))
    assert SingleTaskDEKL(X, Y, valid_range=(0, 100)).posterior(X).mean.isfinite().all()
