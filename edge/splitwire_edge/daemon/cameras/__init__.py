"""A camera's loop: from its source's frames to the router."""

from splitwire_edge.daemon.cameras.base import Camera
from splitwire_edge.daemon.cameras.live import LiveCamera
from splitwire_edge.daemon.cameras.recorded import RecordedCamera
from splitwire_edge.daemon.config import CameraConfig
from splitwire_edge.daemon.models import ModelKeeper
from splitwire_edge.daemon.parts import Parts
from splitwire_edge.daemon.sources import is_live

__all__ = ["Camera", "new_camera"]


def new_camera(config: CameraConfig, keeper: ModelKeeper, parts: Parts) -> Camera:
    kind = LiveCamera if is_live(config.source.get_secret_value()) else RecordedCamera
    return kind(config, keeper, parts)
