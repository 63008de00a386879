"""What experimenters bring to the surrogate, against known truths."""

from itertools import product

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, PosteriorMean
from botorch.optim import optimize_acqf_discrete, optimize_acqf_mixed
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.variational import MeanFieldVariationalDistribution
from helpers import needs_data
from torch import nn
from torch.testing import assert_close

from examples.datasets import load_uci
from gpytorch_dekl import DEKL, DEKLKernel, MLPEnsemble
from gpytorch_dekl.botorch import DEKLSurrogate, _exploration, _search_prior, _space, fit_surrogate
from gpytorch_dekl.models import KernelFeatures, Matern

SQUARE = torch.tensor([[0.0, 0], [1, 1]], dtype=torch.float64)
LEVEL_EFFECTS = torch.tensor([0.0, 2, -1, 3, -2, 1], dtype=torch.float64)


def points(count, width=2):
    return torch.rand(count, width, dtype=torch.float64)


def smooth(X):
    return (3 * X[:, :1]).sin() + X[:, 1:2].square()


def mean(surrogate, X):
    return surrogate.posterior(X).mean


def error(surrogate, X, truth=smooth):
    return (mean(surrogate, X) - truth(X)).square().mean(0).sqrt()


def with_level(X):
    return LEVEL_EFFECTS[X[:, 1:].long()] - 4 * (X[:, :1] - 0.3).square()


def mixed_points(count, num_levels=6):
    return torch.cat([points(count, 1), torch.arange(count)[:, None] % num_levels], dim=-1)


def test_levels_have_no_order_and_both_optimisers_find_the_best():
    X, bounds = mixed_points(24), torch.tensor([[0.0, 0], [1, 5]], dtype=torch.float64)
    surrogate = fit_surrogate(X, with_level(X), bounds=bounds, cat_dims=[-1])
    assert error(surrogate, mixed_points(60), with_level) < 0.15
    levels = [{1: float(level)} for level in range(6)]
    best, _ = optimize_acqf_mixed(PosteriorMean(surrogate), bounds, 1, 2, levels, raw_samples=16)
    assert best[0].tolist() == pytest.approx([0.3, 3], abs=0.1)
    grid = X.new_tensor(list(product([0.0, 0.3, 0.9], range(6))))
    best, _ = optimize_acqf_discrete(LogExpectedImprovement(surrogate, with_level(X).max()), 1, grid)
    assert best[0].tolist() == [0.3, 3]


def test_untried_levels_are_unknown_and_learned_one_at_a_time():
    X, new = mixed_points(16, num_levels=3), torch.tensor([[0.3, 3], [0.3, 4]], dtype=torch.float64)
    surrogate = fit_surrogate(X, with_level(X), cat_dims=[1])
    before = surrogate.posterior(new).variance
    assert (before > 20 * surrogate.posterior(X).variance.max()).all()
    after = surrogate.condition_on_observations(new[:1], with_level(new[:1])).posterior(new)
    assert after.mean[0].item() == pytest.approx(3, abs=0.1)
    assert after.variance[1] > 0.5 * before[1]


@pytest.mark.parametrize("count", [40, 120])
def test_known_noise_decides_which_rows_are_believed(count):
    X, test = points(count), points(100)
    stddev = torch.tensor([[0.01], [3.0]], dtype=torch.float64).repeat(count // 2, 1)
    Y = smooth(X) + stddev * torch.randn_like(stddev)
    assert error(fit_surrogate(X, Y, train_Yvar=stddev.square(), bounds=SQUARE), test) < 0.05
    assert error(fit_surrogate(X, Y, bounds=SQUARE), test) > 0.1


@pytest.mark.filterwarnings("ignore:The outcome")
def test_a_wild_result_that_is_known_to_be_noisy_does_not_set_the_scale():
    X, first = points(20), torch.tensor(0)
    Y, variances = smooth(X).index_fill(0, first, 4321), torch.zeros_like(smooth(X)).index_fill(0, first, 1e8)
    assert error(fit_surrogate(X, Y, train_Yvar=variances, bounds=SQUARE), points(100)) < 0.05


@pytest.mark.parametrize("variance", [0.0, 0.3, torch.nan])
def test_conditioning_with_known_noise_is_bayes_rule(variance):
    X, new = points(6), points(1) + 1
    surrogate = fit_surrogate(X, smooth(X), train_Yvar=torch.full_like(smooth(X), 0.01), bounds=SQUARE)
    before, noise = surrogate.posterior(new), new.new_full((1, 1), variance)
    after = surrogate.condition_on_observations(new, before.mean + 0.2, noise=noise).posterior(new)
    gain = before.variance / (before.variance + noise.nan_to_num(0.01))
    assert_close(after.mean, before.mean + 0.2 * gain, rtol=0, atol=1e-4)
    assert_close(after.variance, (1 - gain) * before.variance, rtol=0, atol=1e-4)


@pytest.mark.parametrize("count", [250, 450, 700])
def test_noise_free_rows_keep_honest_intervals_however_many_there_are_to_a_feature(count):
    def rough(X):
        return (9 * X).sin().sum(-1, keepdim=True) + (X[:, :1] > 0.5)

    X, test = points(count, 4), points(500, 4)
    posterior = fit_surrogate(X, rough(X), train_Yvar=torch.zeros_like(rough(X)), num_steps=1).posterior(
        test, observation_noise=True
    )
    z = (posterior.mean - rough(test)) / posterior.variance.sqrt()
    assert 0.6 < z.std() < 1.4


def test_the_members_join_where_they_predict_better():
    def kinked(X):
        return (X[:, :4].sum(-1, keepdim=True) - X[:, 4:].sum(-1, keepdim=True)).abs()

    X, test = points(400, 8), points(300, 8)
    trained, untrained = (fit_surrogate(X, kinked(X), num_steps=steps) for steps in (300, 1))
    assert error(trained, test, kinked) < 0.6 * error(untrained, test, kinked)


@pytest.mark.parametrize("count", [30, 120])
def test_a_missing_outcome_leaves_the_others_of_its_row_in_use(count):
    def both(X):
        return torch.cat([smooth(X), 1e6 * (1 - X[:, :1].square())], dim=-1)

    X, test = points(count), points(100)
    Y = both(X)
    Y[::3, 0] = Y[1::3, 1] = Y[2] = torch.nan
    assert (error(fit_surrogate(X, Y, train_Yvar=Y * 0, bounds=SQUARE), test, both) < 0.1 * both(test).std(0)).all()


@pytest.mark.parametrize("is_fantasy", [False, True])
def test_conditioning_on_a_missing_outcome_changes_only_the_others(is_fantasy):
    X, new = points(5), points(1) + 1
    surrogate = fit_surrogate(X, X, bounds=SQUARE)
    Y = new.new_tensor([[torch.nan, 0.5]])
    before = surrogate.posterior(new)
    after = surrogate.condition_on_observations(new.clone().requires_grad_(is_fantasy), Y).posterior(new)
    assert_close((after.mean[:, 0], after.variance[:, 0]), (before.mean[:, 0], before.variance[:, 0]))
    assert after.mean[0, 1].item() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("start", "step"), [(0, 1), (0, 1e-9), (0, -3e9), (300, 1e-3), (1e-12, 5)])
def test_after_equal_outcomes_a_different_one_is_believed(start, step):
    X, new = 0.7 * points(10), 0.9 + 0.1 * points(1)
    Y, found = torch.full_like(X[:, :1], start), new.new_tensor([[start + step]])
    conditioned = fit_surrogate(X, Y, bounds=SQUARE).condition_on_observations(new, found)
    refitted = fit_surrogate(torch.cat([X, new]), torch.cat([Y, found]), bounds=SQUARE)
    for surrogate in (conditioned, refitted):
        assert (mean(surrogate, new).item() - start) / step == pytest.approx(1, abs=0.1)
        assert ((mean(surrogate, X) - start) / step).abs().max() < 0.1
        assert 0.05 < surrogate.posterior(SQUARE.diag()[None]).variance.sqrt() / abs(step) < 3


def test_one_flat_outcome_beside_one_that_varies():
    X, new = 0.7 * points(10), 0.9 + 0.1 * points(1)
    surrogate = fit_surrogate(X, torch.cat([smooth(X), 0 * smooth(X)], dim=-1), bounds=SQUARE)
    surrogate = surrogate.condition_on_observations(new, torch.cat([smooth(new), 1e-6 * smooth(new)], dim=-1))
    assert_close(mean(surrogate, new)[:, 1:], 1e-6 * smooth(new), rtol=0.1, atol=0)


@pytest.mark.parametrize("center", [0.15, 0.5, 0.85])
def test_a_bowl_in_many_dimensions_is_found_wherever_it_lies(center):
    def bowl(X):
        return -(X - center).square().sum(-1, keepdim=True)

    X, test = points(40, 15), points(200, 15)
    assert error(fit_surrogate(X, bowl(X)), test, bowl) < 0.35 * bowl(test).std()


@pytest.mark.parametrize("kind", ["levels", "two outcomes", "fantasy", "own model", "diagonal q"])
def test_a_file_holds_all_that_predicts_and_conditions(kind, tmp_path):
    X = mixed_points(12)
    Y = with_level(X).expand(-1, 2 if kind == "two outcomes" else 1)
    surrogate = fit_surrogate(X[:8], Y[:8], cat_dims=[1])
    if kind == "fantasy":
        surrogate = surrogate.condition_on_observations(X[8:9], Y[9:].unsqueeze(-1))
    if kind == "own model":
        surrogate = DEKLSurrogate(DEKL(MLPEnsemble(2)), GaussianLikelihood()).double()
    if kind == "diagonal q":
        model = DEKL(MLPEnsemble(2, activation=nn.Tanh), variational_family=MeanFieldVariationalDistribution)
        surrogate = DEKLSurrogate(model, GaussianLikelihood()).double()
    surrogate.save(tmp_path / "surrogate.pt")
    ours, theirs = (
        each.condition_on_observations(X[9:], Y[9:], noise=0.1 * Y[9:].abs()).posterior(X, observation_noise=True)
        for each in (DEKLSurrogate.load(tmp_path / "surrogate.pt"), surrogate)
    )
    assert_close((ours.mean, ours.variance), (theirs.mean, theirs.variance))


def numbers_in(content):
    if isinstance(content, dict):
        content = list(content.values())
    if isinstance(content, list | tuple):
        return torch.cat([torch.zeros(0), *map(numbers_in, content)])
    is_number = isinstance(content, torch.Tensor | float)
    return torch.as_tensor(content, dtype=torch.float64).flatten() if is_number else torch.zeros(0)


def stored(surrogate, folder):
    surrogate.save(folder / "surrogate.pt")
    return numbers_in([torch.load(folder / "surrogate.pt", weights_only=True), surrogate.state_dict()])


@pytest.mark.parametrize("seed", range(4))
def test_no_stored_number_is_one_rows(seed, tmp_path):
    torch.manual_seed(seed)
    X = 1e3 * (1 + points(20 + 5 * seed, 1 + seed))
    Y = 1e4 * (1 + points(len(X), 1 + seed % 2))
    variances = 1e8 * (1 + torch.rand_like(Y))  # Wider than the outcomes, so that they set the scale.
    surrogate = fit_surrogate(X[1:], Y[1:], train_Yvar=variances[1:] if seed < 2 else None)
    surrogate = surrogate.condition_on_observations(X[:1], Y[:1])

    low, high = X[1:].aminmax(dim=0)
    secrets = numbers_in([X, Y, variances, variances.sqrt(), (low + high) / 2, (high - low) / 12**0.5])
    numbers = stored(surrogate, tmp_path)
    assert not any(torch.isclose(numbers, secret, rtol=1e-9).any() for secret in secrets)


def test_the_first_result_after_a_flat_start_and_the_highest_level_are_not_stored(tmp_path):
    X, found = mixed_points(8, num_levels=3), points(1, 1)
    surrogate = fit_surrogate(X, 0 * X[:, :1], cat_dims=[1]).condition_on_observations(mixed_points(1), found)
    assert not torch.isclose(stored(surrogate, tmp_path), found, rtol=1e-9).any()
    X[0, 1] = 7
    assert fit_surrogate(X, 0 * X[:, :1], cat_dims=[1]).model.num_features == surrogate.model.num_features


@pytest.mark.parametrize("m", [1, 2])
def test_observations_with_gradients_are_stored_as_any_others(m, tmp_path):
    X = points(12)
    surrogate = fit_surrogate(X[:8], X[:8, :m], bounds=SQUARE)
    plain = surrogate.condition_on_observations(X[8:10], X[8:10, :m])
    tracked = surrogate.condition_on_observations(X[8:10].clone().requires_grad_(), X[8:10, :m])
    assert_close(stored(tracked, tmp_path), stored(plain, tmp_path))

    fantasy = tracked.condition_on_observations(X[10:], torch.rand(3, 2, m, dtype=torch.float64))
    fantasy.save(tmp_path / "fantasy.pt")
    ours, theirs = DEKLSurrogate.load(tmp_path / "fantasy.pt").posterior(X), fantasy.posterior(X)
    assert_close((ours.mean, ours.variance), (theirs.mean, theirs.variance))


class Doubled(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)


def with_kernel(**options):
    model = DEKL(MLPEnsemble(2))
    model.covar_module = DEKLKernel(model.feature_network, **options)
    return model


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: DEKL(nn.Linear(2, 3)), "Linear"),
        (lambda: DEKL(Doubled(MLPEnsemble(2)), num_features=5), "Doubled"),
        (lambda: DEKL(MLPEnsemble(2, activation=nn.ELU)), "ELU"),
        (lambda: DEKL(MLPEnsemble(2, activation=lambda: nn.GELU("tanh"))), "GELU"),
        (lambda: DEKL(MLPEnsemble(2, batch_shape=[2])), "batch"),
        (lambda: with_kernel(weight_covariance=4 * torch.eye(5)), "kernel"),
        (lambda: with_kernel(active_dims=[1, 0]), "kernel"),
    ],
)
def test_a_model_that_no_file_can_hold_is_refused(tmp_path, build, name):
    with pytest.raises(TypeError, match=f"cannot hold the {name}"):
        DEKLSurrogate(build(), GaussianLikelihood()).save(tmp_path / "surrogate.pt")
    assert not list(tmp_path.iterdir())


@needs_data("uci_energy.txt")
def test_a_simulators_fine_detail_does_not_pass_for_noise():
    X, y = load_uci("energy")
    errors = []
    for seed in range(5):
        torch.manual_seed(seed)
        known, test = torch.randperm(len(y)).tensor_split([90])
        surrogate = fit_surrogate(X[known], y[known, None], bounds=torch.stack(X.aminmax(dim=0)))
        errors.append((surrogate.posterior(X[test, None]).mean.flatten() - y[test]).square().mean().sqrt())
    assert torch.stack(errors).max() < 2  # The smooth explanation leaves about 2.7.


def test_detail_that_the_features_cannot_hold_counts_as_noise():
    X, frequencies = points(1600, 4), 25 * torch.randn(4, 30).double()
    detail = (X @ frequencies).sin().sum(-1, keepdim=True) / 4
    Y = 2 * X[:, :1] + detail
    posterior = fit_surrogate(X[:1200], Y[:1200], num_steps=1).posterior(X[1200:, None], observation_noise=True)
    errors = Y[1200:] - posterior.mean[:, 0]
    assert errors.std() < 1.15 * detail.std()
    assert 0.85 < (errors / posterior.variance[:, 0].sqrt()).std() < 1.15


@pytest.mark.parametrize("edge", [_exploration._FEW_ROWS, 99, _search_prior._MAX_ROWS])
def test_one_more_row_changes_little(edge):
    def kinked(X):
        return (X[:, :1] + X[:, 1:2] - X[:, 2:]).abs()

    X, test = points(edge + 1, 3), points(300, 3)
    Y, found = kinked(X) + 0.05 * torch.randn(edge + 1, 1), []
    for count in (edge, edge + 1):
        torch.manual_seed(1)
        found.append(fit_surrogate(X[:count], Y[:count], num_steps=60).posterior(test[:, None], observation_noise=True))
    fewer, more = found
    assert ((more.mean - fewer.mean) / fewer.variance.sqrt()).square().mean().sqrt() < 0.5
    assert (more.variance / fewer.variance).sqrt().median().item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("highest", [_space._LEVEL_BLOCK - 1, _space._LEVEL_BLOCK, _space._MAX_LEVELS - 1])
def test_a_level_is_learned_whatever_its_code(highest):
    def recoded(X):
        return X.masked_fill(X == 5, highest)

    X, test = mixed_points(36), mixed_points(60)
    surrogate = fit_surrogate(recoded(X), with_level(X), cat_dims=[1])
    assert error(surrogate, recoded(test), lambda _: with_level(test)) < 0.15


def test_a_surrogate_of_one_run_learns_the_whole_space_by_conditioning():
    X = points(100)
    surrogate = fit_surrogate(X[:1], smooth(X[:1]), bounds=SQUARE)
    assert error(surrogate.condition_on_observations(X[1:], smooth(X[1:])), points(200)) < 0.05
    block = next(part for part in surrogate.modules() if isinstance(part, KernelFeatures))
    assert torch.cdist(block.landmarks, 12**0.5 * (X[:1] - 0.5)).min() > 1e-3


def test_noise_free_rows_of_many_levels_keep_honest_intervals():
    X = torch.randint(8, (440, 4)).double()
    pairs = torch.randn(3, 8, 8).double()
    Y = sum(pairs[place, X[:, place].long(), X[:, place + 1].long()] for place in range(3))[:, None]
    posterior = fit_surrogate(X[:50], Y[:50], train_Yvar=0 * Y[:50], cat_dims=range(4)).posterior(X[50:, None])
    errors = Y[50:] - posterior.mean[:, 0]
    assert errors.std() < 1.05 * Y.std()
    assert (errors / posterior.variance[:, 0].sqrt()).std() < 1.3


def test_the_kernel_stays_definite_at_the_shortest_length_scales_that_a_fit_tries():
    inputs = torch.cat([(3 * points(200, 1)).floor() * 1.3, points(200, 1)], dim=-1)
    kernel = Matern(2).double().initialize(raw_lengthscale=torch.full((1, 2), -1e3))
    assert torch.linalg.eigvalsh(kernel(inputs).to_dense()).min() > -1e-9
