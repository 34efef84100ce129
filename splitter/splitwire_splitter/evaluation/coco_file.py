"""Reads labels in COCO's format, and finds those of each frame."""

import collections
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import pydantic
from pydantic import Field, FiniteFloat

from splitwire_common.errors import SpecError
from splitwire_common.files import read_text
from splitwire_splitter.evaluation.frames import FrameInfo


class Annotation(pydantic.BaseModel):
    image_id: int | str
    category_id: int
    # x, y, width, height.
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False


class _Image(pydantic.BaseModel):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None

    @property
    def parts(self) -> tuple[str, ...]:
        return PurePosixPath(self.file_name.replace("\\", "/")).parts


class _Category(pydantic.BaseModel):
    id: int
    name: str


class _File(pydantic.BaseModel):
    images: list[_Image]
    annotations: list[Annotation]
    categories: list[_Category] = Field(min_length=1)


def read_labels(path: Path, frames: Sequence[FrameInfo]) -> tuple[list[list[Annotation]], dict[int, str]]:
    """Each frame's annotations, and the names of the categories by ID. Raises SpecError."""
    file = _parse(path)
    images, annotations = collections.defaultdict(list), collections.defaultdict(list)
    for image in file.images:
        images[image.parts[-1:]].append(image)
    for annotation in file.annotations:
        annotations[annotation.image_id].append(annotation)
    if missing := [frame.source for frame in frames if (Path(frame.source).name,) not in images]:
        raise SpecError(
            f"{path} does not list {len(missing)} of the {len(frames)} images, such as {missing[0]}"
        )
    listed = [_entry_of(frame, images[Path(frame.source).name,], path) for frame in frames]
    return [annotations[image.id] for image in listed], {each.id: each.name for each in file.categories}


def _parse(path: Path) -> _File:
    try:
        return _File.model_validate_json(read_text(path))
    except pydantic.ValidationError as error:
        # Only the first: a fault in one annotation is usually in all of them.
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise SpecError(f"{path} is not a COCO instances file: {where}: {first['msg']}") from error
    except (OSError, ValueError) as error:
        raise SpecError(f"cannot read the labels {path}: {getattr(error, 'strerror', error)}") from error


def _entry_of(frame: FrameInfo, namesakes: list[_Image], path: Path) -> _Image:
    if len(namesakes) > 1:
        parts = Path(frame.source).absolute().parts
        namesakes = [image for image in namesakes if parts[-len(image.parts) :] == image.parts]
        if len(namesakes) != 1:
            raise SpecError(f"{path} lists several images named like {frame.source}, and no folder decides")
    image, width, height = namesakes[0], frame.placement.source_width, frame.placement.source_height
    if image.width and image.height and (image.width, image.height) != (width, height):
        raise SpecError(
            f"{frame.source} has {width}x{height} pixels when upright, but its labels in {path} are for "
            f"{image.width:g}x{image.height:g}"
        )
    return image
