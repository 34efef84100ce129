"""Decides which frames are left out on purpose."""

from collections.abc import Callable

from splitwire_common.tensors import Array
from splitwire_edge.daemon.config import CameraConfig
from splitwire_edge.daemon.motion import MotionGate
from splitwire_edge.daemon.sources.frames import SkipReason

# Containers round timestamps, often to milliseconds.
_ROUNDING_S = 0.001


class RateCap:
    """Follows a timetable. Counting from the last frame would turn 25 capped at 10 into 8.3 a second."""

    def __init__(self, max_fps: float) -> None:
        self._interval_s = 1 / max_fps
        # Lateness up to this is made up for. More would come as a burst after each pause.
        self._credit_s = min(max(self._interval_s, 0.5), 2)
        self._due_s: float | None = None

    def admits(self, clock_s: float) -> bool:
        due_s = clock_s if self._due_s is None else self._due_s
        if clock_s < due_s - _ROUNDING_S:
            return False
        self._due_s = max(due_s, clock_s - self._credit_s) + self._interval_s
        return True


class Gates:
    def __init__(self, config: CameraConfig) -> None:
        self._cap = None if config.max_fps is None else RateCap(config.max_fps)
        self._motion = None if config.motion is None else MotionGate(config.motion)

    def reason_to_skip(self, clock_s: float, thumbnail: Callable[[], Array]) -> SkipReason | None:
        # The cap goes first, since it needs no pixels.
        if self._cap and not self._cap.admits(clock_s):
            return "capped"
        if self._motion and not self._motion.admits(thumbnail(), clock_s):
            return "still"
        return None
