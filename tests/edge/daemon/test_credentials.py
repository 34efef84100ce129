"""TLS, client certificates and tokens, against a gRPC server that demands them."""

import contextlib

import grpc
import pytest
import trustme

from splitwire import _loop
from splitwire_cloud.served_model import ServedModel
from splitwire_cloud.service import InferenceService
from splitwire_common.bundle import Bundle
from splitwire_common.runtimes.base import RuntimeOptions
from splitwire_common.wire import inference_pb2_grpc as rpc
from tests.daemons import DaemonProcess, numbered_pictures
from tests.graphs import cell_box

TOKEN = "made-up-token"


class NeedsToken(grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation, details):
        async def refuse(requests, context):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is not known")

        if dict(details.invocation_metadata).get("authorization") == f"Bearer {TOKEN}":
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(refuse)


@contextlib.contextmanager
def guarded_server(path, authority, host="127.0.0.1"):
    async def start(bundle):
        model, issued = ServedModel(bundle), authority.issue_cert(host)
        await model.open("onnxruntime", RuntimeOptions(threads=1))
        server = grpc.aio.server(interceptors=[NeedsToken()])
        rpc.add_SplitInferenceServicer_to_server(InferenceService([model], 8, 1 << 20), server)
        pair = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
        credentials = grpc.ssl_server_credentials(
            [pair], authority.cert_pem.bytes(), require_client_auth=True
        )
        port = server.add_secure_port("127.0.0.1:0", credentials)
        await server.start()
        return model, server, port

    with Bundle(path) as bundle:
        model, server, port = _loop.submit(start(bundle)).result()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            _loop.submit(server.stop(0)).result()
            model.close()


@pytest.fixture
def authority(tmp_path):
    authority = trustme.CA()
    device = authority.issue_cert("device")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    device.cert_chain_pems[0].write_to_path(tmp_path / "device.pem")
    device.private_key_pem.write_to_path(tmp_path / "device.key")
    numbered_pictures(tmp_path / "in", 2)
    return authority


TLS = {"ca": "ca.pem", "certificate": "device.pem", "key": "device.key"}


def test_a_wrong_token_is_named_and_a_reload_brings_the_right_one(squares, authority, tmp_path):
    (token := tmp_path / "token").write_text("outdated-token\n")
    with (
        guarded_server(squares, authority) as address,
        DaemonProcess(tmp_path, address, {"yard": "in"}, tls=TLS, token={"file": "token"}) as daemon,
    ):
        daemon.wait_for(lambda: "refuses this device's credentials" in daemon.get("health"))
        token.write_text(f"{TOKEN}\n")
        daemon.reload()
        assert daemon.wait() == 0
    assert [record["boxes"] for record in daemon.records()] == [[cell_box(0)], [cell_box(1)]]
    assert "-token" not in daemon.log


@pytest.mark.parametrize(
    ("tls", "host", "words"),
    [
        (True, "127.0.0.1", "its certificate is not trusted"),
        (TLS, "other.example", "its certificate is for another host name"),
        ({"ca": "ca.pem"}, "127.0.0.1", "client certificate"),
        (False, "127.0.0.1", "TLS"),
    ],
)
def test_a_mismatch_is_named_and_nothing_is_sent(tls, host, words, squares, authority, tmp_path):
    with (
        guarded_server(squares, authority, host) as address,
        DaemonProcess(tmp_path, address, {"yard": "in"}, tls=tls, token=TOKEN) as daemon,
    ):
        daemon.wait_for(lambda: words in daemon.log, timeout_s=10)
    assert daemon.records() == []


def test_tls_never_falls_back_to_plain_text(squares_server, authority, tmp_path):
    with DaemonProcess(tmp_path, squares_server, {"yard": "in"}, tls=TLS) as daemon:
        daemon.wait_for(lambda: "it does not speak TLS" in daemon.log, timeout_s=10)
    assert daemon.records() == []
