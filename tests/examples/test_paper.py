"""Every script of the reproduction, at a tiny size."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import needs_data, unpublished

from examples.metrics import regression_scores
from examples.paper import convnets, cubic, protocol, report, step_function, uci, universality
from examples.paper.methods import METHODS

RESULTS = Path(report.__file__).with_name("results")


def run(script, folder, arguments=""):
    script.main(["--output", str(folder), *arguments.split()])


def test_scores_are_in_the_targets_own_units():
    mean, variance, y = torch.zeros(4), torch.tensor([1.0, 1, 4, 4]), torch.tensor([1.0, -2, 2, -3])
    nll = -torch.distributions.Normal(10 * mean, 10 * variance.sqrt()).log_prob(10 * y).mean().item()
    assert regression_scores(mean, variance, y, 10) == pytest.approx({"rmse": 450**0.5, "nll": nll, "coverage": 0.75})


@needs_data("uci_yacht.txt")
def test_uci_resumes_to_the_same_rows_and_is_reported(tmp_path):
    tiny = "--datasets yacht --splits 2 --epochs 3"
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    run(uci, whole, tiny)
    run(uci, resumed, f"{tiny} --methods DE DKL-I")
    run(uci, resumed, tiny)
    runs = pd.read_csv(whole / "uci.csv")
    pd.testing.assert_frame_equal(pd.read_csv(resumed / "uci.csv"), runs, rtol=1e-3)
    assert runs["method"].tolist() == [method for method in METHODS for _ in range(2)]
    with pytest.raises(SystemExit, match="max_epochs=3, not 4"):
        run(uci, whole, f"{tiny} --epochs 4")

    run(uci, whole, f"{tiny} --learners 1 2 --methods DE DEKL-I")
    run(report, whole)
    assert f"{runs['rmse'][:2].mean():.2f}" in (whole / "rmse.md").read_text(encoding="utf-8")
    assert {path.name for path in whole.glob("*.png")} == {"correlations.png", "learners.png"}


@needs_data("uci_yacht.txt")
def test_test_targets_take_no_part_in_the_choices():
    def choices(shift):
        experiment = protocol.Experiment("yacht", [0, 1], epochs=5, patience=None, device="cpu")
        experiment.data.test_y.add_(shift)
        rows = experiment.run("DEKL-I", experiment.learn_noise(), num_learners=2)
        return [(row["epochs"], row["noise_center"], row["noise_factor"]) for row in rows], rows[0]["rmse"]

    (plain, plain_rmse), (shifted, shifted_rmse) = choices(0), choices(10)
    assert plain == shifted
    assert shifted_rmse > 3 * plain_rmse


@needs_data("uci_yacht.txt")
def test_wide_start_widens_the_predictions(tmp_path):
    x = torch.randn(10, 6)
    experiments = (protocol.Experiment("yacht", [0], 1, None, "cpu", wide_start) for wide_start in (False, True))
    narrow, wide = (each.build("DEKL-I", x, noise=None).model(x).variance.mean() for each in experiments)
    assert wide > 20 * narrow
    run(uci, tmp_path, "--datasets yacht --wide-start --methods DEKL-I DEKL-O --splits 2 --epochs 2")
    assert len(pd.read_csv(tmp_path / "wide_start.csv")) == 4


def test_committed_tables_come_from_the_committed_runs(tmp_path):
    for name in ("uci.csv", "wide_start.csv"):
        shutil.copy(RESULTS / name, tmp_path)
    run(report, tmp_path)
    tables = list(tmp_path.glob("*.md"))
    assert len(tables) == 3
    assert unpublished(tables) == []


def test_cubic(tmp_path):
    run(cubic, tmp_path, "--epochs 2")
    table = (tmp_path / "cubic.md").read_text()
    assert len(table.splitlines()) == 2 + 8
    assert "nan" not in table


def test_only_a_full_v_reaches_the_dot_product(tmp_path):
    run(universality, tmp_path, "--learners 1 4 --steps 30")
    errors = (
        pd.read_csv(tmp_path / "universality.csv").query("num_learners == 4").groupby("learners")["max_error"].min()
    )
    assert errors["ReLU units, full V"] < 0.1
    assert errors["ReLU units, diagonal V"] >= 1


@pytest.mark.parametrize(
    ("script", "arguments", "num_runs"),
    [
        (step_function, "--rows 100 --epochs 1", 4),
        pytest.param(convnets, "--stride 100 --epochs 1", 6, marks=needs_data("mnist_5k.csv.gz", "olivettifaces.mat")),
    ],
)
def test_supplement(tmp_path, script, arguments, num_runs):
    for _ in range(2):
        run(script, tmp_path, arguments)
    runs = pd.read_csv(tmp_path / f"{script.__name__.split('.')[-1]}.csv")
    assert len(runs) == num_runs
    assert runs.notna().all(axis=None)
