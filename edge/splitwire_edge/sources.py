"""Frames from images, folders and videos."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from splitwire_common.errors import ImageError
from splitwire_common.images import check_pixel_count, looks_like_image
from splitwire_common.limits import MAX_IMAGE_PIXELS
from splitwire_common.tensors import Array

logger = logging.getLogger(__name__)

_IMAGE_SUFFIXES = (
    ".avif .bmp .gif .heic .heif .jfif .jp2 .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()
)
_VIDEO_SUFFIXES = (
    ".3gp .avi .flv .h264 .h265 .hevc .m4v .mjpeg .mkv .mov .mp4 .mpeg .mpg .mts .ts .webm .wmv".split()
)
# Demuxers of real videos. Others would open further files or addresses, or render text files.
_VIDEO_FORMATS = "asf,avi,flv,h264,hevc,ivf,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,nut,ogg,yuv4mpegpipe"


@dataclass(frozen=True)
class SourceFrame:
    source: str
    # From 0 in a video; None for an image.
    index: int | None
    # An image's path, a video's RGB frame, or the reason why there is neither.
    content: Path | Array | ImageError
    # The number of frames that a video claims to have, or 0.
    count: int = 0


def list_files(sources: Iterable[str]) -> list[str | SourceFrame]:
    """Replaces each folder by its images and videos, in the order of their names, or by its error."""
    entries: list[str | SourceFrame] = []
    for source in sources:
        try:
            entries += _list_folder(source) if Path(source).is_dir() else [source]
        except OSError as error:
            entries.append(SourceFrame(source, None, ImageError(f"cannot read {source}: {error.strerror}")))
    return entries


def read_frames(entries: Iterable[str | SourceFrame]) -> Iterator[SourceFrame]:
    for entry in entries:
        if isinstance(entry, SourceFrame):
            yield entry
        elif _is_video(Path(entry)):
            yield from _read_video(entry)
        else:
            yield SourceFrame(entry, None, Path(entry))


def _list_folder(folder: str) -> list[str | SourceFrame]:
    paths = sorted(Path(folder).iterdir(), key=lambda path: path.name)
    wanted = [str(path) for path in paths if _is_media(path)]
    if not wanted:
        problem = f"{folder} holds no images or videos; its subfolders are not searched"
        return [SourceFrame(folder, None, ImageError(problem))]
    if skipped := len(paths) - len(wanted):
        logger.info("%s: skipped %d subfolders or files that are not images or videos", folder, skipped)
    return [*wanted]


def _is_media(path: Path) -> bool:
    # macOS leaves a "._" file of metadata beside each photo that it copies.
    if path.name.startswith("._") or (path.exists() and not path.is_file()):
        return path.is_file() and looks_like_image(path)
    return path.suffix.lower() in _IMAGE_SUFFIXES + _VIDEO_SUFFIXES or looks_like_image(path)


def _is_video(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in _IMAGE_SUFFIXES or not path.is_file():
        return False
    # A Motion-JPEG file starts as a JPEG does.
    return suffix == ".mjpeg" or not looks_like_image(path)


def _read_video(source: str) -> Iterator[SourceFrame]:
    import av

    index = 0
    options = {"format_whitelist": _VIDEO_FORMATS, "max_pixels": str(MAX_IMAGE_PIXELS)}
    try:
        # Through a file object, so that FFmpeg does not read a name such as "a:b.mp4" as an address.
        with (
            Path(source).open("rb") as file,
            av.open(file, "r", options=options, metadata_errors="ignore") as video,
        ):
            if not video.streams.video:
                raise ImageError(f"{source} has no video track")
            track = video.streams.video[0]
            check_pixel_count(max(track.width, 1), max(track.height, 1), source)
            track.codec_context.options["max_pixels"] = options["max_pixels"]
            for packet in video.demux(track):
                if packet.is_corrupt:
                    raise ImageError(f"{source} is cut short or damaged at frame {index}")
                for frame in packet.decode():
                    upright = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                    yield SourceFrame(source, index, upright, track.frames)
                    index += 1
            if index == 0:
                raise ImageError(f"{source} holds no frames")
    except ImageError as error:
        yield SourceFrame(source, index or None, error)
    except (av.FFmpegError, OSError) as error:
        problem = f"is damaged at frame {index}" if index else "cannot be read as an image or a video"
        yield SourceFrame(source, index or None, ImageError(f"{source} {problem}: {error.strerror}"))
