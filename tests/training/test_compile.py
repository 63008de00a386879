"""fit(compile=True) against the eager path. One test runs the C++ compiler; the others run their graphs as they are."""

import random
import shutil
from collections import Counter
from functools import partial
from itertools import cycle

import numpy as np
import pytest
import torch
import torch._inductor
from gpytorch import constraints, means, variational
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from gpytorch.utils.grid import ScaleToBounds
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import DataLoader

from gpytorch_dekl import (
    DEKL,
    CategoricalLikelihood,
    CountLikelihood,
    Ensemble,
    FourierFeatures,
    HeteroscedasticGaussianLikelihood,
    LowRankVariationalDistribution,
    MLPEnsemble,
    PeriodicFeatures,
    fit,
)
from gpytorch_dekl._data.units import Units
from gpytorch_dekl.training._purity import _PURE
from gpytorch_dekl.training._units import ScaledNoise

pytestmark = pytest.mark.filterwarnings("error:compile=True")

NUM_ROWS, WIDTH, NUM_STEPS, NUM_NETWORKS = 32, 4, 6, 9


@pytest.fixture
def steps(monkeypatch):
    """Stand in for the C++ compiler, and count the steps that a trace took and the graphs that torch.compile ran."""
    counts, compile = Counter(), torch.compile

    def interpret(graph, examples, options):
        def run(*inputs):
            assert [each.stride() for each in inputs] == [each.stride() for each in examples]  # As compiled code does.
            counts["trace"] += 1
            return graph(*inputs)

        return torch.no_grad()(run)

    def guarded(function, options):
        def backend(graph, examples):
            return lambda *inputs: counts.update([function.__name__]) or graph(*inputs)

        return compile(function, backend=backend)

    monkeypatch.setattr(torch._inductor, "compile", interpret)
    monkeypatch.setattr(torch, "compile", guarded)
    yield counts
    torch.compiler.reset()


def trained(build, compile, **changes):
    """Fit what ``build`` makes of the same seeds: an objective, and the options of fit."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    mll, options = build()
    history = fit(mll, **{"epochs": 3, "batch_size": 16, "lr": 0.01} | options | changes, compile=compile)
    return history.train_loss, mll.state_dict(), torch.rand(1)


def assert_as_eager(build):
    torch.testing.assert_close(trained(build, True), trained(build, False), rtol=1e-8, atol=1e-9)


def rows():
    x = torch.randn(NUM_ROWS, WIDTH, dtype=torch.float64)
    return x, (x[:, 0] > 0).double()


def problem(*layers, options=lambda mll, data: {}, likelihood=GaussianLikelihood, batch_shape=()):
    learners = MLPEnsemble(WIDTH, (3,), num_learners=2, batch_shape=batch_shape)
    model = DEKL(nn.Sequential(*(make() for make in layers), learners), num_features=2)
    mll, data = VariationalELBO(likelihood(), model, num_data=NUM_ROWS).double(), rows()
    return mll, {"data": data} | options(mll, data)


def on_a_grid(shape, *layers):
    return nn.Sequential(nn.Unflatten(-1, shape), *layers, nn.Flatten())


LAYERS = [
    *(nn.Identity, nn.Dropout, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus, nn.Sigmoid),
    nn.Tanh,
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    lambda: FourierFeatures(WIDTH, WIDTH),
    lambda: nn.Sequential(PeriodicFeatures(WIDTH, 1), nn.Linear(2 * WIDTH, WIDTH)),
    lambda: Ensemble([nn.Linear(WIDTH, 2) for _ in range(2)], features_per_learner=2),
    lambda: on_a_grid((1, 4), nn.Conv1d(1, 4, 1), nn.MaxPool1d(2), nn.AvgPool1d(2)),
    lambda: on_a_grid((1, 2, 2), nn.Conv2d(1, 4, 1, padding=1), nn.MaxPool2d(2), nn.AvgPool2d(2)),
]
LIKELIHOODS = [
    (GaussianLikelihood, None),
    (lambda: GaussianLikelihood(noise_constraint=constraints.Interval(0.01, 2)), None),
    (lambda: GaussianLikelihood(noise_constraint=constraints.Positive()), None),
    (lambda: HeteroscedasticGaussianLikelihood(beta=0.5), 2),
    (lambda: CategoricalLikelihood(2), 2),
    (CountLikelihood, None),
]
FAMILIES = [
    (variational.CholeskyVariationalDistribution, "identity"),
    (variational.CholeskyVariationalDistribution, "optimal"),
    (variational.MeanFieldVariationalDistribution, "identity"),
    (variational.MeanFieldVariationalDistribution, "optimal"),
    (variational.DeltaVariationalDistribution, "identity"),
    (LowRankVariationalDistribution, "identity"),
    (LowRankVariationalDistribution, "optimal"),
]
MEANS = [means.ZeroMean, means.ConstantMean, partial(means.LinearMean, WIDTH)]


def one_cycle(mll, data):
    optimizer = AdamW(mll.parameters())
    return {"optimizer": optimizer, "scheduler": lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=NUM_STEPS)}


def pauses(mll, data):
    optimizer = Adam(mll.parameters(), lr=0.05)
    return {"optimizer": optimizer, "scheduler": lr_scheduler.LambdaLR(optimizer, lambda step: step % 2)}


def two_optimisers(mll, data):
    first, *others = mll.parameters()
    return {"optimizer": [Adam([first]), Adam(others, amsgrad=True, weight_decay=0.1)], "max_grad_norm": 0.1}


def loader(mll, data):
    return {"data": DataLoader(list(zip(*data, strict=True)), batch_size=16, shuffle=True)}


OPTIONS = [one_cycle, pauses, two_optimisers, loader, lambda mll, data: {"validation": data}]


def dealt(choices, seed, count=1):
    """Deal from a shuffled pack, so that a few networks hold every choice."""
    pack = cycle(random.Random(len(choices)).sample(choices, len(choices)))
    return [next(pack) for _ in range((seed + 1) * count)][-count:]


def generated(seed):
    [(likelihood, num_outputs)], [(family, prior)] = dealt(LIKELIHOODS, seed), dealt(FAMILIES, seed)
    [mean], [options] = dealt(MEANS, seed // 2), dealt(OPTIONS, seed)
    layers = [make() for make in dealt(LAYERS, seed, 2)]
    network = nn.Sequential(nn.Linear(WIDTH, WIDTH), *layers, MLPEnsemble(WIDTH, (3,), num_learners=2))
    settings = {"num_outputs": num_outputs, "mean_module": mean(), "variational_family": family, "weight_prior": prior}
    mll = VariationalELBO(likelihood(), DEKL(network, num_features=2, **settings), num_data=NUM_ROWS).double()
    data = rows()
    return mll, {"data": data} | options(mll, data)


@pytest.mark.parametrize("seed", range(NUM_NETWORKS))
def test_a_generated_network_is_traced_and_trains_as_it_does_eagerly(seed, steps):
    assert_as_eager(partial(generated, seed))
    assert steps["trace"] == NUM_STEPS - 1


def test_a_fit_with_no_epochs_is_traced_with_its_units(steps):
    def build():
        mll, options = problem()
        return mll, options | {"epochs": None, "callback": lambda history: len(history) == 3}

    assert_as_eager(build)
    assert steps["trace"] > 0


def test_the_generated_networks_hold_every_module_that_counts_as_pure():
    met = {type(module) for seed in range(NUM_NETWORKS) for module in generated(seed)[0].modules()}
    met |= {Units, ScaledNoise}  # A fit with no epochs adds them.
    assert {kind for kind in _PURE if issubclass(kind, nn.Module)} <= met


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs a C++ compiler")
def test_a_compiled_fit_has_the_eager_fits_parameters():
    # The second dropout meets rows that lie by columns, and draws its mask in that order.
    assert_as_eager(partial(problem, nn.Dropout, partial(PeriodicFeatures, WIDTH, 0), nn.Dropout))


def test_batches_may_have_any_layout_in_memory(steps):
    def by_rows_then_by_columns(mll, data):
        (x, y), (other_x, other_y) = zip(*(part.chunk(2) for part in data), strict=True)
        return {"data": DataLoader([(x, y), (other_x.T.contiguous().T, other_y)], batch_size=None)}

    assert_as_eager(partial(problem, nn.Dropout, options=by_rows_then_by_columns))
    assert steps["trace"] == NUM_STEPS - 1


def test_a_batch_of_models_with_more_shapes_of_minibatch_than_are_traced(steps):
    def options(mll, data):
        batches = list(zip(*(part.split([16, 10, 6]) for part in data), strict=True))
        return {"data": DataLoader(batches, batch_size=None), "validation": data, "max_grad_norm": 0.1}

    likelihood = partial(GaussianLikelihood, batch_shape=torch.Size([2]))
    assert_as_eager(partial(problem, options=options, likelihood=likelihood, batch_shape=(2,)))
    assert steps["trace"] == 6


def test_a_fit_that_ctrl_c_stopped_resumes_from_its_checkpoint(steps, tmp_path):
    def interrupt(history):
        if len(history) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(problem, True, checkpoint=tmp_path / "run", callback=interrupt)
    resumed = trained(problem, True, checkpoint=tmp_path / "run")
    torch.testing.assert_close(resumed, trained(problem, False), rtol=1e-8, atol=1e-9)
    assert steps["trace"] == 6


class Unruly(nn.Tanh):
    """A subclass of a pure layer that counts, branches, reads a buffer and draws outside torch."""

    def __init__(self):
        super().__init__()
        self.rng, self.calls = np.random.default_rng(0), 0
        self.register_buffer("gain", torch.tensor(1.0))

    def forward(self, x):
        noise = torch.from_numpy(np.random.randn(WIDTH) + self.rng.normal(size=WIDTH)) * random.random()
        self.calls += 1
        self.gain.mul_(0.9)
        return (x if x.sum() > 0 else -x) * self.gain.item() + noise / self.calls


def test_impure_layers_go_through_torch_compile(steps):
    assert_as_eager(
        partial(problem, Unruly, partial(nn.BatchNorm1d, WIDTH, momentum=None), partial(ScaleToBounds, -1, 1))
    )
    assert (steps["trace"], steps["loss"] > 0) == (0, True)


def test_torch_compile_follows_a_callback_that_adds_a_hook(steps):
    def options(mll, data):
        layer = mll.model.feature_network[0]
        return {"callback": lambda history: layer.register_forward_hook(lambda _, x, y: 2 * y) is None}

    assert_as_eager(partial(problem, nn.Softsign, options=options))
    assert steps["trace"] == 0
    assert steps["loss"] >= NUM_STEPS - 1  # Older compilers cut this loss into several graphs.


class Decays(lr_scheduler.StepLR):
    def step(self):
        self.optimizer.param_groups[0]["weight_decay"] += 0.1


def set_item(container, key, value):
    container[key] = value


# Each takes the objective, its network and the optimiser. A hook returns its handle.
CHANGES = {
    "layer": lambda mll, network, adam: set_item(network, 1, nn.Tanh()),
    "rate of dropout": lambda mll, network, adam: setattr(network[1], "p", 0.1),
    "beta": lambda mll, network, adam: setattr(mll, "beta", 10.0),
    "frozen layer": lambda mll, network, adam: network[0].requires_grad_(False),
    "new parameter": lambda mll, network, adam: setattr(network[0], "bias", nn.Parameter(network[0].bias + 1)),
    "forward": lambda mll, network, adam: setattr(network[1], "forward", torch.sin),
    "weight decay": lambda mll, network, adam: set_item(adam.param_groups[0], "weight_decay", 1.0),
    "Adam's state": lambda mll, network, adam: adam.state.clear(),
    "layer's hook": lambda mll, network, adam: network[0].register_forward_hook(lambda _, x, y: 2 * y),
    "gradient's hook": lambda mll, network, adam: network[0].bias.register_hook(torch.neg),
    "optimiser's hook": lambda mll, network, adam: adam.register_step_pre_hook(lambda *_: network.zero_grad()),
    "global hook": lambda mll, network, adam: nn.modules.module.register_module_forward_hook(lambda *_: None),
}


@pytest.fixture
def traced(monkeypatch):
    """Only record which steps are given to the trace."""
    batches = []

    def step(self, batch):
        batches.append(batch)
        return self._stepper.step(self._loss, batch)

    monkeypatch.setattr("gpytorch_dekl.training._trace.TracedStep.__call__", step)
    monkeypatch.setattr(torch, "compile", lambda function, options: function)
    return batches


@pytest.mark.parametrize("change", CHANGES)
def test_the_trace_ends_when_a_callback_changes_what_it_holds(change, traced, request):
    mll, options = problem(partial(nn.Linear, WIDTH, WIDTH), nn.Dropout)
    adam = Adam(mll.parameters())

    def callback(history):
        if len(history) == 2:
            handle = CHANGES[change](mll, mll.model.feature_network, adam)
            request.addfinalizer(getattr(handle, "remove", lambda: None))

    fit(mll, **options, epochs=4, batch_size=16, optimizer=adam, callback=callback, compile=True)
    assert len(traced) == 3


def nested_scheduler(mll, data):
    adam = Adam(mll.parameters())
    return {"optimizer": adam, "scheduler": lr_scheduler.ChainedScheduler([Decays(adam, 1)])}


def trained_inputs(mll, data):
    return {"optimizer": Adam([data[0].requires_grad_(), *mll.parameters()])}


@pytest.mark.parametrize(
    "options", [nested_scheduler, trained_inputs, lambda mll, data: {"optimizer": SGD(mll.parameters())}]
)
def test_a_step_that_reaches_beyond_the_list_is_not_traced(options, traced):
    trained(partial(problem, options=options), True)
    assert not traced


def test_a_callback_may_edit_values_in_place(steps):
    def options(mll, data):
        def callback(history):
            mll.model.feature_network[0].amplitude.mul_(0.5)
            mll.likelihood.noise = 0.1 * len(history)

        return {"callback": callback}

    assert_as_eager(partial(problem, partial(FourierFeatures, WIDTH, WIDTH), options=options))
    assert steps["trace"] == NUM_STEPS - 1


def test_another_likelihood_trains_eagerly_with_one_warning():
    with pytest.warns(UserWarning, match="count likelihood") as caught:
        assert_as_eager(partial(problem, likelihood=BernoulliLikelihood))
    assert [each.filename for each in caught] == [__file__]


def test_without_a_compiler_the_fit_is_eager(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    no_compiler = torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")})
    with no_compiler, pytest.warns(UserWarning, match=r"C\+\+ compiler") as caught:
        assert_as_eager(problem)
    assert sum(each.category is UserWarning for each in caught) == 1
