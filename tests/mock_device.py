"""A stand-in for a GPU. Its tensors keep their values on the CPU, but refuse to meet the CPU's, as CUDA's do.

It takes over torch's spare backend for the rest of the process, so it runs only under ``pytest --mock-device``.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("mock")
torch.mock.get_amp_supported_dtype = lambda: [torch.bfloat16]
DEVICE = torch.device("mock", 0)
# CUDA lets these take tensors of both devices.
_TRANSFERS = ("copy_", "_to_copy")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


class Away(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = cls._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.home = values
        return tensor

    def __repr__(self):
        return f"Away({self.home})"

    def tolist(self):
        return self.home.tolist()

    def __tensor_flatten__(self):
        return ["home"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Away(tensors["home"])

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _check_devices(name, first, tensors):
    at_home = [tensor for tensor in tensors if not isinstance(tensor, Away) and tensor.dim()]
    mixed = not isinstance(first, Away) if name in _INDEXING else at_home and name not in _TRANSFERS
    if mixed:
        raise RuntimeError(f"{name} got tensors on the mock device and on the CPU.")


def _check_determinism(operation, name, tensors):
    """Refuse what torch.use_deterministic_algorithms lists for CUDA, of the operations that statistics use."""
    is_weighted_count = name == "bincount" and len(tensors) > 1
    is_median_with_indices = name in ("median", "nanmedian") and operation._overloadname == "dim"
    if is_weighted_count or is_median_with_indices or (name == "cumsum" and tensors[0].is_floating_point()):
        raise RuntimeError(f"{name} has no deterministic implementation on a GPU.")


def _run(operation, args, kwargs):
    name = operation.overloadpacket.__name__
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    away = {id(tensor.home): tensor for tensor in tensors if isinstance(tensor, Away)}
    if away:
        _check_devices(name, args[0], tensors)
        _check_determinism(operation, name, tensors)
    destination = kwargs.get("device") or (DEVICE if away else torch.device("cpu"))
    home_args, home_kwargs = tree_map_only(Away, lambda tensor: tensor.home, (args, kwargs))
    if destination.type == DEVICE.type and "device" in kwargs:
        home_kwargs["device"] = torch.device("cpu")
    result = operation(*home_args, **home_kwargs)
    if torch.Tag.inplace_view in operation.tags and away:
        return return_and_correct_aliasing(operation, args, kwargs, Away(result))
    if name == "copy_":
        return args[0]
    if destination.type != DEVICE.type:
        return result
    if operation.is_view and isinstance(args[0], Away) and not args[0].is_inference():
        with torch.inference_mode(False):  # As on a real device, the view of an ordinary tensor is ordinary.
            return tree_map_only(torch.Tensor, Away, result)
    written = away if operation._schema.is_mutable else {}
    return tree_map_only(
        torch.Tensor, lambda values: written[id(values)] if id(values) in written else Away(values), result
    )


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _as_index(values):
    return torch.tensor(values, dtype=None if len(values) else torch.long, device="cpu")


class _PythonValues(TorchFunctionMode):
    """Torch turns Python values into tensors below the dispatcher, so make those on the CPU and send them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function == torch.Tensor.data.__set__ and isinstance(args[1], Away):
            args[0].home = args[1].home
        if function is torch.Tensor.new_tensor and isinstance(args[0], Away):
            return args[0].home.new_tensor(*args[1:], **kwargs).to(DEVICE)
        if function is torch.unravel_index and isinstance(args[0], Away):
            return tuple(part.to(DEVICE) for part in function(args[0].home, *args[1:], **kwargs))
        is_sent = function in (torch.tensor, torch.as_tensor) and "mock" in str(kwargs.get("device"))
        if is_sent and not isinstance(args[0], Away):
            return function(*args, **{**kwargs, "device": "cpu"}).to(DEVICE)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], Away):
            tensor, index, *values = args
            parts = index if isinstance(index, tuple) else (index,)
            index = tuple(_as_index(part) if isinstance(part, list | range) else part for part in parts)
            values = [each if torch.is_tensor(each) else tensor.home.new_tensor(each).to(DEVICE) for each in values]
            args = (tensor, index, *values)
        return function(*args, **kwargs)


@contextmanager
def mocked():
    """Make the device usable. It has no fused optimisers."""
    adam = torch.optim.Adam.__init__

    def unfused(*args, **options):
        adam(*args, **{**options, "fused": None, "foreach": False})

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.optim.Adam, "__init__", unfused))
        for context in (torch.autograd.set_multithreading_enabled(False), _PythonValues(), _Factories()):
            stack.enter_context(context)
        yield DEVICE
