"""What the daemon knows of a frame, and what it reports when the frame ends."""

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from splitwire_common.detections import Detections


@dataclass(frozen=True)
class FrameInfo:
    # The same if the frame is ever reported twice.
    id: str
    camera: str
    frame: int
    # A path, or an address without its credentials.
    source: str
    # Seconds since the epoch.
    captured_at: float
    # Seconds on the source's own clock: the position in a file, or else `captured_at`.
    clock_s: float


@dataclass(frozen=True)
class FrameResult:
    info: FrameInfo
    # The detections that the camera's filters have left, or why the frame failed.
    outcome: Detections | str
    # Both empty for a frame that could not be read.
    model: str = ""
    digest: str = ""
    # For each detection, the zones that it is in. None if the camera has no zones.
    zones: tuple[tuple[str, ...], ...] | None = None
    # Whether it comes from the spool, and so perhaps after younger frames.
    is_replayed: bool = False

    def to_dict(self) -> dict[str, Any]:
        info, outcome = self.info, self.outcome
        return {
            "id": info.id,
            "camera": info.camera,
            "frame": info.frame,
            "captured_at": iso_time(info.captured_at),
            "source": info.source,
            **({"model": self.model, "digest": self.digest} if self.digest else {}),
            **(outcome.to_dict() if isinstance(outcome, Detections) else {"error": outcome}),
            **({} if self.zones is None else {"zones": list(map(list, self.zones))}),
            **({"replayed": True} if self.is_replayed else {}),
        }


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="milliseconds")
