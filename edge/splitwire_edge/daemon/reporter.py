"""Where every result goes: through its camera's filters, to the sinks, the events and the account."""

import asyncio
import collections
import dataclasses
import logging
from collections.abc import Callable, Iterable

from splitwire_common.detections import Detections
from splitwire_common.tensors import Array
from splitwire_edge.daemon.config import CameraConfig, Config
from splitwire_edge.daemon.events import Events
from splitwire_edge.daemon.filters import filtered
from splitwire_edge.daemon.results import FrameResult
from splitwire_edge.daemon.sinks import Sinks
from splitwire_edge.daemon.tally import Tally

logger = logging.getLogger(__name__)

_CLOSE_S = 5.0


class Reporter:
    def __init__(self, config: Config) -> None:
        self.sinks = Sinks(config.sinks, config.device, config.state_dir)
        self._events = config.events and Events(
            config.events,
            config.state_dir,
            lambda camera, record: self.sinks.publish("events", camera, record, durable=True),
        )
        # By name. They outlast a reload, and the spool may hold frames of cameras that are gone.
        self.tallies: dict[str, Tally] = collections.defaultdict(Tally)
        self._cameras: dict[str, CameraConfig] = {}
        self.use_filters_of(config.cameras)

    def use_filters_of(self, cameras: Iterable[CameraConfig]) -> None:
        self._cameras |= {camera.name: camera for camera in cameras}

    def report(
        self, result: FrameResult, rgb: Callable[[], Array] | None, *, durable: bool
    ) -> asyncio.Future[None]:
        """The future ends when the sinks have the record; if `durable`, when no crash can lose it."""
        name, tally = result.info.camera, self.tallies[result.info.camera]
        if not isinstance(result.outcome, Detections):
            if not tally.failure:
                logger.warning("camera %s: frame %d failed: %s", name, result.info.frame, result.outcome)
        elif name in self._cameras:
            found, zones = filtered(result.outcome, self._cameras[name])
            result = dataclasses.replace(result, outcome=found, zones=zones)
        tally.record(result, rgb)
        if self._events:
            self._events.observe(result, rgb)
        return asyncio.wrap_future(self.sinks.publish("frames", name, result.to_dict(), durable=durable))

    def camera_is_gone(self, name: str) -> None:
        if self._events:
            self._events.end(name)

    def close(self) -> None:
        """Blocks."""
        if self._events:
            self._events.close()
        self.sinks.close(_CLOSE_S)
