"""gRPC channels to a server, with TLS and a token where they are asked for."""

import functools
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from splitwire_common.errors import UsageError
from splitwire_common.wire import inference_pb2 as pb
from splitwire_common.wire import inference_pb2_grpc as rpc
from splitwire_common.wire.settings import KEEPALIVE, Keepalive, client_options


@dataclass(frozen=True)
class Credentials:
    tls: bool = False
    # Without it, the system's authorities are trusted.
    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    token: str | None = field(default=None, repr=False)


def open_channel(
    address: str, credentials: Credentials, keepalive: Keepalive = KEEPALIVE
) -> grpc.aio.Channel:
    """Reads the certificates anew, so that a new channel has the renewed ones."""
    # The scheme keeps a host named "unix" or "dns" from being taken for one.
    target, options = f"dns:///{address}", client_options(address, keepalive)
    if not credentials.tls:
        return grpc.aio.insecure_channel(target, options)
    # Left to itself, gRPC trusts the list that it was released with.
    system_ca = ssl.get_default_verify_paths().cafile
    ca = credentials.ca or (Path(system_ca) if system_ca else None)
    files = map(_content, (ca, credentials.key, credentials.certificate))
    return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(*files), options)


def new_stub(channel: grpc.aio.Channel, credentials: Credentials) -> rpc.SplitInferenceStub:
    stub = rpc.SplitInferenceStub(channel)
    if credentials.token:
        # gRPC's call credentials would start a thread for each call, and refuse loopback without TLS.
        metadata = (("authorization", f"Bearer {credentials.token}"),)
        for method in pb.DESCRIPTOR.services_by_name["SplitInference"].methods_by_name:
            setattr(stub, method, functools.partial(getattr(stub, method), metadata=metadata))
    return stub


def _content(path: Path | None) -> bytes | None:
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
