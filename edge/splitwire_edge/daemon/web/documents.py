"""The JSON that the page reads."""

import base64
import dataclasses
import hashlib
import io
import threading
import time
from typing import Any

from splitwire_edge.daemon.status import CameraStatus, Latest, Status

MAX_PICTURE_SIDE = 640
_JPEG_QUALITY = 70

# One picture at a time, so that viewers cannot take the cameras' processor or memory.
_picture_lock = threading.Lock()


def camera_key(name: str) -> str:
    """Stands for the name in URLs. Unlike a position in the list, it survives a reload."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]


def status_document(status: Status) -> dict[str, Any]:
    return {
        "device": status.device,
        "uptime_s": status.uptime_s,
        "problems": status.problems,
        "link": dataclasses.asdict(status.link),
        "spool": dataclasses.asdict(status.spool),
        "models": list(map(dataclasses.asdict, status.models)),
        "sinks": list(map(dataclasses.asdict, status.sinks)),
        "cameras": list(map(_camera, status.cameras)),
    }


def _camera(camera: CameraStatus) -> dict[str, Any]:
    latest = camera.latest
    return {
        "name": camera.name,
        "source": camera.source,
        "state": camera.state,
        "problem": camera.problem,
        "zones": [zone.model_dump() for zone in camera.zones],
        "frames_read": camera.frames_read,
        "outcomes": dict(camera.outcomes),
        "reconnects": camera.reconnects,
        "wire_bytes": camera.wire_bytes,
        "answered_fps": camera.answered_fps,
        "frame_url": f"/frames/{camera_key(camera.name)}.json",
        "latest": latest and _latest(latest),
    }


def _latest(latest: Latest) -> dict[str, Any]:
    info = latest.result.info
    # By the daemon's clock, as the viewer's may differ.
    return {"id": info.id, "delay_s": latest.age_s, "captured_ago_s": max(0, time.time() - info.captured_at)}


def frame_document(latest: Latest) -> dict[str, Any]:
    """The picture and its result in one answer, so that they cannot be of different frames."""
    from PIL import Image

    jpeg = io.BytesIO()
    with _picture_lock:
        picture = Image.fromarray(latest.rgb())
        picture.thumbnail((MAX_PICTURE_SIDE, MAX_PICTURE_SIDE), Image.Resampling.BILINEAR)
        picture.save(jpeg, "JPEG", quality=_JPEG_QUALITY)
    return _latest(latest) | {
        "result": latest.result.to_dict(),
        "jpeg": base64.b64encode(jpeg.getvalue()).decode(),
    }
