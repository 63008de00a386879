"""fit(compile=True) against the eager path. One test compiles; the others run the traced graph as it is."""

import random
import shutil

import pytest
import torch
import torch._inductor
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from helpers import needs_torch
from torch import nn
from torch.optim import lr_scheduler
from torch.torch_version import TorchVersion
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_dekl import (
    DEKL,
    CategoricalLikelihood,
    CountLikelihood,
    HeteroscedasticGaussianLikelihood,
    MLPEnsemble,
    fit,
)

NUM_ROWS = 40


@pytest.fixture
def calls(monkeypatch):
    """Stand in for the C++ compiler, and record the graph behind each step."""
    graphs = []

    def interpret(graph, example_inputs, options):
        return torch.no_grad()(lambda *inputs: graphs.append(graph) or graph(*inputs))

    monkeypatch.setattr(torch._inductor, "compile", interpret)
    return graphs


def problem(kind="gaussian", front=None, batch_shape=()):
    torch.manual_seed(0)
    x = torch.randn(NUM_ROWS, 3, dtype=torch.float64)
    y, labels = x[:, 0].sin(), (x[:, 0] > 0).double()
    likelihood, num_outputs, y = {
        "gaussian": (GaussianLikelihood(batch_shape=torch.Size(batch_shape)), None, y),
        "heteroscedastic": (HeteroscedasticGaussianLikelihood(beta=0.5), 2, y),
        "categorical": (CategoricalLikelihood(3), 3, labels.long()),
        "count": (CountLikelihood(), None, 3 * labels),
        "bernoulli": (BernoulliLikelihood(), None, labels),
    }[kind]
    learners = MLPEnsemble(3, (4,), num_learners=2, batch_shape=batch_shape)
    network = learners if front is None else nn.Sequential(front(), learners)
    model = DEKL(network, num_features=2, num_outputs=num_outputs)
    return VariationalELBO(likelihood, model, num_data=NUM_ROWS).double(), (x, y)


def trained(compile, *, options=lambda mll, data: {}, **which):
    mll, data = problem(**which)
    settings = {"data": data, "epochs": 3, "batch_size": 16, "lr": 0.01} | options(mll, data)
    return fit(mll, **settings, compile=compile).train_loss, mll.state_dict()


def assert_as_eager(**which):
    torch.testing.assert_close(trained(True, **which), trained(False, **which), rtol=1e-9, atol=1e-10)


@needs_torch("2.7")
@pytest.mark.skipif(shutil.which("g++") is None, reason="needs a C++ compiler")
@pytest.mark.filterwarnings("error:compile=True")
def test_a_compiled_fit_has_the_eager_fits_parameters():
    assert_as_eager(options=lambda mll, data: {"batch_size": 20}, front=nn.Dropout)


@needs_torch("2.7")
@pytest.mark.parametrize("kind", ["gaussian", "heteroscedastic", "categorical", "count"])
def test_each_likelihood_with_a_short_last_batch(kind, calls):
    assert_as_eager(kind=kind)
    assert (len(calls), len(set(calls))) == (8, 2)


def one_cycle(mll, data):
    optimizer = torch.optim.AdamW(mll.parameters())
    return {"optimizer": optimizer, "scheduler": lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)}


def pauses(mll, data):
    optimizer = torch.optim.Adam(mll.parameters(), lr=0.05)
    return {"optimizer": optimizer, "scheduler": lr_scheduler.LambdaLR(optimizer, lambda step: step % 2)}


def two_optimisers(mll, data):
    sgd = torch.optim.SGD(mll.model.parameters(), lr=0.01, momentum=0.9)
    return {"optimizer": [sgd, torch.optim.Adam(mll.likelihood.parameters())], "max_grad_norm": 0.1}


def loader(mll, data):
    return {"data": DataLoader(TensorDataset(*data), batch_size=16, shuffle=True)}


@needs_torch("2.7")
@pytest.mark.parametrize("options", [one_cycle, pauses, two_optimisers, loader])
def test_the_options_of_fit(options, calls):
    assert_as_eager(options=options, front=lambda: nn.BatchNorm1d(3))
    assert len(calls) == 8


@needs_torch("2.7")
def test_a_batch_of_models_with_validation(calls):
    assert_as_eager(options=lambda mll, data: {"validation": data, "max_grad_norm": 0.1}, batch_shape=(2,))
    assert len(calls) == 8


@needs_torch("2.7")
def test_a_fit_that_ctrl_c_stopped_resumes_from_its_checkpoint(calls, tmp_path):
    def interrupt(history):
        if len(history) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(True, options=lambda mll, data: {"checkpoint": tmp_path / "run", "callback": interrupt})
    resumed = trained(True, options=lambda mll, data: {"checkpoint": tmp_path / "run"})
    torch.testing.assert_close(resumed, trained(False), rtol=1e-9, atol=1e-10)
    assert len(calls) == 10


class Branches(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


class Draws(nn.Module):
    def forward(self, x):
        return x + 0 * random.random()


def anneal(mll, data):
    return {"callback": lambda history: setattr(mll, "beta", 10.0 * len(history))}


@needs_torch("2.7")
@pytest.mark.parametrize(
    ("which", "reason"),
    [
        ({"kind": "bernoulli"}, "count likelihood"),
        ({"front": Branches}, "data-dependent"),
        ({"front": Counts}, "a step changes .*calls"),
        ({"front": Draws}, "outside torch"),
        ({"options": anneal}, "beta changed"),
    ],
)
def test_where_it_cannot_apply_one_warning_says_why(which, reason, calls):
    with pytest.warns(UserWarning, match=reason) as caught:
        assert_as_eager(**which)
    assert len(caught) == 1


@needs_torch("2.7")
def test_without_a_compiler_the_fit_is_eager(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    no_compiler = torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")})
    with no_compiler, pytest.warns(UserWarning, match=r"C\+\+ compiler") as caught:
        assert_as_eager()
    assert sum(each.category is UserWarning for each in caught) == 1


def test_on_an_old_torch_the_fit_is_eager_and_can_be_saved(calls, monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.4.0"))
    with pytest.warns(UserWarning, match=r"needs torch 2\.7"):
        result = trained(True, options=lambda mll, data: {"checkpoint": tmp_path / "run"})
    torch.testing.assert_close(result, trained(False))
    assert not calls
