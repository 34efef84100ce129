"""Saves pictures with their detections drawn in."""

import colorsys
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from splitwire._cli.console import printable
from splitwire_common.detections import Detections
from splitwire_common.errors import SplitwireError
from splitwire_common.tensors import Array

_MAX_STEM_BYTES = 200
_MARK = b"annotated by splitwire"
_GOLDEN_RATIO = 0.618034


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


def annotate(rgb: Array, found: Detections) -> Image.Image:
    picture = Image.fromarray(rgb)
    canvas = ImageDraw.Draw(picture)
    line_width = max(2, round(max(picture.size) / 320))
    font = ImageFont.load_default(6 * line_width + 2)
    # The best come last, and so lie on top.
    rows = list(zip(found.class_ids.tolist(), found.labels, found.scores, found.boxes.tolist(), strict=True))[
        ::-1
    ]
    for class_id, _, _, box in rows:
        canvas.rectangle(box, outline=_color(class_id), width=line_width)
    if found.landmarks is not None:
        radius = 0.75 * line_width
        for class_id, points in zip(found.class_ids.tolist(), found.landmarks.tolist(), strict=True):
            for x, y in points:
                canvas.ellipse((x - radius, y - radius, x + radius, y + radius), fill=_color(class_id))
    for class_id, label, score, box in rows:
        text = f"{printable(label)} {score:.2f}"
        _, _, right, bottom = canvas.textbbox((0, 0), text, font)
        width, height = right + 2 * line_width, bottom + line_width
        left = max(0, min(box[0], picture.width - width))
        top = box[1] - height if box[1] >= height else box[1]
        canvas.rectangle((left, top, left + width, top + height), fill=_color(class_id))
        canvas.text((left + line_width, top), text, fill="black", font=font)
    return picture


def _color(class_id: int) -> tuple[int, ...]:
    """Light enough for black text, and far from the colours of neighbouring IDs."""
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb((0.3 + class_id * _GOLDEN_RATIO) % 1, 0.6, 1)
    )


def _is_replaceable(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _MARK in file.read(128)
    except OSError:
        return not os.path.lexists(path)


def _identity(path: str | Path) -> str:
    # Many file systems ignore case.
    return os.path.realpath(path).casefold()
