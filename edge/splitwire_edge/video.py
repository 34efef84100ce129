"""Decodes video files, and notices frames that are missing from them."""

import contextlib
import errno
import threading
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from splitwire_common.errors import ImageError
from splitwire_common.images import check_pixel_count
from splitwire_common.limits import MAX_IMAGE_PIXELS
from splitwire_common.tensors import Array

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.codec.hwaccel import HWAccel
    from av.container import InputContainer

# Demuxers of real videos. Others would open further files or addresses, or render text files.
CONTAINERS = "asf,avi,flv,ivf,matroska,mov,mpeg,mpegts,nut,ogg,yuv4mpegpipe"
BARE_STREAMS = "h264,hevc,mjpeg,jpeg_pipe,mpegvideo"
# Recorders round the duration that they declare.
_DURATION_SLACK_S = 0.5
# FFmpeg counts the padding of its buffers too. The limit itself is checked on each track and frame.
_MAX_PADDED_PIXELS = str(MAX_IMAGE_PIXELS * 11 // 10)


def looks_like_video(path: Path) -> bool:
    import av

    try:
        with _opened(path, CONTAINERS) as video:
            # HEIC and AVIF photos come in a video's container.
            return bool(video.streams.video) and video.streams.video[0].frames != 1
    except (av.FFmpegError, OSError):
        return False


def decode_video(source: str) -> Iterator[tuple[Array, int]]:
    """Upright RGB frames, each with the number that the file claims to hold, or 0.

    Raises ImageError, after the frames that could be read, if the file is damaged or cut short.
    """
    converter = Converter(source)
    for frame, track in decode_frames(source):
        yield converter.rgb(frame), track.frames


def decode_frames(
    source: str, hardware: "HWAccel | None" = None
) -> "Generator[tuple[VideoFrame, VideoStream], None, None]":
    """As `decode_video`, but the frames are as they leave the decoder, each with its track."""
    import av

    count = 0
    try:
        with _opened(Path(source), f"{CONTAINERS},{BARE_STREAMS}", hardware) as video:
            for frame in _frames(video, source):
                yield frame, video.streams.video[0]
                count += 1
    except (av.FFmpegError, OSError) as error:
        problem = f"is damaged at frame {count}" if count else "cannot be read as an image or a video"
        raise ImageError(f"{source} {problem}: {error.strerror}") from error
    if count == 0:
        raise ImageError(f"{source} holds no frames")


class Converter:
    """Turns the frames of one source into arrays. Any thread may use it."""

    def __init__(self, source: str) -> None:
        from av.video.reformatter import VideoReformatter

        self._source = source
        # A reformatter holds megabytes of tables, and is not thread-safe.
        self._reformatter = VideoReformatter()
        self._lock = threading.Lock()
        # From PyAV 17, each would start a thread for every core.
        self._options: dict[str, Any] = {"threads": 1} if _pyav_version() >= 17 else {}

    def rgb(self, frame: "VideoFrame") -> Array:
        """Upright."""
        return np.rot90(self._convert(frame, format="rgb24"), round(frame.rotation / 90))

    def grey(self, frame: "VideoFrame", width: int, height: int) -> Array:
        return self._convert(frame, format="gray", width=width, height=height, interpolation="AREA")

    def _convert(self, frame: "VideoFrame", **target: Any) -> Array:
        import av

        check_pixel_count(frame.width, frame.height, self._source)
        try:
            with self._lock:
                return self._reformatter.reformat(frame, **target, **self._options).to_ndarray()
        except av.FFmpegError as error:
            problem = f"has {frame.format.name} pixels that cannot be converted: {error.strerror}"
            raise ImageError(f"{self._source} {problem}") from error


def open_input(
    target: str | BinaryIO, options: Mapping[str, str], hardware: "HWAccel | None", **arguments: Any
) -> "InputContainer":
    """Raises FFmpegError, or ImageError if the hardware has to be used and does not know the codec."""
    import av

    # Before PyAV 19, a title in a legacy encoding fails the whole file unless this is set.
    if _pyav_version() < 19:
        arguments["metadata_errors"] = "ignore"
    # "options" also reach the decoders that probe the tracks. Before PyAV 18 that crashes the process
    # if tracks appear during the probe, as they do in FLV and MPEG.
    keyword = "options" if _pyav_version() >= 18 else "container_options"
    arguments[keyword] = {**options, "max_pixels": _MAX_PADDED_PIXELS}
    try:
        video: InputContainer = av.open(target, "r", hwaccel=hardware, **arguments)
        return video
    except RuntimeError:
        if hardware is None:
            raise
    raise ImageError('the hardware decoder does not know this codec; set hardware_decoding = "auto"')


def video_track(video: "InputContainer", source: str) -> "VideoStream":
    """The first one, with a decoder that refuses oversized frames."""
    if not video.streams.video:
        raise ImageError(f"{source} has no video track")
    track = video.streams.video[0]
    if track.codec_context is None:
        raise ImageError(f"{source} has a video codec that FFmpeg cannot decode; use H.264 or H.265")
    _check_size(track, source)
    track.codec_context.options["max_pixels"] = _MAX_PADDED_PIXELS
    return track


def _check_size(track: "VideoStream", source: str) -> None:
    check_pixel_count(max(track.codec_context.width, 1), max(track.codec_context.height, 1), source)


def _pyav_version() -> int:
    import av

    return int(av.__version__.split(".")[0])


@contextlib.contextmanager
def _opened(path: Path, formats: str, hardware: "HWAccel | None" = None) -> "Iterator[InputContainer]":
    # Through a file object, so that FFmpeg does not read a name such as "a:b.mp4" as an address.
    with path.open("rb") as file, open_input(file, {"format_whitelist": formats}, hardware) as video:
        yield video


def _frames(video: "InputContainer", source: str) -> "Iterator[VideoFrame]":
    track = video_track(video, source)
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
        yield from _decode(track, packet, source)
    # Most demuxers take damage for the end of the file, without an error.
    declared_s = (video.duration or 0) / 1e6
    if packet_count != track.frames and end_s is not None and end_s < declared_s - _DURATION_SLACK_S:
        raise ImageError(f"{source} is cut short or damaged: it ends at {end_s:.1f} s of {declared_s:.1f} s")


def _decode(track: "VideoStream", packet: "Packet[Any]", source: str) -> "list[VideoFrame]":
    """FFmpeg has no error just for an oversized frame. Some decoders keep its size, and others forget it."""
    import av

    try:
        return track.decode(packet)
    except av.FFmpegError as error:
        _check_size(track, source)
        if error.errno == errno.EINVAL and not track.codec_context.width:
            problem = f"has frames of more than {MAX_IMAGE_PIXELS:,} pixels, or is damaged"
            raise ImageError(f"{source} {problem}. Scale it down first.") from error
        raise
