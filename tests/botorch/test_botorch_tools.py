"""SingleTaskDEKL in BoTorch's cross-validation, and in the real Ax client."""

import subprocess
import sys

import pytest
import torch
from botorch.cross_validation import batch_cross_validation, gen_loo_cv_folds
from botorch.models.transforms import Log, Normalize, Standardize
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch.testing import assert_close

from gpytorch_dekl.botorch import SingleTaskDEKL, fit_surrogate


def data(count=6, m=1):
    X = torch.rand(count, 2, dtype=torch.float64)
    return X, torch.stack([1 + X.sum(-1), 100 * X[:, 0].cos()], dim=-1)[:, :m]


@pytest.mark.parametrize(("m", "has_noise"), [(1, False), (2, True)])
def test_cross_validation_is_one_fit_for_each_fold(m, has_noise):
    X, Y = data(m=m)
    folds = gen_loo_cv_folds(X, Y, 1e-3 * Y if has_noise else None)
    torch.manual_seed(1)
    found = batch_cross_validation(SingleTaskDEKL, ExactMarginalLogLikelihood, folds, observation_noise=True).posterior
    torch.manual_seed(1)
    for fold in range(len(X)):
        noise = folds.train_Yvar[fold] if has_noise else None
        alone = fit_surrogate(folds.train_X[fold], folds.train_Y[fold], train_Yvar=noise)
        expected = alone.posterior(folds.test_X[fold], observation_noise=True)
        assert_close((found.mean[fold], found.variance[fold]), (expected.mean, expected.variance))


def test_transforms():
    (X, Y), bounds = data(15), torch.tensor([[0.0, 0], [50, 50]], dtype=torch.float64)
    model = SingleTaskDEKL(50 * X, (5 * Y).exp(), None, Normalize(2, bounds=bounds), Log())
    test, truth = data(20)
    assert_close(model.posterior(50 * test).mean.log(), 5 * truth, rtol=0.03, atol=0)


def test_only_a_state_of_the_same_observations_is_loaded():
    X, Y = data()
    whole, again, part = SingleTaskDEKL(X, Y), SingleTaskDEKL(X, Y), SingleTaskDEKL(X[:3], Y[:3])
    before = part.posterior(X).mean
    for model in (again, part):
        model.load_state_dict(whole.state_dict())
    assert_close(again.posterior(X).mean, whole.posterior(X).mean)
    assert_close(part.posterior(X).mean, before)


@pytest.mark.parametrize(("earlier", "later"), [(0.25, 1e-4), (None, 1e-4), (1e-4, None), (0.01, 0.01)])
def test_a_warm_start_is_skipped_if_the_noise_has_changed(earlier, later):
    X, Y = data()
    old, new = (SingleTaskDEKL(X, Y, noise and torch.full_like(Y, noise)) for noise in (earlier, later))
    expected = (old if earlier == later else new).posterior(X).variance
    new.load_state_dict(old.state_dict())
    assert_close(new.posterior(X).variance, expected)


@pytest.mark.filterwarnings("ignore:Y holds")
@pytest.mark.parametrize("is_log", [False, True])
@pytest.mark.parametrize("is_later", [False, True])
def test_a_penalty_is_seen_before_the_outcome_transform(is_log, is_later):
    (X, Y), test = data(15), data(20)[0]
    failed, penalty = X.new_tensor([[2, 2]]), X.new_tensor([[-999]])

    def latent_mean(Y, transform):
        torch.manual_seed(1)
        known = (X, Y) if is_later else (torch.cat([X, failed]), torch.cat([Y, penalty]))
        model = SingleTaskDEKL(*known, outcome_transform=transform)
        posterior = (model.condition_on_observations(failed, penalty) if is_later else model).posterior(test)
        return posterior._posterior.mean if isinstance(transform, Log) else posterior.mean

    found = latent_mean(Y, Log() if is_log else Standardize(1))
    assert_close(found, latent_mean(Y.log() if is_log else Y, None), rtol=1e-4, atol=0)


def ax_client(ranges, objective, *, levels=None, constraints=None, num_sobol=0):
    pytest.importorskip("ax")
    from ax.adapter.registry import Generators
    from ax.api.client import Client
    from ax.api.configs import ChoiceParameterConfig, RangeParameterConfig
    from ax.generation_strategy.generation_strategy import GenerationStep, GenerationStrategy
    from ax.generators.torch.botorch_modular.surrogate import ModelConfig, SurrogateSpec

    parameters = [RangeParameterConfig(name, ends, "float") for name, ends in ranges.items()]
    for name, values in (levels or {}).items():
        parameters.append(ChoiceParameterConfig(name, values, "str", is_ordered=False))
    client = Client(random_seed=0)
    client.configure_experiment(parameters=parameters)
    client.configure_optimization(objective=objective, outcome_constraints=constraints)
    spec = SurrogateSpec(model_configs=[ModelConfig(botorch_model_class=SingleTaskDEKL)])
    options = {"surrogate_spec": spec}
    quick = {"model_gen_options": {"optimizer_kwargs": {"num_restarts": 2, "raw_samples": 32}}}
    steps = [GenerationStep(Generators.SOBOL, num_sobol, generator_kwargs={"seed": 0})] if num_sobol else []
    steps.append(GenerationStep(Generators.BOTORCH_MODULAR, -1, generator_kwargs=options, generator_gen_kwargs=quick))
    client.set_generation_strategy(strategy := GenerationStrategy(nodes=steps))
    return client, strategy


def report(client, X, Y):
    for (a, b), (loss,) in zip(X.tolist(), Y.tolist(), strict=True):
        client.complete_trial(client.attach_trial({"a": a, "b": b}), {"loss": (loss, 0.003)})
    torch.manual_seed(1)
    client.get_next_trials(1)


def predictions(client, X):
    return X.new_tensor([each["loss"] for each in client.predict([{"a": a, "b": b} for a, b in X.tolist()])])


def test_ax_passes_the_search_space_in_any_units():
    X, Y = data(8)
    test, found = data(10)[0], []
    for low, high in [(0, 1), (-3, 50)]:
        client, _ = ax_client(dict.fromkeys("ab", (low, high)), "-loss")
        report(client, low + (high - low) * (0.45 + 0.1 * X), Y)
        found.append(predictions(client, low + (high - low) * test))
    assert_close(*found, rtol=1e-3, atol=1e-3)


def test_ax_believes_the_best_result_of_a_minimisation():
    X = torch.cartesian_prod(*[torch.linspace(0.1, 0.9, 4, dtype=torch.float64)] * 2)
    Y = (2.3 + 0.003 * torch.randn_like(X[:, :1])).index_fill(0, torch.tensor(5), 0.3)
    client, _ = ax_client(dict.fromkeys("ab", (0, 1)), "-loss")
    report(client, X, Y)
    assert predictions(client, X)[5, 0] == pytest.approx(0.3, abs=0.1)


def test_a_saved_ax_client_goes_on_in_a_fresh_process(tmp_path):
    client, _ = ax_client(dict.fromkeys("ab", (0, 1)), "-loss")
    report(client, *data())
    client.save_to_json_file(path := str(tmp_path / "client.json"))
    script = (
        "import sys, gpytorch_dekl.botorch\n"
        "from ax.api.client import Client\n"
        "client = Client.load_from_json_file(sys.argv[1])\n"
        "client.get_next_trials(1)\n"
        "print(type(client._generation_strategy.adapter.generator.surrogate.model).__name__)"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert result.stdout.split()[-1:] == ["SingleTaskDEKL"], result.stderr


@pytest.mark.parametrize("constraints", [None, ["cost <= 4"]])
def test_a_few_rounds_of_ax(constraints):
    space = {"ranges": {"heat": (20, 120)}, "levels": {"base": ["a", "b", "c"]}}
    client, strategy = ax_client(objective="purity", constraints=constraints, num_sobol=7, **space)
    from ax.adapter.cross_validation import cross_validate

    for _ in range(10):
        ((trial, point),) = client.get_next_trials(1).items()
        purity = 90 + 3 * (point["base"] == "b") - ((point["heat"] - 70) / 20) ** 2
        costs = {"cost": (point["heat"] / 20, 0.01)} if constraints else {}
        client.complete_trial(trial, {"purity": purity, **costs})
    best, *_ = client.get_best_parameterization()
    assert best == {"heat": pytest.approx(70, abs=10), "base": "b"}
    assert any(isinstance(part, SingleTaskDEKL) for part in strategy.adapter.generator.surrogate.model.modules())
    assert len(cross_validate(strategy.adapter, folds=2)) >= 7
