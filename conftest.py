import gpytorch
import pytest
import torch

import gpytorch_dekl


@pytest.fixture(autouse=True)
def _seed_and_doctest_names(doctest_namespace):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    doctest_namespace.update({name: getattr(gpytorch_dekl, name) for name in gpytorch_dekl.__all__})
    doctest_namespace.update(torch=torch, nn=torch.nn, gpytorch=gpytorch)


@pytest.fixture(autouse=True)
def _gpytorchs_own_defaults(request):
    """Importing BoTorch changes these for the whole process, which would hide the paths above 800 points."""
    if any(name in request.node.nodeid for name in ("botorch", "test_benchmarks", "test_examples")):
        yield
        return
    settings = gpytorch.settings
    with settings.fast_computations(), settings.max_cholesky_size(800), settings.cholesky_max_tries(3):
        yield


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Make every new tensor and module on each available device in turn."""
    with torch.device(request.param):
        yield torch.device(request.param)
