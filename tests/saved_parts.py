"""The programs behind tests/saved/*/parts, which reach every part that a file can name, from format 2 on.

python tests/saved_parts.py tests/saved/v4/parts
"""

import gzip
import io
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from saved_large_models import table
from saved_models import compress, thin
from torch import nn

import gpytorch_dekl as dekl
from gpytorch_dekl.botorch import DEKLSurrogate, SingleTaskDEKL, fit_surrogate
from gpytorch_dekl.sklearn import DEKLClassifier, DEKLRegressor
from gpytorch_dekl.sklearn._columns import reading

VERSION_1 = Path(__file__).with_name("saved") / "v1"
X = torch.tensor(np.column_stack([table(24, 1).clip(-2, 2), np.arange(24) % 3]))
Y = torch.stack([X[:, 0] * X[:, 1], X[:, 0].square()], dim=-1)
LABELS = (X[:, 0] > 0).long()


def frame(num_rows, start=0):
    """Return a column of every kind. Later rows bring new levels, and leave the range of the earlier ones."""
    rows, numbers = np.arange(start, start + num_rows), table(num_rows, 2, start)
    return pd.DataFrame(
        {
            "size": numbers[:, 0].clip(-2, 2),
            "gappy": np.where(rows % 7, numbers[:, 1], np.nan),
            "constant": (rows > 203) * 1.0,
            "town": np.array(["Ash", "Élm", None, "Oak", "Yew"])[rows % (5 if start else 4)],
            "code": pd.Categorical(rows % 37),
            "day": pd.Timestamp("2024-02-01") + pd.to_timedelta(31 * rows, "h"),
            "instant": pd.Timestamp("2024-03-30", tz="UTC") + pd.to_timedelta(50 * rows, "min"),
            "wait": pd.to_timedelta(rows % 11, "s"),
        }
    )


def targets(rows):
    """Return a skewed amount, and a count that is often zero and sometimes missing."""
    size, wobble = rows["size"].to_numpy(), np.sin(np.arange(len(rows)) ** 2)
    count = (3 * size + 2 * wobble**5).round().clip(0)
    return np.column_stack([np.exp(2 * size + wobble), np.where(rows["wait"].dt.seconds == 3, np.nan, count)])


def labels(rows):
    return np.array(["low", "mid", "high"])[np.digitize(rows["size"], [-1, 1])]


@torch.no_grad()
def estimator_results(estimator):
    """Return all that it predicts, also after it has seen the rows. One of format 1 has two plain columns."""
    if estimator.n_features_in_ == 2:
        rows = pd.DataFrame(X.numpy(), columns=["a", "b"])
        return [torch.tensor(getattr(estimator, "predict_proba", estimator.predict)(rows))]
    rows = frame(10, start=200)
    results = [estimator.encode(rows), estimator.novelty_score(rows), estimator.model_(estimator.encode(rows)).mean]
    if isinstance(estimator, DEKLClassifier):
        results.append(estimator.predict_proba(rows))
    else:
        results += [*estimator.predict(rows, return_std=True), *estimator.predict_uncertainty(rows)]
        results += [*estimator.predict_interval(rows), estimator.predict_distribution(rows).logpdf([1.5, 0])]
        with patch.object(reading, "_MIN_MEASUREMENTS", 5):  # As when the older files' results were recorded.
            results.append(estimator.update(rows, estimator.predict(rows, quantiles=0.7)).predict(rows))
    return [torch.as_tensor(result) for result in results]


@torch.no_grad()
def surrogate_results(surrogate):
    before = surrogate.posterior(X, observation_noise=True)
    after = surrogate.condition_on_observations(X[:3], before.mean[..., :3, :] + 1).posterior(X)
    return [before.mean, before.variance, after.mean, after.variance]


def mlp(**options):
    return dekl.MLPEnsemble(2, (2,), num_learners=2, dtype=torch.float64, **options)


def with_likelihood(model, likelihood):
    return nn.ModuleDict({"model": model, "likelihood": likelihood}).double()


def mixed():
    features = dekl.MixedFeatures(2, {1: 2}, embedding_size=2, num_frequencies=1)
    network = nn.Sequential(features, dekl.MLPEnsemble(features.out_features, (2,)))
    return with_likelihood(dekl.DEKL(network, num_features=5), dekl.CountLikelihood())


def refined():
    return with_likelihood(*dekl.refine(dekl.DEKL(mlp()), GaussianLikelihood().double(), (X, Y[:, 0])))


def head():
    model = dekl.DEKL(nn.Identity(), num_features=2, num_outputs=2).double()
    return with_likelihood(*dekl.refine(model, dekl.CategoricalLikelihood(2), (X, LABELS)))


def two_target_model():
    return DEKLRegressor(hidden_sizes=(), num_steps=1).fit(frame(9), targets(frame(9))).model_


# What each state dict is loaded into.
BUILDERS = {
    "mixed": mixed,
    "refined": refined,
    "head": head,
    "novelty": lambda: dekl.NoveltyScorer(2, 4).double(),
    "single task": lambda: SingleTaskDEKL(X[:5], Y[:5, :1], cat_dims=[1]),
    "linearised": two_target_model,
}


@torch.no_grad()
def module_results(module):
    if isinstance(module, DEKLSurrogate):
        return surrogate_results(module)
    if isinstance(module, dekl.NoveltyScorer):
        return [module(X + 0.25)]
    if isinstance(module, dekl.DEKL):
        latent = module(torch.tensor(table(4, 8)).abs())
        return [latent.mean, latent.variance]
    latent = module.model(X + 0.25 * X[:, :1].sign() * torch.tensor([1, 0]))
    prediction = module.likelihood(latent)
    return [latent.mean, latent.variance, getattr(prediction, "probs", prediction.variance)]


def train(checkpoint, epochs):
    """Train under a scheduler and a limit on the gradient, behind a trunk that gets a file of its own."""
    trunk = nn.Sequential(nn.Linear(2, 20), nn.Linear(20, 2)).requires_grad_(False)
    model = dekl.DEKL(nn.Sequential(trunk, mlp()), num_features=2).double()
    mll = VariationalELBO(GaussianLikelihood().double(), model, num_data=len(X))
    optimizer = torch.optim.AdamW(mll.parameters(), lr=0.05)
    options = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "max_grad_norm": 0.5}
    dekl.fit(mll, (X, Y[:, 0]), epochs=epochs, batch_size=8, optimizer=optimizer, checkpoint=checkpoint, **options)
    return module_results(with_likelihood(model, mll.likelihood))


def estimators(folder):
    rows, options = frame(200), {"hidden_sizes": (2,), "num_steps": 60, "random_state": 0}
    regressor = DEKLRegressor(**options).fit(rows[:180], targets(rows)[:180])
    regressor.calibrate(rows[180:], targets(rows)[180:])
    thin(regressor._function.model)
    regressor._adopt(regressor._function)
    classifier = DEKLClassifier(class_weight={"low": 2.0}, **options).fit(rows, labels(rows))
    thin(classifier.model_)
    return {
        "table_regressor": regressor,
        "table_classifier": classifier,
        "migrated_classifier": loaded(DEKLClassifier, VERSION_1 / "classifier.pt.gz", folder),
        "migrated_regressor": loaded(DEKLRegressor, VERSION_1.with_name("v2") / "parts/table_regressor.pt.gz", folder),
    }


def loaded(kind, path, folder):
    (folder / "old.pt").write_bytes(gzip.decompress(path.read_bytes()))
    estimator = kind.load(folder / "old.pt")
    (folder / "old.pt").unlink()
    return estimator


def surrogates():
    gappy = Y.where(torch.arange(48).view(24, 2) % 5 > 0, torch.nan)
    search = fit_surrogate(X, gappy, train_Yvar=torch.full_like(Y, 0.01), cat_dims=[1])
    thin(search.model)
    old = fit_surrogate(X[:3], Y[:3, :1])
    states = io.BytesIO(gzip.decompress((VERSION_1 / "state_dicts.pt.gz").read_bytes()))
    old.load_state_dict(torch.load(states, weights_only=True)["surrogate"])
    activations = [nn.GELU, nn.ReLU, nn.SiLU, nn.Tanh]
    network = nn.Sequential(*(mlp(activation=activation) for activation in activations))
    own = dekl.DEKL(network, num_features=2, variational_family=partial(dekl.LowRankVariationalDistribution, rank=1))
    return {
        "search_surrogate": search,
        "fantasy_surrogate": old,
        "own_surrogate": DEKLSurrogate(own, GaussianLikelihood().double()),
    }


def write(folder):
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    results, models = {}, estimators(folder)
    modules = {name: build() for name, build in BUILDERS.items()}
    modules["novelty"].fit(X)
    modules["linearised"] = models["table_regressor"].model_
    thin(modules["single task"].model)
    for name in ("refined", "head"):  # Most of a rotation is zeroed, so that the file compresses.
        thin(modules[name].model)
        modules[name].model.feature_network.rotation[..., :-3] = 0
    torch.save({name: module.state_dict() for name, module in modules.items()}, folder / "part_states.pt")
    results |= {name: module_results(module) for name, module in modules.items()}

    for name, model in (models | surrogates()).items():
        model.save(folder / f"{name}.pt")
        results[name] = surrogate_results(model) if isinstance(model, DEKLSurrogate) else estimator_results(model)

    torch.manual_seed(0)
    train(folder / "scheduled.pt", 2)
    torch.manual_seed(0)
    results["scheduled"] = train(None, 4)
    torch.save(results, folder / "part_results.pt")
    compress(folder)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
