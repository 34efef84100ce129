"""From a server's reply to detections."""

from splitwire_common.detections import Detections
from splitwire_common.errors import ServerError
from splitwire_common.wire import inference_pb2 as pb
from splitwire_common.wire import messages
from splitwire_edge.uplink import Reply


def checked_result(reply: Reply, outcome: str, timings_ms: dict[str, float]) -> pb.Result:
    """Raises the frame's error. Otherwise it adds the network's and the server's times to `timings_ms`."""
    if reply.result.HasField("error"):
        raise messages.error_from_wire(reply.result.error)
    if reply.result.WhichOneof("outcome") != outcome:
        raise ServerError(f"the server's reply holds no {outcome}")
    server_ms = messages.timings_from_wire(reply.result.timings)
    timings_ms["network"] = max(0.0, reply.round_trip_ms - sum(server_ms.values()))
    timings_ms.update(server_ms)
    return reply.result


def detections_in(reply: Reply, timings_ms: dict[str, float]) -> Detections:
    """In the pixels of the network's input."""
    message = checked_result(reply, "detections", timings_ms).detections
    return messages.detections_from_wire(message, reply.wire_bytes)
