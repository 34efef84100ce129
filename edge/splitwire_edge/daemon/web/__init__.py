"""The status page, Prometheus metrics and the health endpoint."""

from splitwire_edge.daemon.web.server import StatusServer

__all__ = ["StatusServer"]
