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


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Make every new tensor and module on each available device in turn."""
    with torch.device(request.param):
        yield torch.device(request.param)
