"""Listens, and keeps clients from costing more than a few threads for a few seconds."""

import contextlib
import functools
import logging
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Literal

from splitwire_common.errors import ListenError
from splitwire_common.wire.settings import is_loopback, split_address
from splitwire_edge.daemon.config_values import DEFAULT_LISTEN
from splitwire_edge.daemon.status import Status
from splitwire_edge.daemon.web.routes import Handler

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 32
# For the whole exchange: a time-out on each read would never end a client that trickles.
CONNECTION_TIMEOUT_S = 15.0
_POLL_S = 0.2
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


class StatusServer:
    """Serves on its own threads until it is closed. `status` may raise TimeoutError, which answers 503."""

    def __init__(self, listen: str | Literal[False] | None, status: Callable[[], Status]) -> None:
        #: HOST:PORT as bound, or None if `listen` is False.
        self.address: str | None = None
        self._server: _Server | None = None
        if listen is False:
            return
        self._server = _bind_default(status) if listen is None else _bind(listen, status)
        host, port = self._server.socket.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        self.address = f"{host}:{port}"
        threading.Thread(target=self._server.serve_forever, args=[_POLL_S], name="web", daemon=True).start()
        if is_loopback(page_host := _WILDCARDS.get(host, host)):
            logger.info("the status page is at http://%s:%d/", page_host, port)
        else:
            logger.info(
                "/metrics and /health are at http://%s; the status page needs listen to include loopback, "
                'as "0.0.0.0:%d" does',
                self.address,
                port,
            )

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.shutdown()
            server.server_close()
            server.hang_up(older_than_s=0)


class _Server(socketserver.ThreadingTCPServer):
    """Not http.server's own, which looks its name up in the DNS and so stalls while the link is down."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int, status: Callable[[], Status]) -> None:
        self.address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        self._opened_at: dict[socket.socket, float] = {}
        self._lock = threading.Lock()
        super().__init__((host.strip("[]"), port), functools.partial(Handler, status))

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._lock:
            if len(self._opened_at) >= MAX_CONNECTIONS:
                return False
            self._opened_at[request] = time.monotonic()
        return True

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._opened_at.pop(request, None)
        super().shutdown_request(request)

    def service_actions(self) -> None:
        self.hang_up(older_than_s=CONNECTION_TIMEOUT_S)

    def hang_up(self, older_than_s: float) -> None:
        with self._lock:
            for connection, opened_at in self._opened_at.items():
                if time.monotonic() - opened_at >= older_than_s:
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request: Any, client_address: Any) -> None:
        # An OSError here is a client that has gone.
        if not isinstance(sys.exc_info()[1], OSError):
            logger.exception("a request to the status server failed")


def _bind(listen: str, status: Callable[[], Status]) -> _Server:
    try:
        return _Server(*split_address(listen), status)
    except OSError as error:
        raise ListenError(
            f"cannot listen on {listen}: {error.strerror}; "
            "set listen to a free port at an address of this device, or to false"
        ) from error


def _bind_default(status: Callable[[], Status]) -> _Server:
    try:
        return _Server(*split_address(DEFAULT_LISTEN), status)
    except OSError as error:
        logger.warning(
            "cannot listen on %s (%s), so the page and metrics take a free port; set listen to choose one",
            DEFAULT_LISTEN,
            error.strerror,
        )
    return _bind("127.0.0.1:0", status)
