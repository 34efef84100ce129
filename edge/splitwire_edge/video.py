"""Decodes video files, and notices frames that are missing from them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from splitwire_common.errors import ImageError
from splitwire_common.images import check_pixel_count
from splitwire_common.limits import MAX_IMAGE_PIXELS
from splitwire_common.tensors import Array

if TYPE_CHECKING:
    from av.container import InputContainer

# Demuxers of real videos. Others would open further files or addresses, or render text files.
_CONTAINERS = "asf,avi,flv,ivf,matroska,mov,mpeg,mpegts,nut,ogg,yuv4mpegpipe"
_BARE_STREAMS = "h264,hevc,mjpeg,jpeg_pipe,mpegvideo"
# Recorders round the duration that they declare.
_DURATION_SLACK_S = 0.5


def looks_like_video(path: Path) -> bool:
    import av

    try:
        with _opened(path, _CONTAINERS) as video:
            # HEIC and AVIF photos come in a video's container.
            return bool(video.streams.video) and video.streams.video[0].frames != 1
    except (av.FFmpegError, OSError):
        return False


def decode_video(source: str) -> Iterator[tuple[Array, int]]:
    """Upright RGB frames, each with the number that the file claims to hold, or 0.

    Raises ImageError, after the frames that could be read, if the file is damaged or cut short.
    """
    import av

    count = 0
    try:
        with _opened(Path(source), f"{_CONTAINERS},{_BARE_STREAMS}") as video:
            for rgb in _frames(video, source):
                yield rgb, video.streams.video[0].frames
                count += 1
    except (av.FFmpegError, OSError) as error:
        problem = f"is damaged at frame {count}" if count else "cannot be read as an image or a video"
        raise ImageError(f"{source} {problem}: {error.strerror}") from error
    if count == 0:
        raise ImageError(f"{source} holds no frames")


@contextlib.contextmanager
def _opened(path: Path, formats: str) -> "Iterator[InputContainer]":
    import av

    options = {"format_whitelist": formats, "max_pixels": str(MAX_IMAGE_PIXELS)}
    # Before PyAV 19, a title in a legacy encoding fails the whole file unless this is set.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    # Through a file object, so that FFmpeg does not read a name such as "a:b.mp4" as an address.
    with path.open("rb") as file, av.open(file, "r", options=options, **lenient) as video:
        yield video


def _frames(video: "InputContainer", source: str) -> Iterator[Array]:
    if not video.streams.video:
        raise ImageError(f"{source} has no video track")
    track = video.streams.video[0]
    check_pixel_count(max(track.codec_context.width, 1), max(track.codec_context.height, 1), source)
    track.codec_context.options["max_pixels"] = str(MAX_IMAGE_PIXELS)
    packet_count, end_s = 0, None
    # All tracks, since the declared duration is that of the longest.
    for packet in video.demux():
        if packet.pts is not None and packet.time_base:
            end_s = max(end_s or 0.0, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index != track.index:
            continue
        if packet.is_corrupt:
            raise ImageError(f"{source} is cut short or damaged")
        packet_count += packet.size > 0
        for frame in track.decode(packet):
            yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
    # Most demuxers take damage for the end of the file, without an error.
    declared_s = (video.duration or 0) / 1e6
    if packet_count != track.frames and end_s is not None and end_s < declared_s - _DURATION_SLACK_S:
        raise ImageError(f"{source} is cut short or damaged: it ends at {end_s:.1f} s of {declared_s:.1f} s")
