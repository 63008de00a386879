"""Runs that are broken off and resumed."""

import multiprocessing
import os

import numpy as np
import pytest
import torch
from helpers import elbo, network, regression_data, state
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_dekl import DEKL, ExactLogEvidence, fit


def run(kind, *, seed=0, **options):
    torch.manual_seed(0)
    data, validation = regression_data(), regression_data()
    torch.manual_seed(seed)
    layers = nn.Linear(3, 8), nn.BatchNorm1d(8) if kind != "evidence" else nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2)
    mll = elbo(batch_shape=(3,)) if kind == "batch" else elbo(DEKL(nn.Sequential(*layers).double(), num_features=2))
    if kind == "evidence":
        mll = ExactLogEvidence(mll.likelihood, mll.model, chunk_size=20)
    if kind == "loader":
        data = DataLoader(TensorDataset(*data), 20, shuffle=True, generator=torch.Generator().manual_seed(seed))
    options = {"validation": validation, "epochs": 12, "batch_size": 16, "lr": 0.2, "patience": 4, **options}
    history = fit(mll, data, generator=torch.Generator().manual_seed(seed) if kind == "batch" else None, **options)
    return state(mll), history.train_loss, history.validation_loss, history.best_epoch


def interrupt(history):
    if len(history) == 5:
        raise KeyboardInterrupt


@pytest.mark.parametrize("kind", ["tensors", "loader", "batch", "evidence"])
def test_a_resumed_run_equals_an_unbroken_one(kind, tmp_path):
    expected, options = run(kind), {"checkpoint": tmp_path / "run.pt", "checkpoint_every": 2}
    with pytest.raises(KeyboardInterrupt):
        run(kind, callback=interrupt, **options)
    epochs = []
    for _ in range(2):  # The second call finds the run finished.
        resumed = run(kind, seed=1, callback=lambda history: epochs.append(len(history)), **options)
        assert_close(resumed, expected, rtol=0, atol=0)
    assert epochs == list(range(5, len(expected[1]) + 1))


class Tabled(lr_scheduler.LRScheduler):
    """Needs its array to stay an array, and its list a list."""

    def __init__(self, optimizer):
        self.table, self.used = np.linspace(0.1, 0.01, 9), []
        super().__init__(optimizer)

    def get_lr(self):
        self.used.append((2 * self.table)[self.last_epoch])
        return self.used[-1:]


SCHEDULERS = {
    "milestones": lambda adam: lr_scheduler.MultiStepLR(adam, np.array([1, 4])),
    "sequence": lambda adam: lr_scheduler.SequentialLR(
        adam, [lr_scheduler.ConstantLR(adam), lr_scheduler.MultiStepLR(adam, np.array([1]))], np.array([3])
    ),
    "cycle": lambda adam: lr_scheduler.OneCycleLR(adam, np.float64(0.1), total_steps=9),
    "plateau": lambda adam: lr_scheduler.ReduceLROnPlateau(adam, "max", np.float64(0.5), np.int64(0)),
    "own": Tabled,
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_with_numpy_values_resumes(kind, tmp_path):
    def train(epochs, checkpoint):
        torch.manual_seed(0)
        data, mll = regression_data(), elbo()
        adam = torch.optim.Adam(mll.parameters(), np.float64(0.01))
        fit(mll, data, epochs=epochs, optimizer=adam, scheduler=SCHEDULERS[kind](adam), checkpoint=checkpoint)
        return state(mll)

    train(2, tmp_path / "run.pt")
    assert_close(train(6, tmp_path / "run.pt"), train(6, None), rtol=0, atol=0)


def test_a_model_that_lacks_a_saved_runs_layer_is_refused(tmp_path):
    def train(layer):
        model = DEKL(nn.Sequential(nn.Linear(3, 2), nn.Tanh(), layer).double(), num_features=2)
        fit(elbo(model), data, epochs=1, checkpoint=tmp_path / "run.pt")

    data = regression_data()
    train(nn.Dropout())
    with pytest.raises(ValueError, match="other modules"):
        train(nn.Tanh())


def die_while_saving(path):
    torch.set_num_threads(1)
    save = torch.save

    def half_save(content, file):
        if len(content["losses"][0]) == 4:
            file.write(b"half")
            file.flush()
            os._exit(9)
        save(content, file)

    torch.save = half_save
    run("tensors", checkpoint=path)


def test_a_run_that_is_killed_while_it_writes_resumes(tmp_path):
    process = multiprocessing.get_context("spawn").Process(target=die_while_saving, args=(tmp_path / "run.pt",))
    process.start()
    process.join()
    assert process.exitcode == 9
    assert_close(run("tensors", seed=1, checkpoint=tmp_path / "run.pt"), run("tensors"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("tensors", {"lr": 0.1}, r"other lr \(0.2, not 0.1\)"),
        ("tensors", {"validation": regression_data()}, "other data"),
        ("evidence", {}, "other modules"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(tmp_path, kind, options, message):
    run("tensors", epochs=1, checkpoint=tmp_path / "run.pt")
    before = (tmp_path / "run.pt").read_bytes()
    with pytest.raises(ValueError, match=message):
        run(kind, checkpoint=tmp_path / "run.pt", **options)
    assert (tmp_path / "run.pt").read_bytes() == before


def test_a_callbacks_stop_is_a_pause(tmp_path):
    run("tensors", checkpoint=tmp_path / "run.pt", callback=lambda history: len(history) == 3)
    assert_close(run("tensors", checkpoint=tmp_path / "run.pt"), run("tensors"), rtol=0, atol=0)


@pytest.mark.parametrize("change", ["objective", "weight_prior", "optimizer", "model"])
def test_a_changed_set_up_is_refused_before_anything_is_loaded(tmp_path, change):
    data, mll = regression_data(), elbo()
    fit(mll, data, epochs=1, optimizer=torch.optim.Adam(mll.parameters()), checkpoint=tmp_path / "run.pt")
    prior = "optimal" if change == "weight_prior" else "identity"
    mll = elbo(DEKL(network(), weight_prior=prior), num_data=61 if change == "objective" else 60)
    mll.likelihood.requires_grad_(change != "model")
    optimizer, before = torch.optim.Adam(mll.parameters(), 0.1 if change == "optimizer" else 1e-3), state(mll)
    with pytest.raises(ValueError, match=f"other {change}"):
        fit(mll, data, epochs=2, optimizer=optimizer, checkpoint=tmp_path / "run.pt")
    assert_close(state(mll), before)


def test_a_missing_folder_is_reported_before_training(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        run("tensors", checkpoint=tmp_path / "missing" / "run.pt", callback=pytest.fail)


def test_a_checkpoint_names_no_private_class_and_is_refused_if_a_key_is_missing(tmp_path):
    run("batch", epochs=1, checkpoint=tmp_path / "run.pt")
    content = torch.load(tmp_path / "run.pt")
    assert not [name for name in content["settings"]["modules"] if name.startswith("_")]
    del content["random"]
    torch.save(content, tmp_path / "run.pt")
    with pytest.raises(ValueError, match="truncated, damaged"):
        run("batch", checkpoint=tmp_path / "run.pt")
