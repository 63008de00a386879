"""Saved estimators."""

import os
import pickle
import subprocess
import sys
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from estimators import classifier, regressor, table

from gpytorch_dekl.sklearn import DEKLClassifier, DEKLRegressor

pytestmark = pytest.mark.usefixtures("rough_fits")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.pt"
    regressor(num_steps=2).fit(*table(20)).save(path)
    return path


@pytest.mark.usefixtures("few_features")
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
@pytest.mark.usefixtures("few_features")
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


def test_the_file_does_not_grow_with_the_rows(tmp_path):
    for num_rows in (400, 4000):  # Fewer rows have fewer landmarks.
        regressor(num_steps=2).fit(*table(num_rows)).save(tmp_path / f"{num_rows}.pt")
    assert abs((tmp_path / "4000.pt").stat().st_size - (tmp_path / "400.pt").stat().st_size) < 100


def test_many_classes_make_a_small_file(tmp_path):
    X = np.random.default_rng(0).normal(size=(200, 3))
    DEKLClassifier(num_steps=1).fit(X, np.arange(200) % 50).save(tmp_path / "model.pt")
    assert (tmp_path / "model.pt").stat().st_size < 1.5e6


def test_a_full_disk_is_an_os_error_and_keeps_the_old_file(saved, tmp_path):
    resource = pytest.importorskip("resource")
    model, path = DEKLRegressor.load(saved), tmp_path / "model.pt"
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_an_overwrite_keeps_the_mode_and_clears_up_after_killed_saves(saved, tmp_path, monkeypatch):
    model, path = DEKLRegressor.load(saved), tmp_path / "model.pt"
    path.touch(0o600)
    mode = path.stat().st_mode
    with monkeypatch.context() as killed:
        killed.setattr(Path, "replace", lambda *_: None)
        killed.setattr(Path, "unlink", lambda *_, **__: None)
        model.save(path)
        model.save(path)
    assert len(list(tmp_path.iterdir())) == 3
    model.save(path)
    assert [(file, file.stat().st_mode) for file in tmp_path.iterdir()] == [(path, mode)]


def test_a_missing_key_at_any_depth_is_damage(saved, tmp_path):
    def key_paths(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield from [(key,)] if isinstance(value, dict) and key not in ("options", "arguments") else []
            yield from ((key, *rest) for rest in key_paths(value[key]) if key not in ("options", "arguments"))

    content = torch.load(saved)
    for *parents, key in list(key_paths(content)):
        value = (parent := reduce(getitem, parents, content)).pop(key)
        torch.save(content, tmp_path / "bad.pt")
        parent[key] = value
        with pytest.raises(ValueError, match="truncated, damaged"):
            DEKLRegressor.load(tmp_path / "bad.pt")


def test_a_wrong_byte_in_the_headers_is_damage_or_harmless(saved, tmp_path):
    data, X, refused = saved.read_bytes(), table(5)[0], 0
    expected = DEKLRegressor.load(saved).predict(X)
    for place in [*range(0, 60, 3), *range(-200, 0, 5)]:
        spoilt = bytearray(data)
        spoilt[place] ^= 0xFF
        (tmp_path / "bad.pt").write_bytes(spoilt)
        try:
            np.testing.assert_array_equal(DEKLRegressor.load(tmp_path / "bad.pt").predict(X), expected)
        except ValueError as error:
            refused += 1
            assert "truncated, damaged" in str(error)  # noqa: PT017
    assert refused > 10


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda good, path: path.write_bytes(good.read_bytes()[:5000]), "truncated"),
        (lambda good, path: path.write_bytes((data := good.read_bytes())[:49_999] + b"x" + data[50_000:]), "damaged"),
        (lambda good, path: path.write_text("a,b\n1,2\n"), "not a file of gpytorch_dekl"),
        (lambda good, path: torch.save({"weight": torch.ones(1)}, path), "not a file of gpytorch_dekl"),
        (lambda good, path: torch.save(MakesFolder(path.with_name("ran")), path), "other objects"),
        (lambda good, path: torch.save({**torch.load(good), "format_version": 99}, path), "newer format version 99"),
        (lambda good, path: torch.save({**torch.load(good), "kind": "DEKLClassifier"}, path), "holds a DEKLClassifier"),
        (lambda good, path: torch.save({**torch.load(good), "noise": {"name": "new"}}, path), "part 'new'.*Upgrade"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(saved, tmp_path, write, message):
    write(saved, tmp_path / "bad.pt")
    with pytest.raises(ValueError, match=message):
        DEKLRegressor.load(tmp_path / "bad.pt")
    assert not (tmp_path / "ran").exists()
