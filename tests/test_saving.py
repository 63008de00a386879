"""Saved estimators."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from test_estimators import classifier, regressor, table

from gpytorch_dekl.sklearn import DEKLClassifier, DEKLRegressor


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.pt"
    regressor(num_steps=2).fit(*table(20)).save(path)
    return path


def test_a_fresh_process_predicts_the_same(tmp_path):
    X, y = table(40)
    model = regressor(num_steps=np.int64(5)).fit(X, np.c_[y, 9 * y]).update(2 * X[:3], np.ones((3, 2)))
    model.save(tmp_path / "model.pt")
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    np.save(tmp_path / "X.npy", X)
    script = (
        "import numpy as np, pickle; from gpytorch_dekl.sklearn import DEKLRegressor\n"
        "models = DEKLRegressor.load('model.pt'), pickle.load(open('model.pickle', 'rb'))\n"
        "np.save('out.npy', [model.predict(np.load('X.npy'), return_std=True) for model in models])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), [model.predict(X, return_std=True)] * 2)


@pytest.mark.parametrize("labels", [["no", "yes"], np.array(["no", "yes"], dtype=object), [False, True], [-3, 7]])
def test_classifier_keeps_its_labels_columns_and_options(tmp_path, labels):
    X, y = table(20)
    frame = pd.DataFrame(X, columns=["a", "b"])
    model = classifier(num_steps=2).fit(frame, np.asarray(labels)[(y > 0).astype(int)])
    model.save(tmp_path / "model.pt")
    state = torch.get_rng_state()
    loaded = DEKLClassifier.load(tmp_path / "model.pt")
    assert torch.equal(state, torch.get_rng_state())
    assert loaded.get_params() == model.get_params()
    np.testing.assert_array_equal(loaded.predict_proba(frame), model.predict_proba(frame))
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame), strict=True)
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(frame[["b", "a"]])


def test_the_file_does_not_grow_with_the_rows(saved, tmp_path):
    regressor(num_steps=2).fit(*table(2000)).save(tmp_path / "large.pt")
    assert abs((tmp_path / "large.pt").stat().st_size - saved.stat().st_size) < 100


def test_a_failed_save_keeps_the_old_file(saved, tmp_path, monkeypatch):
    def fail(content, file):
        file.write(b"half")
        raise OSError("disk full")

    model, path = DEKLRegressor.load(saved), tmp_path / "model.pt"
    path.write_bytes(b"old")
    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(OSError, match="disk full"):
        model.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda good, path: path.write_bytes(good.read_bytes()[:5000]), "truncated"),
        (lambda good, path: path.write_bytes((data := good.read_bytes())[:99_999] + b"x" + data[100_000:]), "damaged"),
        (lambda good, path: path.write_text("a,b\n1,2\n"), "not a file of gpytorch_dekl"),
        (lambda good, path: torch.save({"weight": torch.ones(1)}, path), "not a file of gpytorch_dekl"),
        (lambda good, path: torch.save(MakesFolder(path.with_name("ran")), path), "other objects"),
        (lambda good, path: torch.save({**torch.load(good), "format_version": 99}, path), "newer format version 99"),
        (lambda good, path: torch.save({**torch.load(good), "kind": "DEKLClassifier"}, path), "holds a DEKLClassifier"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(saved, tmp_path, write, message):
    write(saved, tmp_path / "bad.pt")
    with pytest.raises(ValueError, match=message):
        DEKLRegressor.load(tmp_path / "bad.pt")
    assert not (tmp_path / "ran").exists()
