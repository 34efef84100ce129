"""Saves pictures with their detections drawn in."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from splitwire_common.detections import Detections
from splitwire_common.drawing import annotate
from splitwire_common.errors import SplitwireError
from splitwire_common.tensors import Array

_MAX_STEM_BYTES = 200
_MARK = b"annotated by splitwire"


class Gallery:
    """A folder of annotated pictures. They replace only those of an earlier run, and never a source."""

    def __init__(self, folder: Path, sources: Iterable[str]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SplitwireError(f"cannot make the folder {folder}: {error.strerror}") from error
        self._folder = folder
        self._taken = set(map(_identity, sources))

    def save(self, source: str, frame: int | None, rgb: Array, found: Detections) -> Path:
        stem = os.fsdecode(os.fsencode(Path(source).stem)[:_MAX_STEM_BYTES])
        stem += "" if frame is None else f"-{frame:06d}"
        names = (f"{stem}.jpg" if copy == 1 else f"{stem}-{copy}.jpg" for copy in itertools.count(1))
        paths = (self._folder / name for name in names)
        path = next(path for path in paths if _identity(path) not in self._taken and _is_replaceable(path))
        self._taken.add(_identity(path))
        try:
            annotate(rgb, found).save(path, "JPEG", quality=92, comment=_MARK)
        except OSError as error:
            raise SplitwireError(f"cannot write {path}: {error.strerror or error}") from error
        return path


def _is_replaceable(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _MARK in file.read(128)
    except OSError:
        return not os.path.lexists(path)


def _identity(path: str | Path) -> str:
    # Many file systems ignore case.
    return os.path.realpath(path).casefold()
