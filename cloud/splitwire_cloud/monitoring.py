"""Metrics and probes over plain HTTP, which Prometheus, Kubernetes and HAProxy reach without credentials."""

import asyncio
import concurrent.futures
import contextlib
import http.server
import logging
import socket
import threading
import time
from collections.abc import Iterator

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from splitwire_cloud.replica import Replica
from splitwire_common.errors import ListenError
from splitwire_common.wire.settings import split_address

logger = logging.getLogger(__name__)

_STUCK_S = 10.0


class _State(Collector):
    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def collect(self) -> Iterator[Metric]:
        replica = self._replica
        scheduler, reports = replica.scheduler, replica.devices.reports.values()
        for name, text, value in (
            ("ready", "1 if it takes frames.", replica.is_ready),
            ("workers", "Workers that there should be.", scheduler.pool.size),
            ("workers_ready", "Workers that have every model loaded.", len(scheduler.pool.ready)),
            ("streams", "Open streams of frames.", len(replica.streams)),
            ("queue_frames", "Frames that wait for a worker.", scheduler.queue.frames),
            ("queue_bytes", "Their size.", scheduler.queue.size_bytes),
            ("queue_wait_estimate_seconds", "The time to work them off.", scheduler.wait_estimate_s),
            ("repository_problems", "Files that cannot be served.", len(replica.repository.problems)),
            ("devices_spooled_frames", "Frames in daemons' spools.", sum(r.spool_frames for r in reports)),
        ):
            yield GaugeMetricFamily(f"splitwire_{name}", text, value)
        devices = GaugeMetricFamily("splitwire_devices_reporting", "Daemons heard lately.", labels=["state"])
        devices.add_metric(["healthy"], sum(not report.problems for report in reports))
        devices.add_metric(["unhealthy"], sum(bool(report.problems) for report in reports))
        yield devices
        models = GaugeMetricFamily(
            "splitwire_model_info", "Loaded versions.", labels=["model", "digest", "default"]
        )
        defaults = {(name, version.digest) for name, version in replica.repository.defaults().items()}
        for name, digest in {(version.name, version.digest) for version in replica.repository.versions()}:
            models.add_metric([name, digest, str((name, digest) in defaults).lower()], 1)
        yield models
        yield CounterMetricFamily(
            "splitwire_auth_refusals", "Calls without a valid token.", replica.security.refusals
        )


@contextlib.contextmanager
def monitoring(address: str, replica: Replica) -> Iterator[None]:
    """On threads of its own, so that it can tell when the event loop is stuck."""
    loop, registry = asyncio.get_running_loop(), replica.metrics.registry
    registry.register(_State(replica))
    ProcessCollector(registry=registry)

    async def exposition() -> bytes:
        return generate_latest(registry)

    def answer(path: str) -> tuple[int, bytes]:
        if path == "/metrics":
            with contextlib.suppress(concurrent.futures.TimeoutError):
                return 200, asyncio.run_coroutine_threadsafe(exposition(), loop).result(_STUCK_S)
        elif path not in ("/live", "/ready"):
            return 404, b"there are /metrics, /ready and /live\n"
        elif replica.scheduler.pool.is_beyond_repair:
            # A proxy leaves open connections alone, so only a restart moves their edges elsewhere.
            return 503, b"no worker starts\n"
        elif replica.has_failed:
            return 503, b"a part of the server has failed\n"
        elif time.monotonic() - replica.alive_at < _STUCK_S:
            return (200, b"ok\n") if path == "/live" or replica.is_ready else (503, b"not ready\n")
        return 503, b"stuck\n"

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    host, port = split_address(address)

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        request_queue_size = 64

        def handle_error(self, request: object, client_address: object) -> None:
            # HAProxy ends each check with a reset.
            logger.debug("a request for metrics or a probe failed", exc_info=True)

    try:
        server = Server((host.strip("[]"), port), Handler)
    except OSError as error:
        raise ListenError(
            f"cannot listen on {address}: {error.strerror}. Choose another --metrics-listen."
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="splitwire-http", daemon=True).start()
        logger.info("metrics and probes are at http://%s:%d/", host, server.server_port)
        try:
            yield
        finally:
            server.shutdown()
