"""Files of fitted functions. Nothing here knows how they were fitted, or any part that only an adapter needs."""

from . import archive, parts
from .kernels import as_described, build_kernel, describe_kernel
from .networks import StoredNetwork, as_bytes, from_bytes
from .states import take
