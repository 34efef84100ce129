"""gRPC calls as the bytes of their messages, and the schema that both ends had when they were recorded."""

import base64
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field

import grpc
from google.protobuf import descriptor_pool, message_factory

from splitwire_common.wire.settings import client_options

TIMEOUT_S = 30


@dataclass
class Call:
    method: str
    authorization: str
    requests: list[bytes] = field(default_factory=list)
    responses: list[bytes] = field(default_factory=list)
    status: str = "OK"
    details: str = ""

    @property
    def name(self):
        return self.method.rpartition("/")[2]

    def start(self, channel, requests):
        """On the wire, every kind of call is two streams of messages."""
        metadata = [("authorization", self.authorization)]
        return channel.stream_stream(self.method)(iter(requests), metadata=metadata, timeout=TIMEOUT_S)


class Recording:
    def __init__(self, path):
        content = json.loads(path.read_text())
        schema = descriptor_pool.DescriptorPool().AddSerializedFile(base64.b64decode(content["schema"]))
        self._methods = schema.services_by_name["SplitInference"].methods_by_name
        self.calls = {name: list(map(_decoded, calls)) for name, calls in content["calls"].items()}

    def request(self, call, content):
        return message_factory.GetMessageClass(self._methods[call.name].input_type).FromString(content)

    def response(self, call, content):
        return message_factory.GetMessageClass(self._methods[call.name].output_type).FromString(content)


def write_recording(path, schema, calls):
    content = {"schema": schema, "calls": {name: list(map(asdict, each)) for name, each in calls.items()}}
    path.write_text(json.dumps(content, indent=1, default=lambda raw: base64.b64encode(raw).decode()) + "\n")


def _decoded(call):
    return Call(**call | {key: list(map(base64.b64decode, call[key])) for key in ("requests", "responses")})


def raw_channel(address):
    return grpc.insecure_channel(address, client_options(address))


@contextlib.contextmanager
def raw_server(answer):
    """`answer(call, requests, context)` yields bytes, for any method. Gives the address."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            call = Call(details.method, dict(details.invocation_metadata).get("authorization", ""))
            return grpc.stream_stream_rpc_method_handler(lambda *rest: answer(call, *rest))

    with ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool, [Handler()])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()
