"""Files of every released format still open, and predict what they did when they were saved."""

import ast
import copy
import cProfile
import gzip
import json
import pstats
from functools import cache
from pathlib import Path

import pytest
import saved_inference
import saved_large_models as large
import saved_parts
import saved_states
import torch
from saved_models import BUILDERS, predict, train
from torch.testing import assert_close

from gpytorch_dekl import load_refined
from gpytorch_dekl._files import archive, parts
from gpytorch_dekl.botorch import DEKLSurrogate, _search_prior
from gpytorch_dekl.botorch._networks import SearchNetwork
from gpytorch_dekl.sklearn import DEKLClassifier, DEKLRegressor

VERSIONS = sorted(Path(__file__).parents[1].joinpath("saved").iterdir())


def unpack(version, folder):
    for path in version.rglob("*.gz"):
        (folder / path.stem).write_bytes(decompressed(path))
    return folder


@cache
def decompressed(path):
    return gzip.decompress(path.read_bytes())


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def folder(request, tmp_path):
    return unpack(request.param, tmp_path)


@pytest.fixture(params=VERSIONS[1:], ids=lambda path: path.name)
def parts_folder(request, tmp_path):
    return unpack(request.param / "parts", tmp_path)


def assert_predicts_as_saved(model, folder, name):
    assert_close(predict(model), torch.load(folder / "predictions.pt", weights_only=True)[name])


@pytest.mark.parametrize("name", ["regressor", "two_targets", "classifier"])
def test_estimators(folder, name):
    estimator = (DEKLClassifier if name == "classifier" else DEKLRegressor).load(folder / f"{name}.pt")
    assert_predicts_as_saved(estimator, folder, name)
    assert estimator.feature_names_in_.tolist() == ["a", "b"]
    assert (estimator.hidden_sizes, estimator.num_steps, estimator.random_state) == ((2,), 20, 0)
    assert name != "classifier" or estimator.classes_.tolist() == ["no", "yes"]


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.usefixtures("rough_fits")
def test_state_dicts(folder, name):
    model = BUILDERS[name]().double()
    model.load_state_dict(torch.load(folder / "state_dicts.pt", weights_only=True)[name])
    assert_predicts_as_saved(model, folder, name)


def test_a_checkpoint_resumes_to_the_unbroken_run(folder):
    torch.manual_seed(1)
    assert_predicts_as_saved(train(folder / "checkpoint.pt", 4), folder, "checkpoint")


def assert_results_as_saved(results, folder, name):
    assert_close(results, torch.load(folder / "results.pt", weights_only=True)[name])


@pytest.mark.parametrize("name", large.ESTIMATORS)
def test_large_estimators_predict_and_update_as_they_did(folder, name):
    estimator = large.ESTIMATORS[name][0].load(folder / f"{name.replace(' ', '_')}.pt")
    results, saved = large.estimator_results(estimator), torch.load(folder / "results.pt", weights_only=True)[name]
    if getattr(estimator._function.noise, "masses", None) is None:
        assert_close(results, saved)
    else:  # In format 3, an update also counted its rows in the masses' chances.
        assert_close(results[:3], saved[:3])
        assert_close(results[3:], saved[3:], rtol=0.03, atol=0)


@pytest.mark.usefixtures("rough_fits")
def test_a_large_surrogate_predicts_and_conditions_as_it_did(folder):
    surrogate = large.surrogate()
    surrogate.load_state_dict(torch.load(folder / "surrogate.pt", weights_only=True))
    assert_results_as_saved(large.surrogate_results(surrogate), folder, "surrogate")


@pytest.mark.parametrize("kind", large.CHECKPOINTS)
def test_every_kind_of_checkpoint_resumes_to_the_unbroken_run(folder, kind):
    torch.manual_seed(1)
    checkpoint = folder / f"checkpoint_{kind.replace(' ', '_')}.pt"
    assert_results_as_saved(large.train(kind, checkpoint, 4), folder, kind)


def functions_run_by(function):
    """Return the file and the name of each Python function that a call enters."""
    with cProfile.Profile() as profile:
        function()
    return {(Path(file), name) for file, _, name in pstats.Stats(profile).stats}


@cache
def functions_that_fit(path):
    """Return the functions outside classes, if this is a module of the estimators' statistics."""
    recipes = {"_regression", "_classification", "_updates", "_new_levels"}
    if "gpytorch_dekl" not in path.parts or not (path.parent.name in ("_features", "_targets") or path.stem in recipes):
        return set()
    return {node.name for node in ast.parse(path.read_text(encoding="utf-8")).body if isinstance(node, ast.FunctionDef)}


@pytest.mark.parametrize("name", large.ESTIMATORS)
def test_a_file_predicts_with_none_of_the_code_that_fits(folder, name):
    """So no later change to the recipe can reach it."""

    def load_and_predict():
        estimator = large.ESTIMATORS[name][0].load(folder / f"{name.replace(' ', '_')}.pt")
        estimator.predict(large.table(8, estimator.n_features_in_))

    entered = functions_run_by(load_and_predict)
    packages = {path.parent.name for path, _ in entered}
    assert {"_files", "_features", "_targets"} <= packages
    assert packages.isdisjoint({"inference", "training"})
    # The parts are classes, and the functions beside them fit them. These few only serve prediction.
    for_prediction = {"model_of_the_mean", "targets_last"}
    assert {name for path, name in entered if name in functions_that_fit(path)} <= for_prediction


@pytest.mark.usefixtures("rough_fits")
def test_a_surrogate_takes_the_sizes_of_the_state_that_it_loads(folder, monkeypatch):
    monkeypatch.setattr(_search_prior, "_NUM_LANDMARKS", 20)
    surrogate = large.surrogate()
    num_features = surrogate.model.num_features
    surrogate.load_state_dict(torch.load(folder / "surrogate.pt", weights_only=True))
    assert surrogate.model.num_features != num_features
    assert_results_as_saved(large.surrogate_results(surrogate), folder, "surrogate")


@pytest.mark.usefixtures("rough_fits")
def test_a_surrogate_of_other_columns_is_refused(folder):
    with pytest.raises(ValueError, match=r"34 columns and 2 output.*2 and 1"):
        BUILDERS["surrogate"]().load_state_dict(torch.load(folder / "surrogate.pt", weights_only=True))


def assert_parts_as_saved(results, folder, name):
    assert_close(results, torch.load(folder / "part_results.pt", weights_only=True)[name], equal_nan=True)


@pytest.mark.parametrize("name", ["table_regressor", "table_classifier", "migrated_classifier"])
def test_estimators_of_every_kind_of_column_and_target(parts_folder, name):
    estimator = (DEKLRegressor if "regressor" in name else DEKLClassifier).load(parts_folder / f"{name}.pt")
    results, saved = saved_parts.estimator_results(estimator), torch.load(parts_folder / "part_results.pt")[name]
    if "regressor" in name:  # An update follows today's rules, which take an unknown level for noise.
        assert_close(results.pop(), saved.pop(), rtol=0, atol=0.02)
    assert_close(results, saved, equal_nan=True)


def test_an_older_regressor_and_its_model_save_again_as_they_were(parts_folder):
    old = DEKLRegressor.load(parts_folder / "table_regressor.pt")
    old.save(parts_folder / "again.pt")
    again = DEKLRegressor.load(parts_folder / "again.pt")
    assert_close(saved_parts.estimator_results(again), saved_parts.estimator_results(old), equal_nan=True)
    other = DEKLRegressor.load(unpack(VERSIONS[-1] / "parts", parts_folder) / "migrated_regressor.pt").model_
    other.load_state_dict(old.model_.state_dict())
    x = old.encode(saved_parts.frame(8)) + 3
    assert_close(other(x).mean, old.model_(x).mean)


@pytest.mark.parametrize("name", ["search_surrogate", "fantasy_surrogate", "own_surrogate"])
def test_surrogate_files(parts_folder, name):
    surrogate = DEKLSurrogate.load(parts_folder / f"{name}.pt")
    assert_parts_as_saved(saved_parts.surrogate_results(surrogate), parts_folder, name)


@pytest.mark.parametrize("name", saved_parts.BUILDERS)
@pytest.mark.usefixtures("rough_fits")
def test_state_dicts_of_the_later_models(parts_folder, name):
    module = saved_parts.BUILDERS[name]()
    module.load_state_dict(torch.load(parts_folder / "part_states.pt", weights_only=True)[name])
    assert_parts_as_saved(saved_parts.module_results(module), parts_folder, name)


def test_a_checkpoint_with_a_scheduler_and_a_frozen_file_resumes_to_the_unbroken_run(parts_folder):
    torch.manual_seed(1)
    assert_parts_as_saved(saved_parts.train(parts_folder / "scheduled.pt", 4), parts_folder, "scheduled")


@pytest.fixture(params=VERSIONS[2:], ids=lambda path: path.name)
def inference(request, tmp_path):
    """Return the folder, and the results that were saved in it."""
    folder = unpack(request.param / "inference", tmp_path)
    return folder, torch.load(folder / "inference_results.pt", weights_only=True)


@pytest.mark.parametrize("name", [*saved_inference.BUILDERS, "network"])
@pytest.mark.usefixtures("rough_fits")
def test_state_dicts_of_the_entry_points(inference, name):
    folder, results = inference
    state = torch.load(folder / "inference_states.pt", weights_only=True)[name]
    if name == "network":
        found = saved_inference.predict(load_refined(saved_inference.cnn(), state), saved_inference.IMAGES)
    else:
        (model := saved_inference.BUILDERS[name]()).load_state_dict(state)
        found = saved_inference.predict(model)
    assert_close(found, results[name])


@pytest.mark.parametrize("name", saved_states.BUILDERS)
@pytest.mark.usefixtures("rough_fits")
def test_states_of_each_kind_of_result_load_and_save_again(name):
    fresh = torch.nn.ModuleList(saved_states.BUILDERS[name]())
    entries = [entry for version in VERSIONS[2:] for entry in saved_states.read(version).items()]
    entries = [saved for key, saved in entries if key.split(";")[0] == name]
    assert len(entries) >= len(VERSIONS[3 if name in saved_states.SINCE_FORMAT_4 else 2 :])
    for saved in entries:
        pair, other = copy.deepcopy(fresh), copy.deepcopy(fresh)
        pair.load_state_dict(saved["state"])
        other.load_state_dict(pair.state_dict())
        for loaded in (pair, other):
            assert_close(saved_states.predict(name, *loaded), saved["predictions"])


def test_a_state_of_other_members_is_refused():
    pair = torch.nn.ModuleList(saved_states.BUILDERS["cross_fit"]())
    with pytest.raises(ValueError, match="other networks"):
        pair.load_state_dict(saved_states.read(VERSIONS[2])["cross_fit, tokens"]["state"])


def test_a_surrogate_of_related_campaigns_and_an_updated_regressor(inference):
    folder, results = inference
    surrogate = DEKLSurrogate.load(folder / "related_surrogate.pt")
    assert_close(saved_parts.surrogate_results(surrogate), results["related_surrogate"])
    regressor = DEKLRegressor.load(folder / "updated_regressor.pt")
    (*before, updated), (*saved, saved_update) = saved_parts.estimator_results(regressor), results["updated_regressor"]
    assert_close(before, saved, equal_nan=True)
    # In format 3, an update also counted its 10 rows in the chance of the first target's mass, beside 208 others.
    assert_close(updated[:, 0], saved_update[:, 0], rtol=0.05, atol=0)
    assert_close(updated[:, 1], saved_update[:, 1])


def test_a_checkpoint_of_a_fit_with_no_epochs_resumes_to_the_unbroken_run(inference):
    folder, results = inference
    torch.manual_seed(1)
    mean, variance = saved_inference.predict(saved_inference.with_units(folder / "automatic.pt", 4))
    assert_close(mean, results["automatic"][0])
    factor = variance / results["automatic"][1]  # A later release may calibrate q otherwise, once it has trained.
    assert_close(factor, factor[:1].expand_as(factor))


def names_in(content):
    if isinstance(content, list | tuple):
        return set().union(*map(names_in, content))
    if not isinstance(content, dict):
        return set()
    described = [json.loads(bytes(value.tolist())) for key, value in content.items() if key.endswith(".structure")]
    own = {content[key] for key in ("name", "activation") if key in content}
    return own | names_in([*content.values(), *described])


def test_the_files_name_every_part(tmp_path):
    assert VERSIONS[-1].name == f"v{archive.FORMAT_VERSION}"
    found = set()
    for version in VERSIONS[1:]:
        (folder := tmp_path / version.name).mkdir()
        found |= names_in([torch.load(path, weights_only=True) for path in unpack(version, folder).iterdir()])
    assert found == {*SearchNetwork.kinds, *parts._ACTIVATIONS, "chain", "concat", "given"}


def test_a_part_is_packed_and_built_only_from_the_list_that_the_caller_hands_over():
    select = SearchNetwork.kinds["select"].module([1])
    part = parts.pack(select, kinds=SearchNetwork.kinds)
    assert parts.unpack(part, kinds=SearchNetwork.kinds).columns == [1]
    with pytest.raises(TypeError, match="cannot hold the Select"):
        parts.pack(select)
    with pytest.raises(archive.RefusedError, match="part 'select'"):
        parts.unpack(part)
