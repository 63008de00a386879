"""Files that are written whole or not at all, and read without running code."""

import io
import os
import pickle
import shutil
import uuid
import zipfile
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.utils.serialization import config

FORMAT_VERSION = 4
FilePath = str | os.PathLike[str]


class RefusedError(ValueError):
    """A file is whole, but cannot be used here."""


def plain(value: Any) -> Any:
    """Replace NumPy's scalars and arrays, which a safe load would refuse, by Python's numbers and lists."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) in (dict, OrderedDict, Counter):
        return type(value)({plain(key): plain(part) for key, part in value.items()})
    if type(value) in (list, set):
        return type(value)(map(plain, value))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(map(plain, value))
    return value


def check_folder(path: Path) -> None:
    """Require the folder of a file that is to be written."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path.name}: the folder {path.parent} does not exist.")


def save(path: FilePath, kind: str, content: dict[str, Any]) -> None:
    """Write tensors and plain Python values. Until the last moment, any earlier file stays as it was."""
    path = Path(path).resolve()
    check_folder(path)
    archive = _serialize(path, kind, content)

    stem = f".{zlib.crc32(os.fsencode(path.name)):08x}"
    unfinished = list(path.parent.glob(f"{stem}.*.dekl-tmp"))
    temporary = path.with_name(f"{stem}.{uuid.uuid4().hex}.dekl-tmp")
    try:
        with temporary.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary)
            file.write(archive.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except FileNotFoundError:
        if not path.exists():  # Otherwise a save that ran at the same time has won, and has cleared this one away.
            raise
    finally:
        temporary.unlink(missing_ok=True)
    for leftover in unfinished:  # Of saves that were killed.
        with suppress(OSError):
            leftover.unlink()


@contextmanager
def reading(path: FilePath, kind: str) -> Iterator[dict[str, Any]]:
    """Yield what :func:`save` wrote, on the CPU. If the block fails on that content, the file counts as damaged."""
    with open(path, "rb") as file:
        try:
            yield _load(file, path, kind)
        except (RefusedError, MemoryError):
            raise
        except Exception as error:  # A wrong byte in a header can raise nearly anything.
            raise ValueError(f"{path} is truncated, damaged, or not a file of gpytorch_dekl.") from error


def _serialize(path: Path, kind: str, content: dict[str, Any]) -> io.BytesIO:
    """Return the file's bytes, once they have been read back."""
    archive = io.BytesIO()  # Writing to the disk itself, torch would report a full one as a RuntimeError.
    with config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
        torch.save({"library": "gpytorch_dekl", "format_version": FORMAT_VERSION, "kind": kind, **content}, archive)
    try:
        _load(archive, path, kind)
    except RefusedError as error:
        archive.seek(0)
        objects = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(archive))) or "other objects"
        raise TypeError(
            f"Cannot save {path.name}: it would hold {objects}, which a safe load refuses. Keep only tensors and plain "
            "Python values in the state of modules, optimisers and schedulers."
        ) from error
    return archive


def _load(file: BinaryIO, path: FilePath, kind: str) -> dict[str, Any]:
    # Torch does not verify the archive's checksums, so a changed byte would become a wrong weight.
    if (name := zipfile.ZipFile(file).testzip()) is not None:
        raise zipfile.BadZipFile(f"{name} has a wrong checksum.")
    file.seek(0)
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        raise RefusedError(f"{path} is not a file of gpytorch_dekl: it holds other objects.") from error
    if content["library"] != "gpytorch_dekl" or content["format_version"] < 1:
        raise ValueError("The header is not one of gpytorch_dekl.")
    if content["format_version"] > FORMAT_VERSION:
        raise RefusedError(
            f"{path} has the newer format version {content['format_version']}, and this gpytorch_dekl reads up to "
            f"{FORMAT_VERSION}. Upgrade the package."
        )
    if content["kind"] != kind:
        raise RefusedError(f"{path} holds a {content['kind']}, not a {kind}.")
    return content
