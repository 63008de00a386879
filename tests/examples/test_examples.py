"""The quickstart, the docs' code and the notebooks all run."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import LOOPBACK, needs_data
from matplotlib import pyplot

from examples import quickstart

ROOT = Path(__file__).parents[2]
NOTEBOOK_DATA = {
    "01": ["uci_concrete.txt", "uci_power.txt"],
    "02": ["uci_concrete.txt"],
    "03": ["bike_hour.csv", "uci_power.txt", "mcycle.csv"],
    "04": ["mnist_5k.csv.gz"],
    "05": ["energy_two_targets.csv"],
    "06": ["tables/employee_salaries.csv.gz", "tables/medical_expenses.csv.gz"],
    "07": ["tables/direct_arylation.csv.gz"],
    "08": ["uci_energy.txt"],
    "09": ["tables/banking77.csv.gz"],
    "10": ["mnist_5k.csv.gz"],
    "11": ["tables/buchwald_hartwig.csv.gz"],
    "12": ["bike_hour.csv"],
}


def test_quickstart_is_calibrated_and_ahead_of_its_baselines(capsys):
    quickstart.main()
    lines = [line.replace("%", "").split()[1:] for line in capsys.readouterr().out.splitlines()[-3:]]
    (linear_rmse, _, _), (_, plain_nll, _), (rmse, nll, coverage) = (map(float, line) for line in lines)
    assert rmse < 0.6 * linear_rmse
    assert nll < plain_nll
    assert 91 <= coverage <= 98


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def run_code_blocks(page):
    names = {}
    for block in code_blocks(page):
        exec(block, names)
    return names


# That page has a test of its own.
PAGES = [f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")) if path.stem != "networks"]


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page)])
def test_code_blocks_pass_their_own_assertions(page, tmp_path, monkeypatch):
    assert re.search(r"^assert ", "".join(code_blocks(page)), re.MULTILINE), "The page's code claims nothing."
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        run_code_blocks(page)
    finally:
        dist.destroy_process_group()


def test_the_readmes_examples_are_accurate_and_calibrated():
    names = run_code_blocks("README.md")
    y, prediction = names["y"][400:], names["prediction"]
    errors = y - prediction.mean.detach().numpy()
    assert (errors**2).mean() < 0.5 * y.var()
    assert (abs(errors) < 1.96 * prediction.stddev.detach().numpy()).mean() > 0.9
    assert ((names["low"] < y) & (y < names["high"])).mean() > 0.85


def test_the_transformer_of_the_manual_learns_also_under_lightning():
    import lightning

    names = run_code_blocks("docs/networks.md")

    class Task(lightning.LightningModule):
        def __init__(self, mll):
            super().__init__()
            self.mll = mll

        def training_step(self, batch):
            x, y = batch
            return -self.mll(self.mll.model(x), y)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    text = names["text_objective"]()
    lightning.Trainer(max_epochs=10, logger=False, enable_checkpointing=False).fit(Task(text), names["loader"])
    predicted = text.eval().likelihood(text.model(names["tokens"])).probs.argmax(-1)
    assert (predicted == names["labels"]).float().mean() > 0.9


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=needs_data(*NOTEBOOK_DATA[path.name[:2]]))
        for path in sorted(ROOT.glob("examples/*.ipynb"))
    ],
)
@pytest.mark.usefixtures("few_features", "rough_fits")
def test_notebook_runs_and_draws_its_figures(path, monkeypatch):
    """It runs in this process, as a new kernel would spend most of its time on imports."""
    monkeypatch.setenv("DEKL_SMOKE_TEST", "1")
    monkeypatch.chdir(path.parent)
    monkeypatch.setattr(sys, "path", list(sys.path))
    cells = [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]
    committed = [sum("image/png" in output.get("data", {}) for output in cell["outputs"]) for cell in cells]
    names, drawn = {}, []
    pyplot.switch_backend("agg")
    for cell in cells:
        pyplot.close("all")
        exec("".join(cell["source"]), names)
        for number in pyplot.get_fignums():
            pyplot.figure(number).draw_without_rendering()
        drawn.append(len(pyplot.get_fignums()))
    assert drawn == committed
    assert any(drawn)
