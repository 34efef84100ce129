"""What each path answers, and who may ask."""

import json
import logging
import re
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, NamedTuple

from splitwire_common.wire.settings import is_loopback
from splitwire_edge.daemon.status import Status
from splitwire_edge.daemon.web.documents import camera_key, frame_document, status_document

logger = logging.getLogger(__name__)

_PUBLIC = ("/metrics", "/health", "/healthz")
_FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_LOCAL_ONLY = (
    "The status page shows camera pictures, so it is served only on the device, as localhost. "
    "From elsewhere, use a tunnel: ssh -L {port}:127.0.0.1:{port} DEVICE"
)
_STUCK = "daemon: it does not respond"


class _Answer(NamedTuple):
    code: HTTPStatus
    content_type: str
    body: bytes


def _text(code: HTTPStatus, text: str) -> _Answer:
    return _Answer(code, "text/plain; charset=utf-8", f"{text}\n".encode())


def _json(document: object, code: HTTPStatus = HTTPStatus.OK) -> _Answer:
    return _Answer(code, "application/json", f"{json.dumps(document, allow_nan=False)}\n".encode())


def _health(problems: list[str]) -> _Answer:
    code = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
    return _json({"healthy": not problems, "problems": problems}, code)


class Handler(BaseHTTPRequestHandler):
    def __init__(self, status: Callable[[], Status], *arguments: Any) -> None:
        self._status = status
        super().__init__(*arguments)

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        try:
            answer = self._answer(path)
        except TimeoutError:
            answer = _health([_STUCK])
        except Exception:
            logger.exception("cannot answer a request for %r", path)
            answer = _text(HTTPStatus.INTERNAL_SERVER_ERROR, "That failed; the daemon's log says why.")
        self.send_response(answer.code)
        own = {"Content-Type": answer.content_type, "Content-Length": str(len(answer.body))}
        for name, value in (_HEADERS | own).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def version_string(self) -> str:
        return "splitwire"

    def log_message(self, format: str, *arguments: Any) -> None:
        """A scrape every few seconds would fill the journal."""

    def _answer(self, path: str) -> _Answer:
        if path == "/metrics":
            from splitwire_edge.daemon.web import metrics

            return _Answer(HTTPStatus.OK, metrics.CONTENT_TYPE, metrics.exposition(self._status()))
        if path in _PUBLIC:
            return _health(self._status().problems)
        if not self._is_local():
            return _text(HTTPStatus.FORBIDDEN, _LOCAL_ONLY.format(port=self.connection.getsockname()[1]))
        if path in _FILES:
            name, content_type = _FILES[path]
            content = Path(__file__).with_name(name).read_bytes()
            return _Answer(HTTPStatus.OK, f"{content_type}; charset=utf-8", content)
        if path == "/status.json":
            return _json(status_document(self._status()))
        if wanted := re.fullmatch(r"/frames/(\w+)\.json", path):
            for camera in self._status().cameras:
                if camera.latest and camera_key(camera.name) == wanted[1]:
                    return _json(frame_document(camera.latest))
            return _text(HTTPStatus.NOT_FOUND, "No such camera has an answered frame.")
        return _text(HTTPStatus.NOT_FOUND, "There are /, /status.json, /metrics and /health.")

    def _is_local(self) -> bool:
        # A web site that points its own name at 127.0.0.1 is a loopback peer, but its name is in Host.
        host = re.sub(r":\d+$", "", self.headers.get("Host", "").strip())
        return is_loopback(self.client_address[0]) and is_loopback(host)
