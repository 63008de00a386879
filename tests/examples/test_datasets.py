import hashlib
import re

import pytest
import requests
import torch
from helpers import needs_data

from examples import datasets

SHAPES = {
    "boston": (506, 13),
    "concrete": (1030, 8),
    "energy": (768, 8),
    "kin8nm": (8192, 8),
    "naval": (11934, 16),
    "power": (9568, 4),
    "protein": (45730, 9),
    "wine": (1599, 11),
    "yacht": (308, 6),
}


@pytest.mark.parametrize(("num_rows", "first"), [(1030, [87, 751, 655]), (308, [121, 115, 286])])
def test_splits_are_the_published_ones(num_rows, first):
    train, test = datasets.standard_splits(num_rows)[0]
    assert test[:3].tolist() == first
    assert sorted([*train.tolist(), *test.tolist()]) == list(range(num_rows))


def test_standardising_uses_training_rows_and_spares_constant_columns():
    x = torch.tensor([[0.1, 1], [0.1, 2], [0.1, 3], [0.1, 10]], dtype=torch.float64)
    split = datasets.standardize(x, x[:, 1], torch.arange(3), torch.tensor([3]))
    torch.testing.assert_close(split.test_x, torch.tensor([[0.0, 8.0]]))
    assert (split.test_y * split.y_scale + split.y_mean).item() == 10


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs_data(f"uci_{name}.txt")) for name in SHAPES])
def test_uci_shapes(name):
    x, y = datasets.load_uci(name)
    assert (x.shape, len(y)) == (SHAPES[name], len(x))
    assert datasets.uci_split(name).train_x.isfinite().all()


@pytest.mark.parametrize(
    ("load", "x_shape", "y_shape"),
    [
        pytest.param(datasets.load_mnist, (5000, 1, 28, 28), (5000,), marks=needs_data("mnist_5k.csv.gz")),
        pytest.param(datasets.load_olivetti, (400, 1, 64, 64), (400,), marks=needs_data("olivettifaces.mat")),
        pytest.param(datasets.load_bike, (17379, 12), (17379,), marks=needs_data("bike_hour.csv")),
        pytest.param(datasets.load_energy_two_targets, (768, 8), (768, 2), marks=needs_data("energy_two_targets.csv")),
        pytest.param(datasets.load_motorcycle, (133, 1), (133,), marks=needs_data("mcycle.csv")),
    ],
)
def test_other_shapes(load, x_shape, y_shape):
    x, y = load()
    assert (x.shape, y.shape) == (x_shape, y_shape)


@pytest.mark.parametrize("case", ["offline", "bad download", "bad file", "good download"])
def test_fetch_names_the_file_url_and_folder(case, tmp_path, monkeypatch):
    url = "https://example.invalid/table.txt"
    monkeypatch.setenv("DEKL_DATA", str(tmp_path))
    monkeypatch.setitem(datasets.REGISTRY, "table.txt", {"url": url, "sha256": hashlib.sha256(b"good").hexdigest()})

    def download(self, url, path, pooch):
        if case == "offline":
            raise requests.ConnectionError("no route")
        with open(path, "wb") as file:
            file.write(b"good" if case == "good download" else b"bad")

    monkeypatch.setattr("pooch.HTTPDownloader.__call__", download)
    if case == "good download":
        assert datasets.fetch("table.txt").read_bytes() == b"good"
        return
    if case == "bad file":
        (tmp_path / "table.txt").write_bytes(b"mine")
    with pytest.raises(datasets.DataUnavailableError, match=re.escape(f"{url} and save it as table.txt in {tmp_path}")):
        datasets.fetch("table.txt")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == ([b"mine"] if case == "bad file" else [])
