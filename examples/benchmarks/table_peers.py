"""The models of the comparison on real tables. Each takes frames as pandas reads them, and runs on one thread."""

import time
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import norm
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import TargetEncoder

from examples.metrics import LEVELS
from gpytorch_dekl.sklearn import DEKLClassifier, DEKLRegressor


class Task(NamedTuple):
    """Training rows in random order, test inputs, the number of classes or 0, and any limit on the steps."""

    x: pd.DataFrame
    y: np.ndarray
    test_x: pd.DataFrame
    num_classes: int
    steps: int | None


class Prediction(NamedTuple):
    """Means or class probabilities, the processor seconds of their model's fit, and any quantiles at ``LEVELS``."""

    values: np.ndarray
    seconds: float
    quantiles: np.ndarray | None = None


def fit_and_predict(model: object, task: Task, **options: object) -> Prediction:
    start = time.process_time()
    model.fit(task.x, task.y, **options)
    seconds = time.process_time() - start
    if not task.num_classes:
        return Prediction(model.predict(task.test_x), seconds)
    probabilities = np.zeros((len(task.test_x), task.num_classes))
    probabilities[:, model.classes_] = model.predict_proba(task.test_x)
    return Prediction(probabilities, seconds)


def without_dates(task: Task) -> Task:
    """Split each date into five numbers, and make text categorical, with a level for missing."""
    table = pd.concat([task.x, task.test_x], ignore_index=True)
    for name in table.select_dtypes(["datetime", "datetimetz"]):
        dates = table.pop(name).dt
        for part in ("year", "month", "day", "dayofweek", "hour"):
            table[f"{name} {part}"] = getattr(dates, part)
    for name in table.select_dtypes(exclude="number"):
        table[name] = table[name].astype(object).fillna("missing").astype(str).astype("category")
    table.columns = [f"x{place}" for place in range(table.shape[1])]  # LightGBM refuses punctuation.
    return task._replace(x=table[: len(task.x)], test_x=table[len(task.x) :])


def dekl(task: Task) -> Prediction:
    model = (DEKLClassifier if task.num_classes else DEKLRegressor)(
        num_steps=task.steps, random_state=0, progress=False
    )
    prediction = fit_and_predict(model, task)
    return (
        prediction if task.num_classes else prediction._replace(quantiles=model.predict(task.test_x, quantiles=LEVELS))
    )


def catboost(task: Task) -> Prediction:
    """Its defaults. The quantiles come from a second model, which stops on the last fifth of the rows."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    task, end = without_dates(task), round(0.8 * len(task.y))
    categories = list(task.x.select_dtypes("category"))
    options = {"cat_features": categories, "thread_count": 1, "verbose": False, "allow_writing_files": False}
    if task.num_classes:
        return fit_and_predict(CatBoostClassifier(iterations=task.steps, **options), task)
    prediction = fit_and_predict(CatBoostRegressor(iterations=task.steps, **options), task)
    loss = "MultiQuantile:alpha=" + ",".join(map(str, LEVELS))
    model = CatBoostRegressor(iterations=task.steps or 600, learning_rate=0.08, loss_function=loss, **options)
    model.fit(task.x[:end], task.y[:end], eval_set=(task.x[end:], task.y[end:]), early_stopping_rounds=50)
    return prediction._replace(quantiles=np.sort(model.predict(task.test_x)))


def lightgbm(task: Task) -> Prediction:
    """Up to 1,000 trees at a rate of 0.05, stopped on the last fifth of the rows. Each quantile has its own model."""
    from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping

    task, end = without_dates(task), round(0.8 * len(task.y))
    options = {"n_estimators": task.steps or 1000, "learning_rate": 0.05, "n_jobs": 1, "verbose": -1}
    first = task._replace(x=task.x[:end], y=task.y[:end])
    is_checked = (np.arange(len(task.y)) >= end) & (np.isin(task.y, first.y) | (not task.num_classes))

    def run(model: object) -> Prediction:
        checks = [(task.x[is_checked], task.y[is_checked])]
        return fit_and_predict(model, first, eval_set=checks, callbacks=[early_stopping(30, verbose=False)])

    if task.num_classes:
        return run(LGBMClassifier(**options))
    quantiles = [run(LGBMRegressor(objective="quantile", alpha=level, **options)).values for level in LEVELS]
    return run(LGBMRegressor(**options))._replace(quantiles=np.sort(np.column_stack(quantiles)))


def realmlp(task: Task) -> Prediction:
    """Pytabkit's defaults, with medians and indicators for missing numbers. The classifier is tuned for log loss."""
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    task = without_dates(task)
    if len(numbers := task.x.select_dtypes("number").columns):
        imputer = SimpleImputer(strategy="median", add_indicator=True).set_output(transform="pandas")
        imputer.fit(task.x[numbers])
        x, test_x = (
            rows.drop(columns=numbers).join(imputer.transform(rows[numbers])) for rows in (task.x, task.test_x)
        )
        task = task._replace(x=x, test_x=test_x)
    options = {"n_epochs": task.steps, "n_threads": 1, "random_state": 0, "device": "cpu"}
    if task.num_classes:
        model = RealMLP_TD_Classifier(val_metric_name="cross_entropy", use_ls=False, **options)
    else:
        model = RealMLP_TD_Regressor(**options)
    return fit_and_predict(model, task)


def ngboost(task: Task) -> Prediction:
    """A Gaussian, by up to 1,000 trees at a rate of 0.04, on imputed numbers and target-encoded categories."""
    from ngboost import NGBRegressor

    task, end, start = without_dates(task), round(0.8 * len(task.y)), time.process_time()
    encoder = make_column_transformer(
        (TargetEncoder(target_type="continuous"), make_column_selector(dtype_include="category")),
        remainder=SimpleImputer(strategy="median", add_indicator=True),
    )
    x = encoder.fit_transform(task.x, task.y)
    model = NGBRegressor(n_estimators=task.steps or 1000, learning_rate=0.04, random_state=0, verbose=False)
    model.fit(x[:end], task.y[:end], X_val=x[end:], Y_val=task.y[end:], early_stopping_rounds=30)
    seconds = time.process_time() - start
    normal = model.pred_dist(encoder.transform(task.test_x), max_iter=model.best_val_loss_itr + 1)
    return Prediction(normal.loc, seconds, norm.ppf(LEVELS, normal.loc[:, None], normal.scale[:, None]))


METHODS = {"DEKL": dekl, "CatBoost": catboost, "LightGBM": lightgbm, "RealMLP": realmlp, "NGBoost": ngboost}
