"""Files that are written whole or not at all, and read without running code."""

import io
import os
import pickle
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

FORMAT_VERSION = 3
FilePath = str | os.PathLike[str]


class RefusedError(ValueError):
    """A file is whole, but cannot be used here."""


def plain(value: Any) -> Any:
    """Replace NumPy's scalars, which a safe load would refuse."""
    if type(value) is dict:
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def check_folder(path: Path) -> None:
    """Require the folder of a file that is to be written."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path.name}: the folder {path.parent} does not exist.")


def save(path: FilePath, kind: str, content: dict[str, Any]) -> None:
    """Write tensors and plain Python values. Until the last moment, any earlier file stays as it was."""
    path = Path(path).resolve()
    check_folder(path)
    archive = io.BytesIO()  # Writing to the disk itself, torch would report a full one as a RuntimeError.
    torch.save({"library": "gpytorch_dekl", "format_version": FORMAT_VERSION, "kind": kind, **content}, archive)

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


def _load(file: io.BufferedReader, path: FilePath, kind: str) -> dict[str, Any]:
    # Torch does not verify the archive's checksums, so a changed byte would become a wrong weight.
    if (name := zipfile.ZipFile(file).testzip()) is not None:
        raise zipfile.BadZipFile(f"{name} has a wrong checksum.")
    file.seek(0)
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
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
