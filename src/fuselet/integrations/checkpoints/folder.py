"""Finds a checkpoint's files, and says which one is at fault."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HFValidationError

from fuselet.formats import CheckpointError


class Folder:
    """A local folder, or a repository on the hub, of which only the files that are asked for are fetched."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.name, self._is_local = os.fspath(location), os.path.isdir(location)

    def find(self, name: str) -> Path | None:
        if self._is_local:
            return path if (path := Path(self.name, name)).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name))
        except HFValidationError:
            raise FileNotFoundError(
                f"load: {self.name} is not a folder, a file or a name on the hub"
            ) from None
        except EntryNotFoundError:
            return None

    def get(self, name: str, role: str) -> Path:
        if (path := self.find(name)) is None:
            raise FileError(f"{Path(self.name, name)}: the file is missing, {role}")
        return path


def read_json(path: Path) -> dict[str, Any]:
    with blaming(path):
        return dict(json.loads(path.read_bytes()))


class FileError(CheckpointError):
    """One whose message starts with the file."""


def bad_tensor(path: Path | str, tensor: str, cause: str) -> FileError:
    return FileError(f"{path}: tensor {tensor} {cause}")


@contextlib.contextmanager
def blaming(path: Path | str, what: str = "it cannot be read") -> Iterator[None]:
    """Around a library's parsing, which fails on a damaged file in whatever way it happens to."""
    try:
        yield
    except (FileError, ImportError):
        raise
    except Exception as error:
        cause = error if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        raise FileError(f"{path}: {what}: {cause}") from error
