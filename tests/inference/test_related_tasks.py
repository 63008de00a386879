"""fit_prior, and a surrogate that starts from earlier campaigns, against known truths."""

import copy

import pytest
import torch
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood
from helpers import dense_gp
from torch import nn
from torch.testing import assert_close

from gpytorch_dekl import DEKL, MixedFeatures, MLPEnsemble, fit_prior
from gpytorch_dekl.botorch import DEKLSurrogate, fit_surrogate
from gpytorch_dekl.inference import _tasks


@pytest.fixture(scope="module", autouse=True)
def _fewer_steps():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_tasks, "_LEAST_STEPS", 150)
        yield


def task(num_rows):
    """In units far from 1, with one shared curve and two weights of its own."""
    z, weights = 4 * torch.rand(num_rows, 2) - 2, torch.randn(2)
    f = 2 * z[:, 0].abs() + weights[0] * z[:, 1] + weights[1]
    return 50 + 10 * z, 1000 + 30 * (f + 0.1 * torch.randn(num_rows))


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    tasks = [task(size) for size in [0, 1, 2, 70, *[20] * 36]]
    tasks[5][1][0] = torch.nan
    return fit_prior(DEKL(MLPEnsemble(2, (16,))), GaussianLikelihood(), tasks)


@torch.no_grad()
def errors(fitted, num_seen, draw=task):
    (prior, likelihood), found = fitted, []
    for x, y in (draw(num_seen + 30) for _ in range(30)):
        prediction = likelihood(prior.condition(x[:num_seen], y[:num_seen], noise=likelihood.noise)(x[num_seen:]))
        found.append(torch.stack([prediction.mean - y[num_seen:], prediction.stddev]))
    error, stddev = torch.cat(found, dim=-1)
    return error.square().mean().sqrt() / 30, (error.abs() < 1.96 * stddev).float().mean(), stddev.mean() / 30


@pytest.mark.parametrize(("num_seen", "most"), [(0, 1.8), (5, 0.45), (20, 0.2)])
def test_a_new_task_is_learned_from_no_rows_upwards(fitted, num_seen, most):
    rmse, coverage, stddev = errors(fitted, num_seen)
    assert rmse < most
    assert stddev < 4 * rmse  # The prior keeps room for a task that is unlike the others.
    assert coverage > 0.9


def test_a_task_unlike_the_others_is_still_covered(fitted):
    def unlike(num_rows):
        x, y = task(num_rows)
        return x, y + 30 * (x[:, 1] / 6).sin()

    assert 0.85 < errors(fitted, 20, unlike)[1] < 0.99


def test_adapting_is_exact_inference_under_the_learned_prior(fitted):
    (prior, likelihood), (x, y) = copy.deepcopy(fitted), task(12)
    prior, x, y = prior.double(), x.double(), y.double()
    before = prior(x)
    _, mean, covariance = dense_gp(before.covariance_matrix, (y - before.mean)[:8], likelihood.noise.double())
    after = prior.condition(x[:8], y[:8], noise=likelihood.noise)(x[8:])
    assert_close((after.mean, after.covariance_matrix), (before.mean[8:] + mean, covariance))


@pytest.mark.usefixtures("few_features", "rough_fits")
def test_codes_arrays_and_a_state_dict():
    def members():
        mixed = MixedFeatures(2, {1: 4})
        return DEKL(nn.Sequential(mixed, MLPEnsemble(mixed.out_features, (8,))), num_features=5)

    def of_levels(num_rows):
        x = torch.stack([torch.randn(num_rows), torch.randint(4, (num_rows,))], dim=-1)
        return x.numpy(), (x[:, 0] + torch.randn(4)[x[:, 1].long()] + 0.1 * torch.randn(num_rows)).numpy()

    given, likelihood, (x, y) = members(), GaussianLikelihood(), of_levels(100)
    before = copy.deepcopy(given.state_dict())
    prior, noise = fit_prior(given, likelihood, [of_levels(30) for _ in range(10)])
    assert_close(given.state_dict(), before, rtol=0, atol=0)
    assert (
        prior.condition(x[:30], y[:30], noise=noise.noise)(x[30:]).mean.detach() - torch.tensor(y[30:])
    ).std() < 0.25
    other, _ = fit_prior(members(), likelihood, [of_levels(3) for _ in range(2)])
    other.load_state_dict(prior.state_dict())
    assert_close((other(x).mean, other(x).variance), (prior(x).mean, prior(x).variance))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"likelihood": BernoulliLikelihood()}, "takes a GaussianLikelihood"),
        (lambda: {"model": DEKL(MLPEnsemble(2), num_outputs=2)}, "one output"),
        (lambda: {"tasks": [task(5), task(0)]}, "2 or more tasks"),
        (lambda: {"tasks": task(5)}, "In task 0: A task is a pair"),
        (lambda: {"tasks": [task(5), (torch.rand(5, 3), torch.rand(5))]}, "In task 1: .*N, 2\\), got"),
        (lambda: {"tasks": [task(5), (torch.rand(5, 2), torch.rand(4))]}, "In task 1: .*5 rows"),
    ],
)
def test_bad_input_is_refused(change, message):
    arguments = {"model": DEKL(MLPEnsemble(2)), "likelihood": GaussianLikelihood(), "tasks": [task(5), task(5)]}
    with pytest.raises((TypeError, ValueError), match=message):
        fit_prior(**arguments | change())


EFFECTS = torch.tensor([1.0, -1, 0.3, 2, -0.5, 0, -2, 0.8], dtype=torch.float64)
SPACE = {"bounds": torch.tensor([[0.0, 0], [1, 7]]), "cat_dims": [1]}


def campaign(num_rows, offset=0.0, scale=1.0, effects=EFFECTS):
    x = torch.stack([torch.rand(num_rows), torch.randint(8, (num_rows,))], dim=-1).double()
    f = (6 * x[:, 0]).sin() + effects[x[:, 1].long()] + 0.1 * torch.randn(num_rows)
    return x, offset + scale * f[:, None]


@torch.no_grad()
def rmse(surrogate, x, y):
    return (surrogate.posterior(x[:, None]).mean[:, 0] - y).square().mean(0).sqrt()


@pytest.mark.parametrize("sizes", [[150], [50, 50, 50], [40, 50, 1, 60], [40] * 4])  # Under four are cut in parts.
def test_campaigns_in_other_units_help_a_surrogate_that_then_conditions_and_saves(sizes, tmp_path):
    related = [campaign(size, 100 * number, 10.0**number) for number, size in enumerate(sizes)]
    seen, test = campaign(6, -40, 3), campaign(300, -40, 3)
    surrogate = fit_surrogate(*seen, related=related, **SPACE)
    assert rmse(surrogate, *test) < 0.5 * rmse(fit_surrogate(*seen, **SPACE), *test)
    surrogate.condition_on_observations(*campaign(30, -40, 3)).save(tmp_path / "model.pt")
    assert rmse(DEKLSurrogate.load(tmp_path / "model.pt"), *test) < 0.75


@pytest.mark.parametrize("kind", ["shuffled", "of another function"])
def test_unrelated_campaigns_do_no_harm(kind):
    related = [campaign(50, effects=-3 * EFFECTS.roll(3)) for _ in range(3)]
    related = [(x, y[torch.randperm(50)]) for x, y in related] if kind == "shuffled" else related
    seen, test = campaign(30), campaign(300)
    assert rmse(fit_surrogate(*seen, related=related, **SPACE), *test) < 1.2 * rmse(
        fit_surrogate(*seen, **SPACE), *test
    )


@pytest.mark.usefixtures("few_features", "rough_fits")
def test_each_outcome_has_its_own_campaigns_which_may_hold_other_levels():
    def two(num_rows):
        x, y = campaign(num_rows)
        return x, torch.cat([y, 50 * x[:, :1]], dim=-1)

    (x, y), test = two(150), two(300)
    y[:, 1], x[0, 1] = torch.nan, 9
    errors = rmse(fit_surrogate(*two(8), related=[(x, y)], **SPACE), *test)
    assert (errors < torch.tensor([0.5, 5])).all()
    with pytest.raises(ValueError, match=r"related\[0\] must have shape \(n, 2\)"):
        fit_surrogate(*two(8), related=[(x[:, :1], y)])


def test_one_observation_is_enough_to_start_and_the_next_ones_set_the_scale():
    (x, y), related = campaign(300, 500, 0.01), [campaign(150, 0, 10)]
    surrogate = fit_surrogate(x[:1], y[:1], related=related, **SPACE)
    mean = surrogate.posterior(x[:, None]).mean.flatten()
    assert torch.corrcoef(torch.stack([mean, y[:, 0]]))[0, 1] > 0.9  # One value has no scale, but the order is known.
    assert rmse(surrogate.condition_on_observations(x[1:11], y[1:11]), x, y) < 0.05
    assert rmse(fit_surrogate(x[:11], y[:11], related=related, **SPACE), x, y) < 0.4 * y.std()
