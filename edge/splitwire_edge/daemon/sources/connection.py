"""One connection to a camera, from opening it until it fails."""

import errno
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from splitwire_edge.daemon.sources.backlog import Arrival, Backlog
from splitwire_edge.video import BARE_STREAMS, CONTAINERS, open_input, video_track

if TYPE_CHECKING:
    from av import FFmpegError, VideoFrame
    from av.codec.hwaccel import HWAccel

# For each scheme, all that FFmpeg may use. Without "file", no redirect or description leads to the disk.
PROTOCOLS = {
    "rtsp": "tcp,rtp",
    "rtsps": "tcp,tls,rtp",
    "http": "http,https,tcp,tls",
    "https": "https,tcp,tls",
    "rtmp": "rtmp,tcp",
    "rtmps": "rtmps,tcp,tls",
}
# They share the slices of one frame. Threads that take whole frames would each add a frame of delay.
_DECODER_THREADS = 2
# How soon a wait notices that it is to stop.
_POLL_S = 0.2


class CameraError(Exception):
    """Why a camera gives no frames, in words that hold no secret."""


class LoginError(CameraError):
    """The camera refuses the credentials."""


class DecodingError(CameraError):
    """Video arrives, but no frames come of it."""


class Connection:
    """Reads on a thread of its own, which dates packets as they arrive and never blocks the watchdog."""

    def __init__(self, url: str, timeout_s: float, hardware: "HWAccel | None") -> None:
        """Blocks. Raises CameraError or ImageError."""
        import av

        self._timeout_s = timeout_s
        self._backlog = Backlog()
        self._is_closing = False
        self._ending: str | None = None
        demuxer, options = _settings(url, timeout_s)
        failure, started_s = None, time.monotonic()
        try:
            self._video = open_input(url, options, hardware, format=demuxer, timeout=(timeout_s, timeout_s))
        except av.FFmpegError as error:
            failure = _explained(error, started_s, timeout_s)
        if failure:
            # Outside the handler, so that PyAV's error, which quotes the address, is not chained to it.
            raise failure
        try:
            self._track = video_track(self._video, "the stream")
            self._track.codec_context.thread_count = _DECODER_THREADS
            self._reader = threading.Thread(target=self._read, name="camera-reader", daemon=True)
            self._reader.start()
        except BaseException:
            self._video.close()
            raise

    @property
    def shed(self) -> int:
        return self._backlog.shed

    @property
    def uses_hardware(self) -> bool:
        return self._track.codec_context.is_hwaccel

    def frames(self, stopping: threading.Event) -> "Iterator[tuple[VideoFrame, float]]":
        """Each with its arrival by time.monotonic. Raises CameraError, unless `stopping` ends it."""
        fresh_s, barren_packets = time.monotonic(), 0
        while not stopping.is_set():
            ending = self._ending
            arrival = self._backlog.get(_POLL_S)
            if arrival is not None:
                barren_packets += 1
                for frame in self._decode(arrival):
                    yield frame, arrival.arrived_s
                    fresh_s, barren_packets = time.monotonic(), 0
            elif ending is not None:
                raise CameraError(ending)
            if time.monotonic() - fresh_s > self._timeout_s:
                if barren_packets > 1:
                    raise DecodingError(
                        f"video arrives, but none could be decoded for {self._timeout_s:g} s; check the "
                        "camera's codec, and that its key frames are less than stall_timeout_s apart"
                    )
                raise CameraError(_silence(self._timeout_s))

    def close(self) -> None:
        """Blocks until the reader's next packet or time-out: FFmpeg cannot be closed under it."""
        self._is_closing = True
        self._reader.join()
        self._video.close()

    def _decode(self, arrival: Arrival) -> "list[VideoFrame]":
        import av

        try:
            return self._track.codec_context.decode(arrival.packet)
        except av.FFmpegError:
            # The decoder recovers at the next key frame, and the watchdog acts if it does not.
            return []

    def _read(self) -> None:
        import av

        ending, heard_s = "the camera ended the stream", time.monotonic()
        try:
            # All tracks, or a stream of nothing but sound would never let this loop look up.
            for packet in self._video.demux():
                if self._is_closing:
                    break
                heard_s = time.monotonic()
                if packet.stream.index == self._track.index and packet.size and not packet.is_corrupt:
                    self._backlog.put(Arrival(packet, heard_s))
        except av.FFmpegError as error:
            # HTTP reports the end of a stream without a length as an I/O error.
            if error.errno != errno.EIO:
                ending = str(_explained(error, heard_s, self._timeout_s))
        except IndexError:
            # PyAV's, at the end of a stream that has gained a track since it was opened.
            pass
        finally:
            self._ending = ending
            self._backlog.close()


def _settings(url: str, timeout_s: float) -> tuple[str | None, dict[str, str]]:
    """The demuxer, if it is known, and FFmpeg's options."""
    # "fflags" also takes away PyAV's "genpts", which holds packets back. "nobuffer" would lose a key frame.
    options = {"fflags": "discardcorrupt", "analyzeduration": "1000000", "fpsprobesize": "0", "threads": "1"}
    scheme, is_address, _ = url.partition("://")
    if not is_address:
        return "v4l2", options
    timeout_us = str(round(timeout_s * 1e6))
    options["protocol_whitelist"] = PROTOCOLS[scheme]
    if scheme.startswith("rtsp"):
        # The description names the codec, so there is little to analyse.
        rtsp = {"rtsp_transport": "tcp", "allowed_media_types": "video", "analyzeduration": "100000"}
        return "rtsp", {**options, **rtsp, "timeout": timeout_us}
    # Not "timeout", which makes RTMP listen for a connection.
    options["rw_timeout"] = timeout_us
    if scheme.startswith("rtmp"):
        return "live_flv", {**options, "rtmp_live": "live"}
    return None, {**options, "format_whitelist": f"mpjpeg,{CONTAINERS},{BARE_STREAMS}", "seekable": "0"}


def _silence(timeout_s: float) -> str:
    return f"the camera sent no video for {timeout_s:g} s; check its power and its network"


def _explained(error: "FFmpegError", waited_since_s: float, timeout_s: float) -> CameraError:
    """From the error's code alone: its text holds the address."""
    import av

    if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
        return LoginError("the camera refused the user name or password; check them")
    # RTSP and TLS report a time-out in their handshakes as invalid data or an I/O error.
    if isinstance(error, av.ExitError | TimeoutError) or time.monotonic() - waited_since_s >= timeout_s:
        return CameraError(_silence(timeout_s))
    if isinstance(error, av.HTTPNotFoundError):
        return CameraError("the camera has no stream at this path; check the path in source")
    remedies: dict[int | None, str] = {
        errno.ENOENT: "check that the camera is plugged in",
        errno.EACCES: "check that the daemon's user may use it; a device needs the group video",
        errno.EIO: "check the host name in source, and whether the camera uses TLS",
        errno.EHOSTUNREACH: "check its power and its network",
        errno.EBUSY: "another program is using it",
        errno.ECONNREFUSED: "check that it is up, and the port in source",
    }
    remedy = remedies.get(error.errno, "check that source is the address of its video stream")
    return CameraError(f"cannot read from the camera ({error.strerror}); {remedy}")
