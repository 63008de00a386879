import gc
import os
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec

import gpytorch
import pytest
import torch

import gpytorch_dekl
from gpytorch_dekl._utils import minimize
from gpytorch_dekl.inference import _features, _tasks
from gpytorch_dekl.models import _kernel_features

# The workers and any other child processes inherit this. With a pool of threads each, they would fight for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# The search for doctests would import it, and so make the mock torch's accelerator in every test.
collect_ignore = ["tests/mock_device.py"]
if find_spec("ax") is None:
    collect_ignore.append("gpytorch_dekl/botorch/_ax.py")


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


@pytest.fixture
def few_features(monkeypatch):
    """A fit costs the cube of its features. This is for grids, and for tests that compare two routes."""
    monkeypatch.setattr(_features, "_NUM_FEATURES", 64)
    monkeypatch.setattr(_kernel_features, "_MAX_LANDMARKS", 64)


@pytest.fixture
def rough_fits(monkeypatch):
    """Every search stops after one step. This is for tests whose claims hold for any fit, such as those of files."""
    monkeypatch.setattr(minimize, "_TOLERANCE", torch.inf)
    monkeypatch.setattr(_tasks, "_LEAST_STEPS", 25)


def pytest_collection_finish():
    """The libraries hold millions of objects, which every full garbage collection would walk."""
    gc.freeze()


# The mock runs each operation in Python, so it takes the algebra's tests and leaves out the long fits.
ON_THE_MOCK = ("conditioning", "devices", "distributions", "exact_gp", "golden", "kernels", "learners")


def pytest_addoption(parser):
    parser.addoption("--mock-device", action="store_true", help="run only the core numerical tests, on a mock GPU")


def pytest_generate_tests(metafunc):
    names = ["mock"] if metafunc.config.getoption("mock_device") else ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
    if "accelerator" in metafunc.fixturenames:
        metafunc.parametrize("accelerator", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("mock_device"):
        core = [item for item in items if item.path.stem.removeprefix("test_") in ON_THE_MOCK]
        items[:] = [item for item in core if "accelerator" in item.fixturenames]


@pytest.fixture
def accelerator(request):
    """Each available device in turn. New tensors still start on the CPU, as they do for a user."""
    with import_module("mock_device").mocked() if request.param == "mock" else nullcontext(request.param) as name:
        yield torch.device(name)


@pytest.fixture
def device(accelerator):
    """Make every new tensor and module on each available device in turn."""
    with accelerator:
        yield accelerator
