"""Logs the health summaries that daemons send up their streams."""

import logging
import time

from splitwire_common.wire import inference_pb2 as pb

logger = logging.getLogger(__name__)

# However often a stream reports.
_MIN_INTERVAL_S = 1.0


class HealthLog:
    """For one stream: its first summary, and each whose problems differ from the last."""

    def __init__(self) -> None:
        self._problems: str | None = None
        self._logged_at = -_MIN_INTERVAL_S

    def record(self, health: pb.Health) -> None:
        problems = "; ".join(health.problems)[:2000]
        if problems == self._problems or time.monotonic() - self._logged_at < _MIN_INTERVAL_S:
            return
        self._problems, self._logged_at = problems, time.monotonic()
        logger.log(
            logging.WARNING if problems else logging.INFO,
            "device %.200r: %d of %d cameras online, %d frames answered, %d lost, %d in its spool; %s",
            health.device,
            health.cameras_online,
            health.cameras,
            health.frames_answered,
            health.frames_lost,
            health.spool_frames,
            f"it reports {problems!r}" if problems else "all is well",
        )
