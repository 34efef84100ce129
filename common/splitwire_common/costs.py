"""What a frame costs on a link. `plan` and `auto` both reckon with this."""

import math
from dataclasses import dataclass

# HTTP/2's and gRPC's headers, and then Ethernet's, IP's and TCP's on each full packet.
_MESSAGE_HEADER_BYTES = 14
_PACKET_BYTES, _PACKET_HEADER_BYTES = 1448, 66


@dataclass(frozen=True)
class LinkSpeed:
    # On the way up. Results are small, so the way down counts only in the round trip.
    bits_per_s: float
    rtt_s: float


@dataclass(frozen=True)
class Cost:
    edge_s: float
    # 0 if nothing is sent.
    wire_bytes: float
    cloud_s: float

    def sending_s(self, link: LinkSpeed) -> float:
        if not self.wire_bytes:
            return 0.0
        return 8 * link_bytes(self.wire_bytes) / link.bits_per_s if link.bits_per_s else math.inf

    def latency_s(self, link: LinkSpeed) -> float:
        """Of a frame that is alone on the device, the link and the server."""
        return self.edge_s + (self.sending_s(link) + link.rtt_s + self.cloud_s if self.wire_bytes else 0.0)

    def interval_s(self, link: LinkSpeed) -> float:
        """Between the results of a stream, which keeps the device, the link and one worker busy at once."""
        return max(self.edge_s, self.sending_s(link), self.cloud_s)


def link_bytes(message_bytes: float) -> float:
    """What a message takes of a link, and so of a data plan."""
    framed = message_bytes + _MESSAGE_HEADER_BYTES
    return framed + math.ceil(framed / _PACKET_BYTES) * _PACKET_HEADER_BYTES if message_bytes else 0.0
