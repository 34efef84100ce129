"""The Open Inference Protocol (KServe v2), for clients that send pictures. See docs/open-inference.md."""

from splitwire_cloud.oip.binding import SERVICE_NAME, add_to_server, descriptor_pool
from splitwire_cloud.oip.service import Backend

__all__ = ["SERVICE_NAME", "Backend", "add_to_server", "descriptor_pool"]
