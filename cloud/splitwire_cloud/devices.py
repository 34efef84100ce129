"""Each device's share of the server: its streams, its rate, and what it has last said of its health."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from splitwire_cloud.config import ServerConfig
from splitwire_common.errors import OverloadedError, ServerUnavailableError
from splitwire_common.wire import inference_pb2 as pb

logger = logging.getLogger(__name__)

# Daemons report every 5 minutes.
_HEALTH_KEPT_S = 700.0
_MAX_HEALTH_REPORTS = 100_000


class StreamLimitError(ServerUnavailableError):
    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass
class _Share:
    streams: int = 0
    # When the frames that it has sent would have been paid for, at the allowed rate.
    paid_at: float = 0.0


@dataclass(frozen=True)
class Report:
    problems: str
    spool_frames: int
    heard_at: float
    logged_at: float


class Devices:
    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self._shares: dict[str, _Share] = {}
        self.streams = 0
        self.reports: dict[str, Report] = {}

    @contextlib.contextmanager
    def stream(self, device: str) -> Iterator[None]:
        """Raises StreamLimitError."""
        config, share = self._config, self._shares.setdefault(device, _Share())
        if self.streams >= config.max_streams:
            raise StreamLimitError(f"it has {config.max_streams} streams, its --max-streams", "server_full")
        if share.streams >= config.max_device_streams:
            problem = f"this device has {config.max_device_streams} streams, its --max-device-streams"
            raise StreamLimitError(problem, "device_full")
        self.streams, share.streams = self.streams + 1, share.streams + 1
        try:
            yield
        finally:
            self.streams, share.streams = self.streams - 1, share.streams - 1

    def count_frame(self, device: str) -> None:
        """Raises OverloadedError. A second's worth may come at once."""
        share, now, rate = (
            self._shares.setdefault(device, _Share()),
            time.monotonic(),
            self._config.max_device_fps,
        )
        if (wait_s := share.paid_at - now - 1) > 0:
            problem = f"this device sends more than {rate:g} frames a second, the server's --max-device-fps"
            raise OverloadedError(problem, wait_s + 1 / rate)
        share.paid_at = max(share.paid_at, now) + 1 / rate

    def record_health(self, known_as: str | None, health: pb.Health) -> None:
        """Logs a device's first summary, and each with other problems. Credentials outrank its own word."""
        name, problems, now = (
            (known_as or health.device)[:200],
            "; ".join(health.problems)[:2000],
            time.monotonic(),
        )
        last = self.reports.get(name)
        if last and now - last.logged_at < 1:
            return
        is_news = not last or last.problems != problems
        if last or len(self.reports) < _MAX_HEALTH_REPORTS:
            self.reports[name] = Report(
                problems, health.spool_frames, now, last.logged_at if last and not is_news else now
            )
        if is_news:
            logger.log(
                logging.WARNING if problems else logging.INFO,
                "device %r: %d of %d cameras online, %d frames answered, %d lost, %d in its spool; %s",
                name,
                health.cameras_online,
                health.cameras,
                health.frames_answered,
                health.frames_lost,
                health.spool_frames,
                f"it reports {problems!r}" if problems else "all is well",
                extra={"device": name},
            )

    def sweep(self) -> None:
        now = time.monotonic()
        self._shares = {name: s for name, s in self._shares.items() if s.streams or s.paid_at > now}
        self.reports = {name: r for name, r in self.reports.items() if now - r.heard_at < _HEALTH_KEPT_S}
