"""Checksums of tensors."""

import zlib

import torch
from torch import Tensor


def fingerprint(*tensors: Tensor) -> str:
    """Return the tensors' number of entries and their checksum."""
    checksum = 0
    for tensor in tensors:
        for block in torch.atleast_1d(tensor.detach()).split(4096):  # A table on disk must not be copied whole.
            block = block.float() if block.dtype == torch.bfloat16 else block
            checksum = zlib.crc32(block.cpu().numpy().tobytes(), checksum)
    return f"{sum(tensor.numel() for tensor in tensors)}:{checksum:08x}"
